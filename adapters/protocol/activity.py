"""What a scheduler is working on."""

import collections
from dataclasses import dataclass
from typing import Generic, TypeVar

RATE_S = 10  # tokens a second are the mean over this time
RECENT_S = 60  # all other recent figures are of this time

Totals = TypeVar("Totals")


@dataclass(frozen=True)
class Prefill:
    prompt_tokens: int
    done_tokens: int  # cached, computed, or in the step that runs now
    cached_tokens: int
    age_s: float  # since it reached the scheduler


@dataclass(frozen=True)
class TokenCounts:
    prompt_tokens: int = 0  # of the requests that have left the queue
    cached_tokens: int = 0  # the part of those that the prefix cache had
    prefilled_tokens: int = 0
    output_tokens: int = 0


@dataclass(frozen=True)
class Symptoms:
    repeating_answers: int = 0
    empty_answers: int = 0
    shared_prompts: int = 0  # that began as one did shortly before
    shared_prompts_hit: int = 0  # those of them that found anything in the prefix cache


class Window(Generic[Totals]):
    """Remembers rising totals for a while, so that their recent rise can be told. It is told the time."""

    def __init__(self, span_s: float, now: float, totals: Totals) -> None:
        self._span_s = span_s
        self._history = collections.deque([(now, totals)])

    def start(self, now: float, totals: Totals) -> tuple[float, Totals]:
        """Note the present totals. Return the window's length in seconds, and the totals at its start."""
        self._history.append((now, totals))
        while self._history[1][0] <= now - self._span_s:
            self._history.popleft()
        started_at, earlier = self._history[0]
        return now - started_at, earlier
