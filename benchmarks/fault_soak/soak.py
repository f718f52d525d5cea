"""The deployment that the faults strike, and what has been seen of it."""

import re
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tests.support import streams
from tests.support.serve import BOOT_TIMEOUT_S, Served, eventually

STALL_S = 16

Status = dict[str, Any]
Faults = dict[str, Callable[[Status], object]]  # by name; each gets the status of a ready deployment


@dataclass
class Soak:
    served: Served
    result: dict[str, Any] = field(default_factory=dict)
    outcomes: Counter[str] = field(default_factory=Counter)  # of streams
    gateway_killed_at: float = 0

    def compare(self, reads: Sequence[streams.Read], expected: Sequence[streams.Read]) -> None:
        for read, wanted in zip(reads, expected, strict=True):
            self.outcomes["right" if read == wanted else "wrong"] += 1

    def status(self) -> Status:
        """Return the status, which is blank while no controller answers. A long back-off is skipped."""
        now: Status = self.served.status_if_any() or {"state": "", "detail": ""}
        if (wait := re.search(r"launching again in (\d+) s", now["detail"])) and int(wait[1]) >= 10:
            self.served.cli("restart", "--no-wait")
        return now

    def await_failure(self, before: Status, timeout_s: float = BOOT_TIMEOUT_S) -> dict[str, Any]:
        """Return the first failure that `before` does not have."""

        def new_failures() -> list[dict[str, Any]]:
            return [failure for failure in self.served.json("status")["failures"] if failure not in before["failures"]]

        failure: dict[str, Any] = eventually(new_failures, timeout_s, every_s=1)[0]
        return failure

    def await_turn(self, due: float = 0) -> Status:
        """Wait until that time, and until the engine has been ready for a while."""
        ready_since = None

        def turn() -> Status | None:
            nonlocal ready_since
            now = self.status()
            ready_since = (ready_since or time.monotonic()) if now["state"] == "ready" else None
            return now if ready_since and time.monotonic() > max(due, ready_since + 10) else None

        status: Status = eventually(turn, BOOT_TIMEOUT_S, every_s=2)
        return status


def seconds_since(started: float) -> float:
    return round(time.monotonic() - started, 1)
