"""Which requests were in which deaths of the engine, and which one has caused them. It is told the time.

Requests are known by their content, so one that is sent anew has the same record.

From its third death on, a request is the killer if the engine dies with it alone, or if it is the likeliest suspect in
two deaths in a row. One whose client has just left counts too, if it had no token yet or the engine has stalled.
"""

import collections
from collections.abc import Iterable
from dataclasses import dataclass, field
from http import HTTPStatus

from tidegate.workers.gateway.directions import FATAL, Death, LaunchId
from tidegate.workers.gateway.refusals import Refused
from tidegate.workers.gateway.tickets import Ending, Ticket

SUSPECT_DEATHS = 2
REMEMBERED_S = 3600
GIVEN_UP_S = 180  # the engine may die of a request, or be found stuck, this long after its client has left


@dataclass
class Record:
    deaths: set[LaunchId] = field(default_factory=set)
    expires_at: float = 0
    on_probation: bool = False  # in the last of them
    late_deaths: int = 0  # those that came after it had passed a probation
    unnoticed_s: float = 0  # of the last of them
    was_accused: bool = False  # of the last of them
    confined_by: LaunchId | None = None  # the last of them, if it must not be tried on another replica
    has_second_chance: bool = False  # the evidence is weak, so one other replica may take that one's place
    is_excused: bool = False  # it was giving tokens, and the engine had no error, so it has one death to spare
    verdict: str = ""

    @property
    def is_suspect(self) -> bool:
        spare_deaths = 1 if self.is_excused else 0
        return len(self.deaths) >= SUSPECT_DEATHS + spare_deaths


@dataclass(frozen=True)
class _Run:
    content: bytes
    launch: LaunchId | None
    on_probation: bool
    has_progressed: bool

    @classmethod
    def of(cls, ticket: Ticket) -> "_Run":
        return cls(ticket.content, ticket.launch, ticket.on_probation, ticket.has_progressed)


class Blame:
    def __init__(self) -> None:
        self._records: dict[bytes, Record] = {}
        self._records_until = self._suspects_until = 0.0  # after these, no request is hashed to look for one
        self._cut: dict[tuple[int, LaunchId | None], _Run] = {}  # by arrival; it may go on before the death is told
        self._given_up: collections.deque[tuple[float, _Run]] = collections.deque()

    def suspicion_of(self, ticket: Ticket, now: float) -> Record | None:
        """Returns the request's record if it is a suspect."""
        if ticket.harmless or now >= self._suspects_until:
            return None
        record = self._records.get(ticket.content)
        return record if record and now < record.expires_at and record.is_suspect else None

    def confinement_of(self, ticket: Ticket, now: float) -> Record | None:
        """Returns the request's record if a death ties it to one replica, so that it cannot kill the others too."""
        if ticket.harmless or now >= self._records_until:
            return None
        record = self._records.get(ticket.content)
        return record if record and record.confined_by and now < record.expires_at else None

    def refusal_of(self, ticket: Ticket, now: float) -> Refused | None:
        record = self.suspicion_of(ticket, now)
        return Refused(FATAL, record.verdict, HTTPStatus.INTERNAL_SERVER_ERROR) if record and record.verdict else None

    def note_end(self, ticket: Ticket, now: float) -> None:
        if ticket.harmless:
            return
        self._cut.pop((ticket.arrival, ticket.launch), None)
        if ticket.ending is Ending.CUT:
            self._cut[ticket.arrival, ticket.launch] = _Run.of(ticket)
        elif ticket.ending is Ending.GIVEN_UP:
            self._forget_given_up(now)
            self._given_up.append((now, _Run.of(ticket)))
        elif ticket.ending is Ending.SERVED and now < self._records_until:
            record = self._records.get(ticket.content)
            if record and not record.verdict:
                del self._records[ticket.content]

    def judge(self, death: Death, running: Iterable[Ticket], now: float) -> None:
        """Holds a death against every request that was in it, and convicts one if the evidence is enough."""
        self._forget_given_up(now)
        unfinished = (ticket for ticket in running if ticket.ending in (Ending.CUT, Ending.GIVEN_UP))
        uncut = {(ticket.arrival, ticket.launch): _Run.of(ticket) for ticket in unfinished if not ticket.harmless}
        live = self._cut | uncut
        runs = [run for run in live.values() if run.launch == death.launch]
        # A stream that gave tokens ends when its client leaves, but the client may have left an engine that was stuck.
        may_have_caused = (run for _, run in self._given_up if death.unnoticed_s or not run.has_progressed)
        given_up = {run.content: run for run in may_have_caused if run.launch == death.launch}
        runs += [given_up[content] for content in given_up.keys() - {run.content for run in runs}]
        # Of several copies of one request, one that was on probation stands for all.
        by_content = {run.content: run for run in sorted(runs, key=lambda run: run.on_probation)}
        self._records = {content: record for content, record in self._records.items() if now < record.expires_at}
        for run in by_content.values():
            self._charge(run, death, now)
        accused = self._accuse(list(by_content.values()))
        for content in by_content:
            record = self._records[content]
            if content == accused and (len(runs) == 1 or record.was_accused):
                self._convict(record, death)
            record.was_accused = content == accused

    def forget_runs(self, replica: int) -> None:
        """The replica has a new generation, so the last one's end has been judged."""

        def is_elsewhere(run: _Run) -> bool:
            return run.launch is not None and run.launch.replica != replica

        self._cut = {key: run for key, run in self._cut.items() if is_elsewhere(run)}
        self._given_up = collections.deque((at, run) for at, run in self._given_up if is_elsewhere(run))

    def _charge(self, run: _Run, death: Death, now: float) -> None:
        record = self._records.setdefault(run.content, Record())
        if record.is_suspect and not run.on_probation:
            record.late_deaths += 1
        record.deaths.add(death.launch)
        record.is_excused = run.has_progressed and death.is_unexplained
        is_first = len(record.deaths) < SUSPECT_DEATHS
        record.confined_by = None if is_first and run.has_progressed else death.launch
        record.has_second_chance = death.is_unexplained and is_first
        record.expires_at, record.on_probation, record.unnoticed_s = (
            now + REMEMBERED_S,
            run.on_probation,
            death.unnoticed_s,
        )
        self._records_until = record.expires_at
        if record.is_suspect:
            self._suspects_until = record.expires_at

    def _accuse(self, runs: list[_Run]) -> bytes | None:
        """Returns the one suspect that stands out. A stream that passed its probation and gave tokens is never it."""

        def weight(run: _Run) -> tuple[int, bool]:
            return len(self._records[run.content].deaths), run.on_probation

        heaviest = max(map(weight, runs), default=(0, False))
        leaders = [run for run in runs if weight(run) == heaviest]
        if len(leaders) != 1 or heaviest[0] <= SUSPECT_DEATHS:
            return None
        return leaders[0].content if leaders[0].on_probation or not leaders[0].has_progressed else None

    def _convict(self, culprit: Record, death: Death) -> None:
        """Its deaths are now explained, so they count against no other request."""
        culprit.verdict = (
            f"the engine has died {len(culprit.deaths)} times with this request, so it is refused for an hour, "
            f"or until another config is applied. The last time: {death.reason}"
        )
        for record in self._records.values():
            if not record.verdict:
                record.deaths -= culprit.deaths
                if record.confined_by in culprit.deaths:
                    record.confined_by = None

    def _forget_given_up(self, now: float) -> None:
        while self._given_up and self._given_up[0][0] < now - GIVEN_UP_S:
            self._given_up.popleft()
