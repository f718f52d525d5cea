"""Where the current snapshot is posted. Readers take it whole, and never wait."""

import dataclasses
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

from tidegate.controller.state.events import EventLog
from tidegate.controller.state.snapshot import Engine, Identity, Snapshot, State, Telemetry, Tuning
from tidegate.workers.spec import WorkerView


class Board:
    def __init__(self, identity: Identity, events: EventLog) -> None:
        self.events = events
        self._snapshot = Snapshot(identity)
        self._posting = threading.RLock()
        self._listeners: list[Callable[[State], None]] = []

    @property
    def snapshot(self) -> Snapshot:
        return self._snapshot

    def on_state(self, listener: Callable[[State], None]) -> None:
        self._listeners.append(listener)
        listener(self._snapshot.state)

    def post(self, **parts: Any) -> None:
        with self._posting:
            self._snapshot = dataclasses.replace(self._snapshot, **parts)

    def enter(self, state: State, detail: str) -> None:
        self.post(state=state, detail=self.events.scrub(detail))
        for listener in self._listeners:
            listener(state)
        self.events.add(state, detail)

    def booting(self, detail: str, phase: str = "") -> None:
        if phase:
            self.begin_phase(phase)
        now = self._snapshot
        if self.events.scrub(detail) != now.detail:
            is_restart = now.history.has_served and not now.identity.is_on_demand
            self.enter("idle" if now.is_idle else "restarting" if is_restart else "starting", detail)

    def begin_phase(self, phase: str) -> None:
        """End the boot's running phase. An empty name begins none, and the first phase after that begins a new boot."""
        with self._posting:
            self.post(phases=self._snapshot.phases.followed_by(phase, time.monotonic()))

    def withdraw(self, state: State, detail: str) -> None:
        """The running generation is over, and whatever else comes from it is ignored."""
        self.enter(state, detail)
        self.post(engine=Engine(), silence="", slow_gpus={}, standby=None, telemetry=Telemetry(), tuning=None)

    def post_tuning(self, generation: int, tuning: Tuning) -> None:
        with self._posting:
            if self._is_running(generation):
                self.post(tuning=tuning)

    def record(self, views: Iterable[WorkerView]) -> None:
        with self._posting:
            current = [view for view in views if self._is_running(view.generation)]
            self.post(telemetry=self._snapshot.telemetry.with_views(current, time.monotonic()))

    def _is_running(self, generation: int) -> bool:
        return generation == self._snapshot.history.generation and bool(self._snapshot.engine.hellos)
