"""Decide the knobs, from the operator's pins and the tuner's policy. Only the tuning loop calls this."""

import dataclasses
import time
from collections.abc import Collection, Mapping, Sequence

from tidegate.adapters.memory.admission import chunk_at, for_step
from tidegate.adapters.protocol.levers import Lever
from tidegate.adapters.protocol.messages import Knobs, Terms
from tidegate.controller.budget.fitting import Budget
from tidegate.controller.budget.rooms import FULL
from tidegate.controller.errors import NotReady
from tidegate.controller.state.events import EventLog
from tidegate.controller.state.snapshot import Tuning
from tidegate.controller.tuning.knobs import LOGITS, PARSERS, repin
from tidegate.controller.tuning.learning import Plan
from tidegate.controller.tuning.pins import Pins
from tidegate.controller.tuning.policy import Readings, TunerState, room_now, tune
from tidegate.controller.tuning.settings import TuningSettings

VERSION_STEP = 2  # the version in between is the worker's, for ending a hold whose lease has run out
VERSIONS_IN_FLIGHT = 1000  # more than a dead controller can still have on their way
COMPARED_PREFIXES = 64


class KnobControl:
    def __init__(
        self, settings: TuningSettings, terms: Terms, plan: Plan, floor_bytes: int, stored: Pins, events: EventLog
    ) -> None:
        self._stored, self._events, self._floor_bytes = stored, events, floor_bytes
        self.ranges, self._schedule = ranges, _ = plan
        self._applies, self._observes = Lever.KNOBS in terms.levers, terms.mode == "observe"
        self._holds = Lever.HOLDS in terms.levers or self._observes
        self._idle_knobs = () if settings.has_indexer else (LOGITS,)
        self._tuner = TunerState()
        self._room = FULL
        kept, hand_tuning = {} if self._observes else stored.values, settings.hand_tuning
        known = {name: value for name, value in hand_tuning.pins.items() if name in ranges}
        from_env = dict(hand_tuning.pins) | (repin({}, known, (), ranges) if known else {})
        wanted = {name: value for name, value in {**from_env, **kept}.items() if value is not None}
        self.pins = {name: value for name, value in wanted.items() if name in ranges and value in ranges[name]}
        self._pin_variables = {
            knob: name for knob, name in hand_tuning.variables.items() if knob in known.keys() - kept
        }
        self._set_aside = {name: value for name, value in wanted.items() if name not in self.pins}
        if still := [f"{name}={value}" for name, value in self.pins.items() if name in kept]:
            events.add("set", f"still pinned: {', '.join(still)}")
        for note in self._set_aside_notes():
            events.add("warning", note)
        self.knobs = self._decided = self._wanted(VERSION_STEP)  # the two differ only where none is applied

    def resume(self, readings: Readings, running_version: int) -> None:
        """Take over running ranks. Under pressure, the first knobs already allow for it."""
        if self._applies:
            self._tuner, _ = tune(self._tuner, time.monotonic(), readings, self._schedule.needs)
            self._room = self._tuner.eighths
            version = (running_version // VERSION_STEP + VERSIONS_IN_FLIGHT) * VERSION_STEP
            self.knobs = self._decided = self._wanted(version)

    def pin(self, pin: Mapping[str, int], unpin: Sequence[str]) -> tuple[str, ...]:
        """All or none. Returns warnings."""
        if not self._applies:
            why = "memory.mode is observe, which changes nothing" if self._observes else "this build has no hook for it"
            raise NotReady(f"knobs cannot be set: {why}")
        before, self.pins = self.pins, repin(self.pins, pin, unpin, self.ranges)
        self._set_aside = {name: value for name, value in self._set_aside.items() if name not in (*pin, *unpin)}
        self._pin_variables = {k: name for k, name in self._pin_variables.items() if k in self.pins and k not in pin}
        said = [f"pinned {name}={value}" for name, value in pin.items()]
        said += [f"unpinned {name}" for name in before if name not in self.pins]
        if said:
            self._decide("set", f"the operator {', '.join(said)}")
        return self._stored.update(pin, unpin)

    def tick(self, readings: Readings, now: float, running_version: int) -> None:
        self._tuner, reason = tune(self._tuner, now, readings, self._schedule.needs)
        self._room, news = room_now(self._room, readings, self._schedule.needs)
        if (reason := reason or news) and self._wanted(self._decided.version) != self._decided:
            self._decide("tuner", reason)
        if running_version > self.knobs.version:  # a hold's lease has run out
            self.knobs = self._decided = self._wanted((running_version // VERSION_STEP + 1) * VERSION_STEP)

    def view(self, budget: Budget | None) -> Tuning:
        pinned, largest_tokens = tuple(sorted(self.pins)), self.ranges["chunk_tokens"].high
        return Tuning(self.knobs, pinned, self._idle_knobs, tuple(self.notes()), largest_tokens, budget)

    def notes(self) -> list[str]:
        notes = [f"{knob} is pinned by {name} in env" for knob, name in self._pin_variables.items()]
        if self._observes:
            return ["observe mode: nothing is changed, and the knobs are those that Tidegate would start with"]
        if gap := self.knobs.gap:
            notes.append(f"no step has between {gap.low_tokens:,} and {gap.high_tokens:,} tokens, which would not fit")
        return [*notes, *self._set_aside_notes(), *([_describe_hold(self.knobs)] if self.knobs.hold else [])]

    def _set_aside_notes(self) -> list[str]:
        return [
            f"the pin {name}={value} is kept but not applied; this launch allows {self.ranges.get(name, 'none')}"
            for name, value in self._set_aside.items()
        ]

    def follow(self, plan: Plan) -> None:
        """Nearly every long prompt moves some limit a little, and each delivery costs the engine a moment."""
        self.ranges, self._schedule = plan
        allowed = {name: value for name, value in self._set_aside.items() if value in self.ranges.get(name, ())}
        self.pins, self._set_aside = self.pins | allowed, {k: v for k, v in self._set_aside.items() if k not in allowed}
        before, after = (_chunks(knobs, self._schedule.context_tokens) for knobs in (self._decided, self._wanted(0)))
        if before != after:
            ways = {"less" if new > old else "more" for old, new in zip(before, after, strict=True) if new != old}
            how = f"{ways.pop()} memory than was planned" if len(ways) == 1 else "less memory here and more there"
            self._decide("learned", f"real steps have taken {how}")

    def _wanted(self, version: int) -> Knobs:
        eighths = self._tuner.eighths
        values = {"floor_bytes": self._floor_bytes, **self._schedule.knobs(eighths), **self.pins}
        sizes = (self.pins.get("chunk_tokens"), values["logits_budget_bytes"])
        limits, hold = self._schedule.limits(eighths, *sizes)
        if hold:  # knobs rise slowly, but no request waits for memory that is there
            limits, hold = self._schedule.limits(eighths := max(eighths, self._room), *sizes)
        scored, lone = (self._schedule.limits(eighths, *sizes, kind)[0] for kind in ("logprobs", "alone"))
        return Knobs(
            version,
            **values,
            limits=limits,
            hold=hold and self._holds,
            logprobs_limits=scored,
            lone_limits=lone,
            gap=self._schedule.gap,
        )

    def _decide(self, kind: str, reason: str) -> None:
        before = self._decided
        if self._wanted(before.version) != before:
            self._decided = self._wanted(before.version + VERSION_STEP)
        moves = ", ".join(_moves(before, self._decided, () if kind == "set" else self._idle_knobs)) or "no change"
        if not self._applies:
            self._events.add("observe", f"would move {moves}: {reason}")
        else:
            self.knobs = self._decided
            self._events.add(kind, f"{moves}: {reason}")


def _chunks(knobs: Knobs, context_tokens: int) -> list[int]:
    prefixes = range(0, context_tokens, max(1, context_tokens // COMPARED_PREFIXES))
    kinds = (for_step(knobs, False), for_step(knobs, False, alone=True), for_step(knobs, True))
    left_out = knobs.gap.high_tokens - knobs.gap.low_tokens if knobs.gap else 0
    return [-left_out, *(chunk_at(own, prefix) for own in kinds for prefix in prefixes)]


def _describe_hold(knobs: Knobs) -> str:
    reach = knobs.limits[-1].prefix_tokens if knobs.limits else -1
    longest = f"prompts of more than {reach + 1:,} tokens" if reach > 0 else "all prefills"
    return f"holding {longest} until memory is back or floor_bytes is lowered"


def _moves(before: Knobs, after: Knobs, idle_knobs: Collection[str]) -> list[str]:
    old, new = dataclasses.asdict(before), dataclasses.asdict(after)
    moves = [
        f"{name} {old[name]} -> {new[name]}" for name in PARSERS if old[name] != new[name] and name not in idle_knobs
    ]
    if after.hold and (not before.hold or after.limits != before.limits):
        return [*moves, _describe_hold(after)]
    if before.hold and not after.hold:
        return [*moves, "prefills go on"]
    if not moves and (after.limits, after.lone_limits, after.gap) != (before.limits, before.lone_limits, before.gap):
        return ["the chunk sizes for long prefixes"]
    return moves or (
        ["the chunk sizes with prompt logprobs"] if after.logprobs_limits != before.logprobs_limits else []
    )
