"""What the controller knows of its deployment. The serving thread writes it; the admin API and the metrics read it."""

import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from tidegate.adapters.messages import Hello, Sample
from tidegate.controller.budget.agreement import Budget
from tidegate.controller.budget.reports import Report
from tidegate.controller.config import Config
from tidegate.controller.events import EventLog
from tidegate.workers.spec import WorkerView

if TYPE_CHECKING:
    from tidegate.controller.group import Group
    from tidegate.controller.steering import Steering

State = Literal["starting", "ready", "stopping", "failed"]


@dataclass
class Deployment:
    config: Config
    events: EventLog
    state: State = "starting"
    detail: str = ""  # the phase of the boot, or why it failed
    generation: int = 1
    endpoint: str = ""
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
    stopped: threading.Event = field(default_factory=threading.Event)
    _samples: dict[int, tuple[Sample, float]] = field(default_factory=dict)
    _recording: threading.Lock = field(default_factory=threading.Lock)

    def enter(self, state: State, detail: str) -> None:
        self.state, self.detail = state, detail
        for listener in self.state_listeners:
            listener(state)
        self.events.add(state, detail)

    def record(self, views: Iterable[WorkerView]) -> None:
        now = time.monotonic()
        with self._recording:
            for view in views:
                for rank, (sample, age_s) in view.samples.items():
                    # Two threads observe the workers, and the slower must not bring back older knobs.
                    if rank not in self._samples or sample.knobs.version >= self._samples[rank][0].knobs.version:
                        self._samples[rank] = (sample, now - age_s)

    def samples(self) -> dict[int, tuple[Sample, float]]:
        """Each rank's latest sample, with its age in seconds."""
        with self._recording:
            return {rank: (sample, time.monotonic() - at) for rank, (sample, at) in sorted(self._samples.items())}

    def node_of(self, rank: int) -> str:
        return self.group.node_of(rank) if self.group else ""
