"""All that can be seen of a deployment at one moment."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from tidegate.adapters.memory.recorder import Step
from tidegate.adapters.protocol.levers import describe
from tidegate.adapters.protocol.messages import Activity, Capabilities, Hello, Knobs, Sample
from tidegate.controller.budget.fitting import Budget, with_standby
from tidegate.controller.budget.neighbours import Neighbours
from tidegate.controller.budget.reports import Report
from tidegate.controller.state.checkpoint import History
from tidegate.controller.state.incidents import FailedRank
from tidegate.workers.gateway.directions import GatewayView
from tidegate.workers.spec import DRAIN_S, Address, GpuReading, Layout, WorkerView

ACTIVITY_STALE_S = 10

State = Literal["starting", "ready", "restarting", "stopping", "failed", "idle"]


@dataclass(frozen=True)
class Identity:
    name: str
    engine: str
    model: str
    mode: str  # until the ranks have said what their build lacks
    layout: Layout
    drain_s: float = DRAIN_S
    settings: Mapping[str, str] = field(default_factory=dict, repr=False)  # the config by dotted key, with its secrets
    replica: int = 0
    replicas: int = 1  # how many the config asks for
    revision: str = ""
    model_name: str = ""  # under `models`, its entry's
    is_on_demand: bool = False
    models: tuple[str, ...] = ()  # under `models`, the deployment's own has their names, and no engine


@dataclass(frozen=True)
class Site:
    """Where the latest generation runs."""

    addresses: tuple[str, ...]  # by node rank
    endpoint: str
    engine: Address | None = None  # its own address, as seen from the first node


@dataclass(frozen=True)
class Sized:
    budget: Budget
    report: Report
    report_path: str


@dataclass(frozen=True)
class Engine:
    """What the running generation's ranks have said of themselves."""

    hellos: Mapping[int, Hello] = field(default_factory=dict)
    kv_tokens: Mapping[int, int] = field(default_factory=dict)
    context_tokens: int = 0
    capabilities: Capabilities | None = None

    @property
    def notes(self) -> list[str]:
        """What is off, and why."""
        if (capabilities := self.capabilities) is None:
            return []
        notes = describe({lack.lever: lack.reason for lack in capabilities.off})
        if capabilities.mode == "guard":
            notes.insert(0, f"guard mode, with {', '.join(capabilities.levers)}; the engine sizes its own KV cache")
        return notes


@dataclass(frozen=True)
class Telemetry:
    reports: Mapping[int, tuple[Sample, float]] = field(default_factory=dict)  # each rank's latest, and when it was
    steps: Mapping[int, tuple[Step, ...]] = field(default_factory=dict)
    compiling: frozenset[int] = frozenset()
    gpus: Mapping[int, GpuReading] = field(default_factory=dict)
    activities: Mapping[int, tuple[Activity, float]] = field(default_factory=dict)  # as `reports`

    def with_views(self, views: Iterable[WorkerView], now: float) -> "Telemetry":
        reports, steps, compiling = dict(self.reports), dict(self.steps), self.compiling
        gpus, activities = dict(self.gpus), dict(self.activities)
        for view in views:
            gpus = {rank: gpu for rank, gpu in gpus.items() if rank not in view.steps} | view.gpus
            for activity, age_s in view.activities:
                if activity.rank not in activities or now - age_s > activities[activity.rank][1]:
                    activities[activity.rank] = (activity, now - age_s)
            steps |= view.steps
            compiling = compiling.difference(view.steps).union(view.compiling)
            for rank, (sample, age_s) in view.samples.items():
                # Two threads observe the workers, and the slower must not bring back older knobs, or an older size.
                if rank not in reports or _order(sample) >= _order(reports[rank][0]):
                    reports[rank] = (sample, now - age_s)
        return Telemetry(reports, steps, compiling, gpus, activities)


def _order(sample: Sample) -> tuple[int, int]:
    return sample.knobs.version, sample.cache.serial if sample.cache else 0


@dataclass(frozen=True)
class CacheView:
    """The bounds of a KV cache that can be resized."""

    min_tokens: int  # both for a pin
    max_tokens: int
    boot_tokens: int
    pinned: bool
    most_granted_tokens: int = 0  # what it could have with the memory of other models
    token_bytes: float = 0  # on each rank


