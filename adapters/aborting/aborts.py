"""Decide when to abort a sequence that nobody reads, and tell the worker if its scheduler goes on regardless.

Only output counts as a sign of life. So a slow step, a pause or a queue never looks like an abort that has failed.
"""

import contextlib
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass

from tidegate.adapters.protocol.link import Link
from tidegate.adapters.protocol.messages import IgnoredAborts

RETRY_S = 1  # the engine's own abort gets this long too
MOST_SEQUENCES = 4096  # that are remembered, since the end of an aborted one may never be reported


@dataclass
class _Attempts:
    due_at: float
    count: int = 0


class Aborts:
    def __init__(self, report: Callable[[IgnoredAborts], None]) -> None:
        self._report = report
        self._attempts: dict[str, _Attempts] = {}  # by the engine's id, the one with the latest output last
        self._most_ignored = 0

    def is_due(self, request_id: str, now: float) -> bool:
        """Call this for each output of an abandoned sequence but its last, and abort the sequence if it says so."""
        attempts = self._attempts.pop(request_id, None) or _Attempts(due_at=now + RETRY_S)
        self._attempts[request_id] = attempts
        if len(self._attempts) > MOST_SEQUENCES:
            del self._attempts[next(iter(self._attempts))]
        if now < attempts.due_at:
            return False
        if not attempts.count:
            print(f"tidegate: aborting {request_id!r}, which goes on though its client has left", file=sys.stderr)
        if attempts.count > self._most_ignored:
            self._most_ignored = attempts.count
            self._report(IgnoredAborts(attempts.count * RETRY_S))
        attempts.count += 1
        attempts.due_at = now + RETRY_S
        return True

    def forget(self, request_id: str) -> None:
        """Call this when a sequence has ended, since a client may use its id again."""
        self._attempts.pop(request_id, None)


def report_to_worker(connect: Callable[[], Link], message: IgnoredAborts) -> None:
    """Send from a thread, so that a frozen worker does not hold up the server's event loop."""

    def send() -> None:
        with contextlib.suppress(OSError), contextlib.closing(connect()) as link:
            link.send(message)

    threading.Thread(target=send, name="tidegate-aborts", daemon=True).start()
