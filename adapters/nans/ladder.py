"""Choose the remedy for requests whose logits had NaN. It goes by replicated state alone, so all ranks agree."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

ADAPTER = "nan"  # the built-in one that does this
STEPS_BETWEEN_RESTARTS = 100_000  # about an hour of decoding
CLIENT_MESSAGE = "The model gives NaN logits for this request, also when it is computed anew and after a restart."
RESTART_CAUSE = "a request got NaN logits again on new blocks, and once more after a flush of the cache"


class Remedy(StrEnum):
    """In the order in which they are tried for a request."""

    RECOMPUTE = "recompute"  # its blocks, and those of the requests that share any
    FLUSH = "flush"  # all blocks
    RESTART = "restart"


@dataclass(frozen=True)
class Verdict:
    remedy: Remedy
    failing: Sequence[Any]  # the requests that get an error


class Ladder:
    def __init__(self, follows_restart: bool) -> None:
        """A fault that has outlasted a restart would otherwise cost everyone a flush and a restart for each request."""
        self._steps_until_restart = STEPS_BETWEEN_RESTARTS if follows_restart else 0

    def count_step(self) -> None:
        self._steps_until_restart -= 1

    def climb(self, requests: Sequence[Any]) -> Verdict:
        """Count a fault against each of the engine's requests.

        Progress does not clear the count: a fault in decoding alone would give one token for each new prefill.
        """
        for request in requests:
            request.tidegate_nans = getattr(request, "tidegate_nans", 0) + 1
        if self._steps_until_restart > 0:
            return Verdict(Remedy.RECOMPUTE, [request for request in requests if request.tidegate_nans > 1])
        most_faults = min(len(Remedy), max(request.tidegate_nans for request in requests))
        return Verdict(list(Remedy)[most_faults - 1], [])
