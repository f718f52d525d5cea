"""Time an engine's steps from its scheduler, which launches one while the one before it still runs."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

Value = TypeVar("Value")


class _Launch(NamedTuple):
    at: float
    is_prefill: bool


def pop_through(steps: dict[int, Value], key: int) -> Value:
    """Take a step out, and with it the earlier ones, whose results the engine must have dropped."""
    while (first := next(iter(steps))) != key:
        del steps[first]
    return steps.pop(key)


class Stopwatch:
    """Its readings are one process's own. Steps end in the order in which they were launched."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._launches: dict[int, _Launch] = {}
        self._busy_until = 0.0
        self._decode_s = 0.0  # of the last decode step that was not next to a prefill
        self._prefill_s = 0.0  # of the last step, if that was a prefill
        self.spilled_s = 0.0  # the part of the last step's seconds that belongs to the prefill before it

    def launched(self, key: int, at: float, is_prefill: bool) -> None:
        self._launches[key] = _Launch(at, is_prefill)

    def stop(self, key: int) -> float:
        """Return the seconds of the step whose result has just come."""
        launch = pop_through(self._launches, key)
        started_at = max(launch.at, self._busy_until)
        seconds = self._clock() - started_at
        self.spilled_s = 0
        if not launch.is_prefill:
            if any(later.is_prefill for later in self._launches.values()):
                # The launch of a prefill may block the scheduler until most of it has run.
                seconds = min(seconds, self._decode_s)
            elif self._prefill_s and self._decode_s:
                # A prefill's tokens come back before its draft model has run.
                self.spilled_s = min(self._prefill_s, max(0, seconds - self._decode_s))
            else:
                self._decode_s = seconds
        self._prefill_s = seconds if launch.is_prefill else 0
        self._busy_until = started_at + seconds
        return seconds
