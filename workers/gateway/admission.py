"""Which requests go to which replica now, and which wait. No request's coming or going looks at all the others."""

import asyncio
import collections
import dataclasses
import itertools
import time

from tidegate.workers.gateway.blame import Blame
from tidegate.workers.gateway.directions import (
    FULL,
    MODEL_FAILED,
    STOPPING,
    TIMED_OUT,
    Death,
    Directions,
    Gate,
    Upstream,
)
from tidegate.workers.gateway.lanes import Lane, choose
from tidegate.workers.gateway.refusals import Refused
from tidegate.workers.gateway.tickets import Ending, Ticket

BATCH_REQUESTS = 64  # admitted in one turn of the event loop, which has running streams to serve too
PROBATION_LOOK_S = 0.05


class Admission:
    def __init__(self, directions: Directions) -> None:
        self.directions = directions
        self.lanes: dict[int, Lane] = {}  # by replica
        self._open_lanes: list[Lane] = []
        self._waiting: dict[Ticket, asyncio.Future[Upstream]] = {}
        # Each that waits is in this line, or in the line or among the suspects of one lane.
        self._line: collections.OrderedDict[Ticket, None] = collections.OrderedDict()
        self._waits_for: dict[Ticket, Lane] = {}
        self._running: dict[Ticket, Lane] = {}
        self._blame = Blame()
        self._admitting: asyncio.Task[None] | None = None
        self._update_lanes()

    @property
    def upstream(self) -> Upstream | None:
        """The first replica that takes requests, if any does."""
        return self._open_lanes[0].upstream if self._open_lanes else None

    @property
    def held(self) -> int:
        return len(self._waiting)

    @property
    def running(self) -> list[Ticket]:
        """Not those of an earlier generation, whose clients have yet to read what it gave."""
        return [ticket for lane in self.lanes.values() for ticket in lane.running]

    def follow(self, directions: Directions) -> None:
        last, self.directions = self.directions, directions
        if dataclasses.replace(last, loads=directions.loads) != directions:
            if directions.config_id != last.config_id:
                self._blame = Blame()
            judged = {death.launch for death in last.deaths}
            for death in directions.deaths:
                if death.launch not in judged:
                    self._note_death(death)
            self._update_lanes()
            self._line_up()
        for load in directions.loads:
            self.lanes[load.replica].load = load

    def lane_of(self, upstream: Upstream) -> Lane | None:
        """Return None once another generation has taken its place."""
        lane = self.lanes.get(upstream.replica)
        return lane if lane and lane.upstream == upstream else None

    def set_reachable(self, lane: Lane, is_reachable: bool) -> None:
        lane.is_reachable = is_reachable
        self._update_lanes()
        self._line_up()

    def enter_at_once(self, ticket: Ticket) -> Upstream | None:
        now = time.monotonic()
        lanes = self._open_lanes
        if lanes and not ticket.harmless:
            if self._line or self._blame.suspicion_of(ticket, now):
                return None
            lanes = self._free_lanes(now)
            if home := self._home_of(ticket, now):
                lanes = [home] if home in lanes else []
        return self._admit(ticket, choose(lanes, ticket)) if lanes else None

    async def wait_for_turn(self, ticket: Ticket) -> Upstream:
        """A request that has already run is not turned away for lack of room, and none by an engine that serves."""
        bounds, is_new = self.directions.bounds, ticket.launch is None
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
            home = self._waits_for.get(ticket)
            if not turn.done() and (lanes := [lane for lane in self._open_lanes if home in (None, lane)]):
                self._admit(ticket, choose(lanes, ticket))
        finally:
            self._dequeue(ticket)
        if not turn.done():
            raise Refused(TIMED_OUT, f"the engine has not come back in {bounds.hold_s:g} s")
        return turn.result()

    def leave(self, ticket: Ticket) -> None:
        """This may be called for a request that never got its turn."""
        if lane := self._running.pop(ticket, None):
            lane.leave(ticket)
            self._blame.note_end(ticket, time.monotonic())

    def _note_death(self, death: Death) -> None:
        if death.counts:
            self._blame.judge(death, self._running, time.monotonic())
        lane = self.lanes.get(death.replica)
        if lane and lane.upstream.launch == death.launch:
            lane.note_end()

    def _update_lanes(self) -> None:
        directions = self.directions
        lanes = {upstream.replica: self.lane_of(upstream) or Lane(upstream) for upstream in directions.upstreams}
        for replica, lane in self.lanes.items():
            successor = lanes.get(replica)
            if successor is not lane:
                self._blame.forget_runs(replica)
            if successor is None or successor.upstream.launch != lane.upstream.launch:
                lane.note_end()
        away = set(directions.away)
        for replica, lane in lanes.items():
            lane.is_serving = directions.gate == Gate.OPEN and replica not in away
        self.lanes = lanes
        self._open_lanes = [lane for lane in lanes.values() if lane.is_open]

    def _free_lanes(self, now: float) -> list[Lane]:
        return [lane for lane in self._open_lanes if not lane.probation.holds_others(now)]

    def _home_of(self, ticket: Ticket, now: float) -> Lane | None:
        """Return the one replica that the request may go to, if it may have killed an engine.

        A stream that has had tokens and is cut for the first time goes anywhere at once. It may be the killer, but
        nearly all such streams are not, and each would stand still for a whole restart.
        """
        if len(self.lanes) < 2:
            return None
        is_doubtful = ticket.follows_cut or not ticket.has_progressed
        if ticket.ending is Ending.CUT and ticket.launch and is_doubtful:
            lane = self.lanes.get(ticket.launch.replica)
            awaits_cause = lane and lane.upstream.launch == ticket.launch and lane.is_serving
            if awaits_cause:
                return lane
        record = self._blame.confinement_of(ticket, now)
        if record is None or (launch := record.confined_by) is None:
            return None
        deaths = (death for death in self.directions.deaths if death.replica == launch.replica)
        has_failed_without_it = any(death.generation > launch.generation for death in deaths)
        home = None if has_failed_without_it else self.lanes.get(launch.replica)
        if home and not home.is_open and record.has_second_chance and self._open_lanes:
            return self._open_lanes[-1]  # the same for all, so that copies of a killer take only one
        return home

    def _line_up(self) -> None:
        """Sorts all that wait anew, after a change of an engine's state."""
        for ticket in self._waiting:
            self._leave_line(ticket)
        for ticket in sorted(self._waiting, key=lambda ticket: ticket.arrival):
            if refusal := self._refusal(ticket):
                self._waiting.pop(ticket).set_exception(refusal)
            elif ticket.harmless and self._open_lanes:
                self._admit(ticket, self._open_lanes[0])
            else:
                self._enqueue(ticket)
        self._start_admitting()

    def _enqueue(self, ticket: Ticket) -> None:
        now = time.monotonic()
        home = self._home_of(ticket, now)
        if self._blame.suspicion_of(ticket, now) and (home or self._open_lanes):
            self._waits_for[ticket] = home = home or self._open_lanes[-1]
            home.suspects.add(ticket)
        elif home:
            self._waits_for[ticket] = home
            home.line[ticket] = None
        else:
            self._line[ticket] = None

    def _leave_line(self, ticket: Ticket) -> None:
        self._line.pop(ticket, None)
        if lane := self._waits_for.pop(ticket, None):
            lane.suspects.discard(ticket)
            lane.line.pop(ticket, None)

    def _dequeue(self, ticket: Ticket) -> asyncio.Future[Upstream] | None:
        self._leave_line(ticket)
        return self._waiting.pop(ticket, None)

    def _start_admitting(self) -> None:
        if self._open_lanes and (self._admitting is None or self._admitting.done()):
            self._admitting = asyncio.create_task(self._admit_waiting())

    async def _admit_waiting(self) -> None:
        while self._open_lanes and (self._waiting or any(lane.probation.is_running for lane in self._open_lanes)):
            now, held = time.monotonic(), self.held
            for lane in self._open_lanes:
                lane.probation.end_if_passed(now)
                if lane.suspects and not lane.probation.is_running:
                    self._start_probation(lane, now)
            if lanes := self._free_lanes(now):
                for lane in lanes:
                    for ticket in list(itertools.islice(lane.line, BATCH_REQUESTS)):
                        self._admit(ticket, lane)
                for ticket in list(itertools.islice(self._line, BATCH_REQUESTS)):
                    self._admit(ticket, choose(lanes, ticket))
            await asyncio.sleep(0 if self.held < held else PROBATION_LOOK_S)

    def _start_probation(self, lane: Lane, now: float) -> None:
        records = {ticket: record for ticket in lane.suspects if (record := self._blame.suspicion_of(ticket, now))}
        if len(records) < len(lane.suspects):  # a copy of some has been served meanwhile
            self._line_up()
        if records:
            engine_is_idle = all(ticket.harmless for ticket in lane.running)
            for ticket in lane.probation.start(records, engine_is_idle, now):
                self._admit(ticket, lane, on_probation=True)

    def _refusal(self, ticket: Ticket) -> Refused | None:
        if self.directions.gate in (Gate.CLOSING, Gate.CLOSED):
            return Refused(STOPPING, ": ".join(filter(None, ("the server is stopping", self.directions.failure))))
        if self.directions.failure:
            return Refused(MODEL_FAILED, self.directions.failure)
        return self._blame.refusal_of(ticket, time.monotonic())

    def _admit(self, ticket: Ticket, lane: Lane, on_probation: bool = False) -> Upstream:
        ticket.follows_cut |= ticket.ending is Ending.CUT
        ticket.launch, ticket.on_probation = lane.upstream.launch, on_probation
        ticket.progress_before, ticket.ending = ticket.progress(), Ending.GIVEN_UP
        self._running[ticket] = lane
        lane.enter(ticket, remembers_prefix=len(self.lanes) > 1)
        if turn := self._dequeue(ticket):
            turn.set_result(lane.upstream)
        return lane.upstream
