"""Which requests go to the engine now, and which wait."""

import asyncio
import itertools
import math
import operator
from dataclasses import dataclass, field
from http import HTTPStatus

from tidegate.workers.gateway.directions import FATAL, FULL, STOPPING, TIMED_OUT, Directions, Gate, Upstream
from tidegate.workers.gateway.refusals import Refused

SUSPECT_DEATHS = 2
TRIALS_S, MIN_TRIAL_S = 60, 2  # of tokens: for all suspects together, and for each at least
KEPT_DEATHS = 1000

_arrivals = itertools.count()


@dataclass(eq=False)
class Ticket:
    """One request's place in the line."""

    harmless: bool = False  # it runs no model
    arrival: int = field(default_factory=lambda: next(_arrivals))
    generation: int | None = None  # the last that it was sent to
    cut_in: set[int] = field(default_factory=set)  # generations
    trial_s: float | None = None  # if it was last sent alone: for how long it must give tokens
    cleared_of: int = SUSPECT_DEATHS - 1  # so many deaths are not held against it


class Admission:
    def __init__(self, directions: Directions) -> None:
        self.directions = directions
        self._waiting: dict[Ticket, asyncio.Future[Upstream]] = {}
        self._running: set[Ticket] = set()
        self._alone: Ticket | None = None
        self._most_suspects = 0  # of this round of trials
        self._deaths: dict[int, str] = {}
        self._unreachable: Upstream | None = None  # the controller may not know yet

    @property
    def upstream(self) -> Upstream | None:
        """If it takes requests."""
        upstream = self.directions.upstream
        return upstream if self.directions.gate == Gate.OPEN and upstream != self._unreachable else None

    @property
    def held(self) -> int:
        return len(self._waiting)

    @property
    def running(self) -> list[Ticket]:
        """Not those of an earlier generation, whose clients have yet to read what it gave."""
        upstream = self.directions.upstream
        return [ticket for ticket in self._running if upstream and ticket.generation == upstream.generation]

    def follow(self, directions: Directions) -> None:
        if directions != self.directions:
            self.directions = directions
            deaths = self._deaths | {death.generation: death.reason for death in directions.deaths}
            self._deaths = dict(list(deaths.items())[-KEPT_DEATHS:])
            self._advance()

    def set_unreachable(self, upstream: Upstream | None) -> None:
        self._unreachable = upstream
        self._advance()

    def enter_at_once(self, ticket: Ticket) -> Upstream | None:
        upstream = self.upstream
        if upstream is None or ticket.cut_in or not (ticket.harmless or not (self._waiting or self._on_trial())):
            return None
        self._admit(ticket, upstream, None)
        return upstream

    async def wait_for_turn(self, ticket: Ticket) -> Upstream:
        """A request that has already run is not turned away for lack of room."""
        bounds = self.directions.bounds
        if ticket.generation is None and self.held >= bounds.max_held_requests:
            raise Refused(FULL, f"the engine is away, and {self.held:,} requests are waiting for it already")
        turn = self._waiting[ticket] = asyncio.Future[Upstream]()
        try:
            if self.upstream or ticket.cut_in or self._is_closing():
                self._advance()
            await asyncio.wait([turn], timeout=bounds.hold_s)
        finally:
            self._waiting.pop(ticket, None)
        if not turn.done():
            raise Refused(TIMED_OUT, f"the engine has not come back in {bounds.hold_s:g} s")
        return turn.result()

    def leave(self, ticket: Ticket) -> None:
        """Also for one that never got its turn."""
        self._running.discard(ticket)
        if self._alone is ticket:
            self._alone = None
        if self.upstream:
            self._advance()

    def pass_trial(self, ticket: Ticket, can_pause: bool) -> bool:
        """Returns whether it must pause, so that the next suspect can run alone."""
        if (others_wait := bool(self._suspects())) and not can_pause:
            return False
        ticket.trial_s, ticket.cleared_of = None, self._deaths_of(ticket)
        if not others_wait:
            self._alone = None
            self._advance()
        return others_wait

    def _advance(self) -> None:
        for ticket in list(self._waiting):
            if refusal := self._refusal(ticket):
                self._waiting.pop(ticket).set_exception(refusal)
        if not self._waiting or (upstream := self.upstream) is None:
            return
        suspects = self._suspects()
        if suspects and all(ticket.harmless for ticket in self.running):
            first = self._alone = suspects[0]
            self._most_suspects = max(self._most_suspects, len(suspects))
            trial_s = max(MIN_TRIAL_S, TRIALS_S / self._most_suspects)
            self._admit(first, upstream, math.inf if self._deaths_of(first) > SUSPECT_DEATHS else trial_s)
        elif not suspects:
            self._most_suspects = 0
        held_back = bool(suspects) or self._on_trial()
        for ticket in self._in_order():
            if ticket.harmless or not held_back:
                self._admit(ticket, upstream, None)

    def _refusal(self, ticket: Ticket) -> Refused | None:
        if ticket.trial_s is not None and ticket.generation in ticket.cut_in & self._deaths.keys():
            said = f"the engine has died {self._deaths_of(ticket)} times with this request, the last time with no other"
            reason = self._deaths[ticket.generation or 0]
            return Refused(FATAL, f"{said}: {reason}", HTTPStatus.INTERNAL_SERVER_ERROR)
        return Refused(STOPPING, "the server is stopping") if self._is_closing() else None

    def _admit(self, ticket: Ticket, upstream: Upstream, trial_s: float | None) -> None:
        ticket.generation, ticket.trial_s = upstream.generation, trial_s
        self._running.add(ticket)
        if turn := self._waiting.pop(ticket, None):
            turn.set_result(upstream)

    def _on_trial(self) -> bool:
        return self._alone is not None and self._alone in self.running

    def _suspects(self) -> list[Ticket]:
        return [own for own in self._in_order() if not own.harmless and self._deaths_of(own) > own.cleared_of]

    def _deaths_of(self, ticket: Ticket) -> int:
        return sum(generation in self._deaths for generation in ticket.cut_in)

    def _in_order(self) -> list[Ticket]:
        return sorted(self._waiting, key=operator.attrgetter("arrival"))

    def _is_closing(self) -> bool:
        return self.directions.gate in (Gate.CLOSING, Gate.CLOSED)
