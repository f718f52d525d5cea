"""Which requests go to the engine now, and which wait. No request's coming or going looks at all the others."""

import asyncio
import collections
import itertools
import time

from tidegate.workers.gateway.blame import Blame
from tidegate.workers.gateway.directions import FULL, STOPPING, TIMED_OUT, Directions, Gate, Upstream
from tidegate.workers.gateway.probation import Probation
from tidegate.workers.gateway.refusals import Refused
from tidegate.workers.gateway.tickets import Ending, Ticket

BATCH_REQUESTS = 64  # admitted in one turn of the event loop, which has running streams to serve too
PROBATION_LOOK_S = 0.05


class Admission:
    def __init__(self, directions: Directions) -> None:
        self.directions = directions
        self._waiting: dict[Ticket, asyncio.Future[Upstream]] = {}
        # Each that waits is in one of these two.
        self._suspects: set[Ticket] = set()
        self._line: collections.OrderedDict[Ticket, None] = collections.OrderedDict()
        self._running: set[Ticket] = set()
        self._blame, self._probation = Blame(), Probation()
        self._admitting: asyncio.Task[None] | None = None
        self._unreachable: Upstream | None = None  # the controller may not know yet

    @property
    def upstream(self) -> Upstream | None:
        """The engine, if it takes requests."""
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
        last, self.directions = self.directions, directions
        if directions == last:
            return
        if directions.config_id != last.config_id:
            self._blame = Blame()
        judged = {death.generation for death in last.deaths}
        for death in directions.deaths:
            if death.counts and death.generation not in judged:
                self._blame.judge(death, self._running, time.monotonic())
        if directions.upstream != last.upstream:
            self._blame.forget_runs()
            self._probation = Probation()
        self._line_up()

    def set_unreachable(self, upstream: Upstream | None) -> None:
        self._unreachable = upstream
        self._line_up()

    def enter_at_once(self, ticket: Ticket) -> Upstream | None:
        upstream, now = self.upstream, time.monotonic()
        if upstream is None:
            return None
        must_wait = self._line or self._probation.holds_others(now) or self._blame.suspicion_of(ticket, now)
        if must_wait and not ticket.harmless:
            return None
        self._admit(ticket, upstream)
        return upstream

    async def wait_for_turn(self, ticket: Ticket) -> Upstream:
        """A request that has already run is not turned away for lack of room, and none by an engine that serves."""
        bounds, is_new = self.directions.bounds, ticket.generation is None
        if refusal := self._refusal(ticket):
            raise refusal
        if is_new and self.upstream is None and self.held >= bounds.max_held_requests:
            raise Refused(FULL, f"the engine is away, and {self.held:,} requests are waiting for it already")
        if is_new and (record := self._blame.suspicion_of(ticket, time.monotonic())):
            ticket.on_probation = record.on_probation
        turn = self._waiting[ticket] = asyncio.Future[Upstream]()
        try:
            self._enqueue(ticket)
            self._start_admitting()
            await asyncio.wait([turn], timeout=bounds.hold_s)
            if not turn.done() and (upstream := self.upstream):
                self._admit(ticket, upstream)
        finally:
            self._dequeue(ticket)
        if not turn.done():
            raise Refused(TIMED_OUT, f"the engine has not come back in {bounds.hold_s:g} s")
        return turn.result()

    def leave(self, ticket: Ticket) -> None:
        """This may be called for a request that never got its turn."""
        if ticket in self._running:
            self._running.remove(ticket)
            self._probation.leave(ticket)
            self._blame.note_end(ticket, time.monotonic())

    def _line_up(self) -> None:
        """Sorts all that wait anew, after a change of the engine's state."""
        self._line.clear()
        self._suspects.clear()
        for ticket in sorted(self._waiting, key=lambda ticket: ticket.arrival):
            if refusal := self._refusal(ticket):
                self._waiting.pop(ticket).set_exception(refusal)
            elif ticket.harmless and (upstream := self.upstream):
                self._admit(ticket, upstream)
            else:
                self._enqueue(ticket)
        self._start_admitting()

    def _enqueue(self, ticket: Ticket) -> None:
        if self._blame.suspicion_of(ticket, time.monotonic()):
            self._suspects.add(ticket)
        else:
            self._line[ticket] = None

    def _dequeue(self, ticket: Ticket) -> asyncio.Future[Upstream] | None:
        self._suspects.discard(ticket)
        self._line.pop(ticket, None)
        return self._waiting.pop(ticket, None)

    def _start_admitting(self) -> None:
        if self.upstream and (self._admitting is None or self._admitting.done()):
            self._admitting = asyncio.create_task(self._admit_waiting())

    async def _admit_waiting(self) -> None:
        while (upstream := self.upstream) and (self._waiting or self._probation.is_running):
            now = time.monotonic()
            self._probation.end_if_passed(now)
            if self._suspects and not self._probation.is_running:
                self._start_probation(upstream, now)
            batch = [] if self._probation.holds_others(now) else list(itertools.islice(self._line, BATCH_REQUESTS))
            for ticket in batch:
                self._admit(ticket, upstream)
            await asyncio.sleep(0 if batch else PROBATION_LOOK_S)

    def _start_probation(self, upstream: Upstream, now: float) -> None:
        records = {ticket: record for ticket in self._suspects if (record := self._blame.suspicion_of(ticket, now))}
        if len(records) < len(self._suspects):  # a copy of some has been served meanwhile
            self._line_up()
        if records:
            engine_is_idle = all(ticket.harmless for ticket in self.running)
            for ticket in self._probation.start(records, engine_is_idle, now):
                self._admit(ticket, upstream, on_probation=True)

    def _refusal(self, ticket: Ticket) -> Refused | None:
        if self.directions.gate in (Gate.CLOSING, Gate.CLOSED):
            return Refused(STOPPING, ": ".join(filter(None, ("the server is stopping", self.directions.failure))))
        return self._blame.refusal_of(ticket, time.monotonic())

    def _admit(self, ticket: Ticket, upstream: Upstream, on_probation: bool = False) -> None:
        ticket.generation, ticket.on_probation = upstream.generation, on_probation
        ticket.progress_before, ticket.ending = ticket.progress(), Ending.GIVEN_UP
        self._running.add(ticket)
        if turn := self._dequeue(ticket):
            turn.set_result(upstream)
