"""Bring the ranks' knobs to what the operator's pins and the tuner ask for."""

import dataclasses
import threading
import time
from collections.abc import Iterable, Mapping

from tidegate.adapters.messages import Knobs
from tidegate.controller.deployment import Deployment
from tidegate.controller.errors import EngineFailure, TidegateError
from tidegate.controller.group import Group
from tidegate.controller.knobs import Range, repin
from tidegate.controller.tuner import RankMemory, Scale, TunerState, tune

APPLY_TIMEOUT_S = 120  # knobs wait for the running step, and a long chunk on a CPU is slow


class Steering:
    def __init__(self, deployment: Deployment, group: Group, ranges: Mapping[str, Range], scale: Scale) -> None:
        self._deployment = deployment
        self._group = group
        self._scale = scale
        self._deciding = threading.Lock()
        self._tuner = TunerState()
        self._complained_of = 0
        self.ranges = ranges
        self.pins: dict[str, int] = {}
        self.knobs = Knobs(version=1, **self._wanted())

    def pin(self, pin: Mapping[str, int], unpin: Iterable[str]) -> Knobs:
        """Returns once every rank has applied the result."""
        with self._deciding:
            before, self.pins = self.pins, repin(self.pins, pin, unpin, self.ranges)
            said = [f"pinned {name}={value}" for name, value in pin.items()]
            said += [f"unpinned {name}" for name in before if name not in self.pins]
            if said:
                self._decide("set", f"the operator {', '.join(said)}")
            knobs = self.knobs
        self._deliver(knobs)
        return knobs

    def tick(self, memory: Mapping[int, RankMemory]) -> None:
        """One step of the tuner. Also sends again whatever some rank has not applied yet."""
        with self._deciding:
            self._tuner, reason = tune(self._tuner, time.monotonic(), memory, self.knobs.floor_bytes, self._scale)
            if reason and self._changes():
                self._decide("tuner", reason)
            knobs = self.knobs
        try:
            self._deliver(knobs)
        except TidegateError as error:
            if self._complained_of != knobs.version and self._deployment.state == "ready":
                self._complained_of = knobs.version
                self._deployment.events.add("warning", str(error))

    def _wanted(self) -> dict[str, int]:
        return {
            "floor_bytes": self._deployment.config.memory.floor,
            **self._scale.knobs(self._tuner.level),
            **self.pins,
        }

    def _changes(self) -> list[str]:
        now = dataclasses.asdict(self.knobs)
        return [f"{name} {now[name]} -> {value}" for name, value in self._wanted().items() if value != now[name]]

    def _decide(self, kind: str, reason: str) -> None:
        if changes := self._changes():
            self.knobs = Knobs(version=self.knobs.version + 1, **self._wanted())
        self._deployment.events.add(kind, f"{', '.join(changes) or 'no change'}: {reason}")

    def _deliver(self, knobs: Knobs) -> None:
        if not self._behind(knobs):
            return
        pending = "the change stands and is sent again"
        try:
            self._group.deliver(knobs, APPLY_TIMEOUT_S)
            self._deployment.record(self._group.observe(APPLY_TIMEOUT_S, knobs.version))
        except EngineFailure as error:
            raise EngineFailure(f"{error}; {pending}") from None
        if behind := self._behind(knobs):
            raise EngineFailure(f"rank {', '.join(map(str, behind))} has not applied the knobs; {pending}")

    def _behind(self, knobs: Knobs) -> list[int]:
        return [
            rank for rank, (sample, _) in self._deployment.samples().items() if sample.knobs.version < knobs.version
        ]