@dataclass(frozen=True)
class Tuning:
    knobs: Knobs
    pinned: tuple[str, ...]
    idle_knobs: tuple[str, ...]
    notes: tuple[str, ...]
    max_chunk_tokens: int
    budget: Budget | None
    cache: CacheView | None = None


@dataclass(frozen=True)
class Phases:
    """How long the latest boot has spent in each of its phases, over all its launches."""

    seconds: Mapping[str, float] = field(default_factory=dict)
    running: str = ""
    since: float = 0

    def followed_by(self, phase: str, now: float) -> "Phases":
        if not self.running:
            return Phases({}, phase, now) if phase else self
        spent_s = self.seconds.get(self.running, 0) + now - self.since
        return Phases({**self.seconds, self.running: spent_s}, phase, now)

    def __str__(self) -> str:
        parts = ", ".join(f"{name} {seconds:.1f}" for name, seconds in self.seconds.items())
        return f"{sum(self.seconds.values()):.1f} s: {parts}"


@dataclass(frozen=True)
class StandbyState:
    is_ready: bool
    why_none: str  # nothing while one starts or stands by
    why_not_full: str = ""


@dataclass(frozen=True)
class Room:
    """What each rank's budget sets aside for the standby. It lasts through a takeover."""

    size_bytes: int = 0
    is_in_use: bool = False

    @property
    def used_bytes(self) -> int:
        return self.size_bytes if self.is_in_use else 0


@dataclass(frozen=True)
class Snapshot:
    """The tuning loop owns `tuning` and the fleet all from `gateway` on. The supervisor's thread owns the
    rest, but for `telemetry`, which the tuning loop adds to, and `identity`, which an apply changes."""

    identity: Identity
    state: State = "starting"
    detail: str = ""  # the phase of the boot, or why it failed
    history: History = field(default_factory=History)
    phases: Phases = field(default_factory=Phases)
    site: Site | None = None
    sized: Sized | None = None
    engine: Engine = field(default_factory=Engine)
    silence: str = ""  # which workers do not answer
    slow_gpus: Mapping[int, str] = field(default_factory=dict)  # by rank: a sentence that names the node
    standby: StandbyState | None = None  # while a generation serves
    room: Room = Room()
    telemetry: Telemetry = field(default_factory=Telemetry)
    tuning: Tuning | None = None
    gateway: GatewayView | None = None  # if there is one, and its worker answers; only the first replica's has it
    promised_bytes: Mapping[str, int] = field(default_factory=dict)  # by pool: what other replicas may still take
    neighbours: Neighbours = field(default_factory=Neighbours)  # as of its latest boot
    shares_memory: bool = False  # with other models
    granted_tokens: int | None = None  # the size of its KV cache there
    is_idle: bool = False  # it starts on demand, and there is none

    @property
    def budget(self) -> Budget | None:
        return (self.tuning and self.tuning.budget) or (self.sized.budget if self.sized else None)

    @property
    def shown_budget(self) -> Budget | None:
        """The budget with the standby among its items."""
        return self.budget and with_standby(self.budget, self.room.size_bytes)

    @property
    def mode(self) -> str:
        return (self.engine.capabilities or self.identity).mode

    @property
    def kv_tokens(self) -> dict[int, int]:
        """The present size of each rank's cache."""
        resized = {rank: sample.cache.kv_tokens for rank, (sample, _) in self.samples().items() if sample.cache}
        return {**self.engine.kv_tokens, **resized}

    def samples(self) -> dict[int, tuple[Sample, float]]:
        """Each rank's latest sample, with its age in seconds."""
        now = time.monotonic()
        return {rank: (sample, now - at) for rank, (sample, at) in sorted(self.telemetry.reports.items())}

    def activities(self) -> list[Activity]:
        """What each scheduler is working on. One that has not reported lately is left out."""
        since = time.monotonic() - ACTIVITY_STALE_S
        return [activity for _, (activity, at) in sorted(self.telemetry.activities.items()) if at >= since]

    def node_of(self, rank: int) -> str:
        return self.site.addresses[self.identity.layout.node_rank_of(rank)] if self.site else ""

    def failed_ranks(self) -> tuple[FailedRank, ...]:
        return tuple(
            FailedRank(rank, self.node_of(rank), *latest, self.telemetry.steps.get(rank, ()))
            for rank, latest in self.samples().items()
        )
