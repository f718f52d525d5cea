"""Bring the ranks' knobs to what the operator's pins and the tuner ask for."""

import dataclasses
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from tidegate.adapters.admission import chunk_at, for_step
from tidegate.adapters.messages import Knobs
from tidegate.controller.deployment import Deployment
from tidegate.controller.errors import EngineFailure, NotReady, TidegateError
from tidegate.controller.hand_tuning import HandTuning
from tidegate.controller.knobs import PARSERS, repin
from tidegate.controller.learning import Learning, Plan
from tidegate.controller.tuner import FULL, Readings, TunerState, room_now, tune

if TYPE_CHECKING:
    from tidegate.controller.group import Group

APPLY_TIMEOUT_S = 120  # knobs wait for the running step, and a long chunk on a CPU is slow
VERSION_STEP = 2  # the version in between is the worker's, for ending a hold whose lease has run out
VERSIONS_IN_FLIGHT = 1000  # more than a dead controller can still have on their way
TUNE_EVERY_S = 0.5
COMPARED_PREFIXES = 64


class Steering:
    def __init__(
        self,
        deployment: Deployment,
        group: "Group",
        learning: Learning,
        hand_tuning: HandTuning,
    ) -> None:
        self._deployment = deployment
        self._group = group
        self._learning = learning
        ranges, self._pace = learning.plan()
        self._floor_bytes = learning.floor_bytes
        self._observe = deployment.config.memory.mode == "observe"
        self._deciding = threading.Lock()
        self._tuner = TunerState()
        self._room = FULL
        self._complained_of = 0
        self.ranges = ranges
        kept = {} if self._observe else deployment.pins.values
        from_env = repin({}, hand_tuning.pins, (), ranges) if hand_tuning.pins else {}
        wanted = {name: value for name, value in {**from_env, **kept}.items() if value is not None}
        self.pins = {name: value for name, value in wanted.items() if name in ranges and value in ranges[name]}
        self.pin_variables = {knob: name for knob, name in hand_tuning.variables.items() if knob not in kept}
        self._set_aside = {name: value for name, value in wanted.items() if name not in self.pins}
        if still := [f"{name}={value}" for name, value in self.pins.items() if name in kept]:
            deployment.events.add("set", f"still pinned: {', '.join(still)}")
        for note in self._set_aside_notes():
            deployment.events.add("warning", note)
        self.knobs = self._decided = self._wanted(VERSION_STEP)  # the two differ only in observe mode

    def resume(self, readings: Readings) -> None:
        """Take over running ranks. Under pressure, the first knobs already allow for it."""
        if self._observe:
            return
        self._tuner, _ = tune(self._tuner, time.monotonic(), readings, self._pace.needs)
        self._room = self._tuner.eighths
        running = max(sample.knobs.version for sample, _ in self._deployment.samples().values())
        self.knobs = self._decided = self._wanted((running // VERSION_STEP + VERSIONS_IN_FLIGHT) * VERSION_STEP)

    def keep_tuning(self, read: Callable[[], Readings]) -> None:
        """Until this generation is over."""
        deployment, last_error = self._deployment, ""
        while not deployment.stop_requested.wait(TUNE_EVERY_S) and deployment.steering is self:
            try:
                self.tick(read(), time.monotonic())
            except Exception as error:  # or tuning would end without a word
                if repr(error) != last_error:
                    deployment.events.add("warning", f"the tuner failed, and tries again: {error!r}")
                last_error = repr(error)

    def pin(self, pin: Mapping[str, int], unpin: Sequence[str]) -> Knobs:
        """Returns once every rank has applied the result."""
        if self._observe:
            raise NotReady("memory.mode is observe, which changes nothing; knobs need `manage`")
        with self._deciding:
            before, self.pins = self.pins, repin(self.pins, pin, unpin, self.ranges)
            self._set_aside = {name: value for name, value in self._set_aside.items() if name not in (*pin, *unpin)}
            self.pin_variables = {k: name for k, name in self.pin_variables.items() if k in self.pins and k not in pin}
            said = [f"pinned {name}={value}" for name, value in pin.items()]
            said += [f"unpinned {name}" for name in before if name not in self.pins]
            if said:
                self._decide("set", f"the operator {', '.join(said)}")
            self._deployment.pins.update(pin, unpin)
            knobs = self.knobs
        self._deliver(knobs)
        return knobs

    def tick(self, readings: Readings, now: float) -> None:
        """One step of the tuner. Also renews a hold, and sends again whatever some rank has not applied yet."""
        plan = self._learning.news()
        with self._deciding:
            if plan:
                self._follow(plan)
            self._tuner, reason = tune(self._tuner, now, readings, self._pace.needs)
            self._room, news = room_now(self._room, readings, self._pace.needs)
            reason = reason or news
            if reason and self._wanted(self._decided.version) != self._decided:
                self._decide("tuner", reason)
            if any(sample.knobs.version > self.knobs.version for sample, _ in self._deployment.samples().values()):
                self.knobs = self._decided = self._wanted(self.knobs.version + VERSION_STEP)  # the lease ran out
            knobs = self.knobs
        try:
            if knobs.hold:
                self._group.renew_hold()
            self._deliver(knobs)
        except TidegateError as error:
            if self._complained_of != knobs.version and self._deployment.steering is self:
                self._complained_of = knobs.version
                self._deployment.events.add("warning", str(error))

    def notes(self) -> list[str]:
        notes = [f"{knob} is pinned by {name} in env" for knob, name in self.pin_variables.items()]
        if self._observe:
            return ["observe mode: nothing is changed, and the knobs are those that Tidegate would start with"]
        if gap := self.knobs.gap:
            notes.append(f"no step has between {gap.low_tokens:,} and {gap.high_tokens:,} tokens, which would not fit")
        return [*notes, *self._set_aside_notes(), *([_describe_hold(self.knobs)] if self.knobs.hold else [])]

    def _set_aside_notes(self) -> list[str]:
        return [
            f"the pin {name}={value} is kept but not applied; this launch allows {self.ranges.get(name, 'none')}"
            for name, value in self._set_aside.items()
        ]

    def _follow(self, plan: Plan) -> None:
        """Nearly every long prompt moves some limit a little, and each delivery costs the engine a moment."""
        self.ranges, self._pace = plan
        allowed = {name: value for name, value in self._set_aside.items() if value in self.ranges.get(name, ())}
        self.pins, self._set_aside = self.pins | allowed, {k: v for k, v in self._set_aside.items() if k not in allowed}
        before, after = (_chunks(knobs, self._pace.context_tokens) for knobs in (self._decided, self._wanted(0)))
        if before != after:
            more = "less" if sum(after) > sum(before) else "more"
            self._decide("learned", f"real steps have taken {more} memory than was planned")

    def _wanted(self, version: int) -> Knobs:
        eighths = self._tuner.eighths
        values = {"floor_bytes": self._floor_bytes, **self._pace.knobs(eighths), **self.pins}
        sizes = (self.pins.get("chunk_tokens"), values["logits_budget_bytes"])
        limits, hold = self._pace.limits(eighths, *sizes)
        if hold:  # knobs rise slowly, but no request waits for memory that is there
            limits, hold = self._pace.limits(eighths := max(eighths, self._room), *sizes)
        scored, lone = (self._pace.limits(eighths, *sizes, kind)[0] for kind in ("logprobs", "alone"))
        return Knobs(
            version, **values, limits=limits, hold=hold, logprobs_limits=scored, lone_limits=lone, gap=self._pace.gap
        )

    def _decide(self, kind: str, reason: str) -> None:
        before = self._decided
        if self._wanted(before.version) != before:
            self._decided = self._wanted(before.version + VERSION_STEP)
        moves = ", ".join(_moves(before, self._decided)) or "no change"
        if self._observe:
            self._deployment.events.add("observe", f"would move {moves}: {reason}")
        else:
            self.knobs = self._decided
            self._deployment.events.add(kind, f"{moves}: {reason}")

    def _deliver(self, knobs: Knobs) -> None:
        if not self._behind(knobs):
            return
        pending = "the change stands and is sent again"
        try:
            self._deployment.record(self._group.deliver(knobs, APPLY_TIMEOUT_S))
        except EngineFailure as error:
            raise EngineFailure(f"{error}; {pending}") from None
        if self._deployment.steering is not self:
            raise EngineFailure("the engine is restarting; the pins stand, and the next launch takes them")
        if behind := self._behind(knobs):
            raise EngineFailure(f"rank {', '.join(map(str, behind))} has not applied the knobs; {pending}")

    def _behind(self, knobs: Knobs) -> list[int]:
        samples = self._deployment.samples()
        return [rank for rank, (sample, _) in samples.items() if sample.knobs.version < knobs.version]


def _chunks(knobs: Knobs, context_tokens: int) -> list[int]:
    prefixes = range(0, context_tokens, max(1, context_tokens // COMPARED_PREFIXES))
    kinds = (for_step(knobs, False), for_step(knobs, False, alone=True), for_step(knobs, True))
    left_out = knobs.gap.high_tokens - knobs.gap.low_tokens if knobs.gap else 0
    return [-left_out, *(chunk_at(own, prefix) for own in kinds for prefix in prefixes)]


def _describe_hold(knobs: Knobs) -> str:
    reach = knobs.limits[-1].prefix_tokens if knobs.limits else -1
    longest = f"prompts of more than {reach + 1:,} tokens" if reach > 0 else "all prefills"
    return f"holding {longest} until memory is back or floor_bytes is lowered"


def _moves(before: Knobs, after: Knobs) -> list[str]:
    old, new = dataclasses.asdict(before), dataclasses.asdict(after)
    moves = [f"{name} {old[name]} -> {new[name]}" for name in PARSERS if old[name] != new[name]]
    if after.hold and (not before.hold or after.limits != before.limits):
        return [*moves, _describe_hold(after)]
    if before.hold and not after.hold:
        return [*moves, "prefills go on"]
    if not moves and (after.limits, after.lone_limits, after.gap) != (before.limits, before.lone_limits, before.gap):
        return ["the chunk sizes for long prefixes"]
    return moves or (
        ["the chunk sizes with prompt logprobs"] if after.logprobs_limits != before.logprobs_limits else []
    )
