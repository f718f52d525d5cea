"""Bisect the suspects on one generation: half of them start, then half of the rest, and so on. It is told the time.

If the engine dies, the half that started last is the first to be bisected on the next generation.
"""

import math
from collections.abc import Mapping

from tidegate.workers.gateway.blame import Record
from tidegate.workers.gateway.tickets import Ending, Ticket

PROBATION_S = 5  # it doubles for a suspect with each death that came after its probation
ALONE_S = 10  # on each generation, the longest that other requests wait so that one suspect runs alone


class Probation:
    def __init__(self) -> None:
        self._on_probation: set[Ticket] = set()
        self._ends_at = self._unnoticed_s = 0.0
        self._progress_at_end: int | None = None
        self._is_alone = False
        self._alone_until = math.inf

    @property
    def is_running(self) -> bool:
        return bool(self._on_probation)

    def holds_others(self, now: float) -> bool:
        return self.is_running and self._is_alone and now < self._alone_until

    def start(self, suspects: Mapping[Ticket, Record], engine_is_idle: bool, now: float) -> list[Ticket]:
        """Returns the half of the likeliest suspects that is to run now. The latest to arrive is the last to run."""
        weights = {ticket: (len(record.deaths), ticket.on_probation) for ticket, record in suspects.items()}
        heaviest = max(weights.values())
        likeliest = sorted(
            (ticket for ticket in suspects if weights[ticket] == heaviest), key=lambda ticket: ticket.arrival
        )
        half = likeliest[: math.ceil(len(likeliest) / 2)]
        self._on_probation, self._progress_at_end = set(half), None
        self._ends_at = now + PROBATION_S * 2 ** max(suspects[ticket].late_deaths for ticket in half)
        self._unnoticed_s = max(suspects[ticket].unnoticed_s for ticket in half)
        self._is_alone = engine_is_idle and len(half) == 1
        if self._is_alone:
            self._alone_until = min(self._alone_until, now + ALONE_S)
        return half

    def leave(self, ticket: Ticket) -> None:
        self._on_probation.discard(ticket)

    def end_if_passed(self, now: float) -> None:
        if any(ticket.ending is Ending.CUT for ticket in self._on_probation):  # the engine may be dying
            return
        if not any(ticket.is_read() for ticket in self._on_probation) or self._has_survived(now):
            for ticket in self._on_probation:
                ticket.on_probation = False
            self._on_probation.clear()

    def _has_survived(self, now: float) -> bool:
        """An engine that is stuck looks alive for a while. A token shows sooner that it is not."""
        if now < self._ends_at:
            return False
        progress = sum(ticket.progress() for ticket in self._on_probation)
        if self._progress_at_end is None:
            self._progress_at_end = progress
        return progress > self._progress_at_end or now >= self._ends_at + self._unnoticed_s
