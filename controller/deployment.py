"""What the controller knows of its deployment. The serving thread writes it; the admin API and the metrics read it."""

import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from tidegate.adapters.messages import Hello, Sample
from tidegate.adapters.recorder import Step
from tidegate.controller.budget.fitting import Budget
from tidegate.controller.budget.reports import Report
from tidegate.controller.config import Config
from tidegate.controller.errors import Stopped
from tidegate.controller.events import EventLog
from tidegate.controller.lessons import Lessons
from tidegate.controller.pins import Pins
from tidegate.controller.recovery.incidents import LastWords
from tidegate.controller.recovery.journal import Journal
from tidegate.workers.spec import WorkerView

if TYPE_CHECKING:
    from tidegate.controller.group import Group
    from tidegate.controller.steering import Steering

State = Literal["starting", "ready", "restarting", "stopping", "failed"]


@dataclass
class Deployment:
    config: Config
    events: EventLog
    state: State = "starting"
    detail: str = ""  # the phase of the boot, or why it failed
    journal: Journal = field(default_factory=Journal)
    pins: Pins = field(default_factory=Pins)
    lessons: Lessons = field(default_factory=Lessons)
    group: "Group | None" = None
    steering: "Steering | None" = None
    budget: Budget | None = None
    report: Report | None = None
    report_path: str = ""
    hellos: dict[int, Hello] = field(default_factory=dict)
    kv_tokens: dict[int, int] = field(default_factory=dict)  # as each rank confirmed it
    context_tokens: int = 0  # what the engine accepts
    state_listeners: list[Callable[[State], None]] = field(default_factory=list)
    stop_requested: threading.Event = field(default_factory=threading.Event)
    hurry_requested: threading.Event = field(default_factory=threading.Event)
    restart_requested: threading.Event = field(default_factory=threading.Event)
    stopped: threading.Event = field(default_factory=threading.Event)
    _samples: dict[int, tuple[Sample, float]] = field(default_factory=dict)
    _steps: dict[int, tuple[Step, ...]] = field(default_factory=dict)
    _compiling: dict[int, bool] = field(default_factory=dict)
    _recording: threading.Lock = field(default_factory=threading.Lock)

    @property
    def generation(self) -> int:
        return self.journal.generation

    @property
    def endpoint(self) -> str:
        return f"http://{self.config.listen.reachable(self.group.addresses[0])}" if self.group else ""

    def check_stop(self) -> None:
        if self.stop_requested.is_set():
            raise Stopped

    def begin(self, group: "Group") -> None:
        """A new generation, of which nothing is known yet."""
        self._forget_ranks()
        self.group, self.budget, self.report, self.report_path, self.context_tokens = group, None, None, "", 0

    def booting(self, phase: str) -> None:
        if self.events.scrub(phase) != self.detail:
            self.enter("restarting" if self.state == "restarting" or self.journal.has_served else "starting", phase)

    def withdraw(self, state: State, detail: str) -> None:
        """The running generation is over, and whatever else comes from it is ignored."""
        self.enter(state, detail)
        self._forget_ranks()

    def enter(self, state: State, detail: str) -> None:
        self.state, self.detail = state, self.events.scrub(detail)
        for listener in self.state_listeners:
            listener(state)
        self.events.add(state, detail)

    def record(self, views: Iterable[WorkerView]) -> None:
        now = time.monotonic()
        with self._recording:
            for view in views if self.hellos else ():
                if view.generation != self.generation:
                    continue
                self._steps |= view.steps
                self._compiling |= dict.fromkeys(view.steps, False) | dict.fromkeys(view.compiling, True)
                for rank, (sample, age_s) in view.samples.items():
                    # Two threads observe the workers, and the slower must not bring back older knobs.
                    if rank not in self._samples or sample.knobs.version >= self._samples[rank][0].knobs.version:
                        self._samples[rank] = (sample, now - age_s)

    def samples(self) -> dict[int, tuple[Sample, float]]:
        """Each rank's latest sample, with its age in seconds."""
        with self._recording:
            return {rank: (sample, time.monotonic() - at) for rank, (sample, at) in sorted(self._samples.items())}

    def compiling(self) -> list[int]:
        """The ranks that are compiling kernels."""
        with self._recording:
            return [rank for rank, busy in sorted(self._compiling.items()) if busy]

    def last_words(self) -> tuple[LastWords, ...]:
        samples = self.samples().items()
        return tuple(
            LastWords(rank, self.node_of(rank), *latest, self._steps.get(rank, ())) for rank, latest in samples
        )

    def node_of(self, rank: int) -> str:
        return self.group.node_of(rank) if self.group else ""

    def _forget_ranks(self) -> None:
        with self._recording:
            self.steering, self.hellos, self.kv_tokens, self._samples, self._steps = None, {}, {}, {}, {}
            self._compiling = {}
