"""Decide the knobs, from the operator's pins and the rule. Only the tuning loop calls this."""

import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tidegate.adapters.protocol.levers import Lever
from tidegate.adapters.protocol.messages import Capabilities, Knobs, Sample
from tidegate.controller.budget.fitting import Budget
from tidegate.controller.config.units import show_bytes
from tidegate.controller.errors import NotReady, Refusal
from tidegate.controller.state.events import EventLog
from tidegate.controller.state.snapshot import Room, Tuning
from tidegate.controller.tuning import rule
from tidegate.controller.tuning.cache_control import CacheControl, States
from tidegate.controller.tuning.changes import describe_hold, describe_moves
from tidegate.controller.tuning.knobs import (
    KV_TOKENS,
    LOGITS,
    MAX_PAUSE,
    PREFILL_SHARE,
    SCHEDULING_RANGES,
    Range,
    Ranges,
)
from tidegate.controller.tuning.learning import Plan
from tidegate.controller.tuning.pinned import Pinned
from tidegate.controller.tuning.pins import Pins, Values
from tidegate.controller.tuning.rule import Allowed, Readings
from tidegate.controller.tuning.settings import TuningSettings

VERSION_STEP = 2  # the version in between is the worker's, for ending a hold whose lease has run out
VERSIONS_IN_FLIGHT = 1000  # more than a dead controller can still have on their way
NO_STATES: States = {}
NO_ROOM = Room()


def version_after(running_version: int) -> int:
    """Return a version above any that an earlier tuning loop may still have on its way to the ranks."""
    return (running_version // VERSION_STEP + VERSIONS_IN_FLIGHT) * VERSION_STEP


class _Undo(NamedTuple):
    """What undoes a call with a size that the ranks may still refuse."""

    names: Collection[str]
    pinned: Pinned
    stored: Values


class KnobControl:
    def __init__(
        self,
        settings: TuningSettings,
        capabilities: Capabilities,
        plan: Plan,
        stored: Pins,
        events: EventLog,
        cache: CacheControl | None = None,
        room: Room = NO_ROOM,
    ) -> None:
        self._room = room
        self._stored, self._events, self._floor_bytes = stored, events, capabilities.floor_bytes
        self._cache, self._schedule = cache, plan[1]
        self.ranges = ranges = self._all_ranges(plan[0])
        self._largest_chunk_tokens = plan[0]["chunk_tokens"].high
        self._configured = {MAX_PAUSE: settings.max_pause_s or 0, PREFILL_SHARE: settings.prefill_share}
        self._why_fixed = next(
            (lack.reason for lack in capabilities.off if lack.lever == Lever.RESIZE), "the engine sizes it"
        )
        self._undo: _Undo | None = None
        self._applies, self._observes = Lever.KNOBS in capabilities.levers, capabilities.mode == "observe"
        self._holds = Lever.HOLDS in capabilities.levers or self._observes
        in_use = {
            LOGITS: settings.has_indexer,
            MAX_PAUSE: Lever.PAUSES in capabilities.levers,
            PREFILL_SHARE: Lever.SHARING in capabilities.levers,
        }
        self._idle_knobs = tuple(name for name, is_used in in_use.items() if not is_used)
        self._allowed = Allowed(cache.full_tokens if cache else 0)
        kept = {} if self._observes else stored.values
        self._pinned = Pinned.at_launch(kept, settings.hand_tuning, ranges)
        if still := [f"{name}={value}" for name, value in self.pins.items() if name in kept]:
            events.add("set", f"still pinned: {', '.join(still)}")
        for note in self._pinned.set_aside_notes(ranges):
            events.add("warning", note)
        self.knobs = self._decided = self._wanted(VERSION_STEP)  # the two differ only where none is applied

    @property
    def pins(self) -> Mapping[str, float]:
        return self._pinned.in_force

    def resume(self, readings: Readings, running_version: int, states: States = NO_STATES) -> None:
        """Take over running ranks. Under pressure, the first knobs already allow for it."""
        if states:
            self._start_from(min(state.wanted_tokens for state in states.values()))
        if self._applies:
            self._follow_rule(readings, time.monotonic(), states)
            self.knobs = self._decided = self._wanted(version_after(running_version))

    def wake(self, sleeping_version: int, shares_memory: bool) -> None:
        """Take over ranks that sleep. Where models share the memory, the cache starts at its smallest."""
        if self._cache and shares_memory and self._pinned_tokens is None:
            self._cache.grant(0)
            self._start_from(self._cache.full_tokens)
        self.knobs = self._decided = self._wanted(version_after(sleeping_version))

    def pin(self, pin: Mapping[str, float], unpin: Sequence[str]) -> tuple[str, ...]:
        """Make all of these changes or none, and return any warnings."""
        if not self._applies:
            why = "memory.mode is observe, which changes nothing" if self._observes else "this build has no hook for it"
            raise NotReady(f"knobs cannot be set: {why}")
        if KV_TOKENS in pin and self._cache is None:
            raise Refusal(f"{KV_TOKENS}: this KV cache cannot be resized: {self._why_fixed}")
        before, stored, was_pinned = self._pinned, self._stored.values, self._pinned_tokens is not None
        self._pinned = before.changed(pin, unpin, self.ranges)
        warnings = self._stored.update(pin, unpin)
        if self._cache and KV_TOKENS in (*pin, *unpin):
            self._undo = _Undo({*pin, *unpin}, before, stored) if KV_TOKENS in pin else None
            if was_pinned or KV_TOKENS in pin:
                self._start_from(self.knobs.kv_tokens)
        changes = [f"pinned {name}={value}" for name, value in pin.items()]
        changes += [
            f"unpinned {name}" for name in unpin if name in before.in_force or (name == KV_TOKENS and was_pinned)
        ]
        if changes:
            self._decide("set", f"the operator {', '.join(changes)}")
        return warnings

    def refusal(self, samples: Mapping[int, Sample]) -> str:
        """Say why the ranks have not grown their caches for the present knobs, and take those knobs back."""
        states = {rank: sample.cache for rank, sample in samples.items() if sample.cache}
        current = [sample.cache for sample in samples.values() if sample.knobs.version == self.knobs.version]
        if self._cache is None or not (why := max((state.refusal for state in current if state), default="")):
            if self.is_resized(samples):
                self._undo = None
            return ""
        undo, self._undo = self._undo, None
        if undo:
            self._pinned = self._pinned.reverted(undo.names, undo.pinned)
            self._stored.revert(undo.names, undo.stored)
        elif pinned_tokens := self._pinned_tokens:  # from before this launch or this controller
            present_tokens = min(state.kv_tokens for state in states.values())
            instead = None if self._configured_tokens in (None, present_tokens) else present_tokens
            self._pinned = self._pinned.putting_aside(KV_TOKENS, pinned_tokens, instead)
            self._start_from(present_tokens)
        else:
            kv_tokens = min(self._allowed.kv_tokens, *(state.kv_tokens for state in states.values()))
            backoff = self._allowed.backoff.fallen(time.monotonic())
            self._allowed = replace(self._allowed, kv_tokens=kv_tokens, backoff=backoff)
        self._decide("warning", refusal := f"the KV cache cannot grow: {why}")
        return refusal

    def is_resized(self, samples: Mapping[int, Sample]) -> bool:
        """Tell whether every rank has the size that the present knobs ask for."""
        states = (sample.cache for sample in samples.values() if sample.cache)
        is_current = all(sample.knobs.kv_tokens == self.knobs.kv_tokens for sample in samples.values())
        return is_current and all(state.kv_tokens == state.wanted_tokens for state in states)

    def grant(self, kv_tokens: int) -> None:
        """Go by the size that the models' common ledger gives this cache. That has allowed for any pressure."""
        if (cache := self._cache) is None or self._pinned_tokens is not None:
            return
        before_tokens = cache.full_tokens
        cache.grant(kv_tokens)
        if cache.full_tokens != before_tokens:
            is_growth = cache.full_tokens > before_tokens
            allowed_tokens = cache.full_tokens if is_growth else min(self._allowed.kv_tokens, cache.full_tokens)
            self._allowed = replace(self._allowed, kv_tokens=allowed_tokens)
            if self._wanted(self._decided.version) != self._decided:
                self._decide("models", "that is its part of the memory that the models share")

    def tick(self, readings: Readings, now: float, running_version: int, states: States = NO_STATES) -> None:
        reason = self._follow_rule(readings, now, states)
        if reason and self._wanted(self._decided.version) != self._decided:
            self._decide("tuner", reason)
        elif self._wanted(self._decided.version).kv_tokens != self._decided.kv_tokens:
            self._decide("budget", f"{show_bytes(self._room.size_bytes)} are set aside for the standby")
        if running_version > self.knobs.version:  # a hold's lease has run out
            self.knobs = self._decided = self._wanted((running_version // VERSION_STEP + 1) * VERSION_STEP)

    def make_room(self, room: Room) -> None:
        """Set memory aside for the standby. Call `tick` next, since the rule may not leave the cache what it gets."""
        self._room = room

    def view(self, budget: Budget | None) -> Tuning:
        pinned, largest_tokens = tuple(sorted(self.pins)), self._largest_chunk_tokens
        cache = self._cache.view(self._pinned_tokens is not None) if self._cache else None
        return Tuning(self.knobs, pinned, self._idle_knobs, tuple(self.notes()), largest_tokens, budget, cache)

    def notes(self) -> list[str]:
        notes = [f"{knob} is pinned by {name} in env" for knob, name in self._pinned.variables.items()]
        if self._observes:
            return ["observe mode: nothing is changed, and the knobs are those that Tidegate would start with"]
        if gap := self.knobs.gap:
            notes.append(f"no step has between {gap.low_tokens:,} and {gap.high_tokens:,} tokens, which would not fit")
        notes += self._pinned.set_aside_notes(self.ranges)
        return [*notes, *([describe_hold(self.knobs)] if self.knobs.hold else [])]

    def follow(self, plan: Plan) -> None:
        """Go by a profile that real steps have raised."""
        self._schedule = plan[1]
        if self._wanted(self._decided.version) != self._decided:
            self._decide("learned", "real steps have taken more memory than was planned")

    def _follow_rule(self, readings: Readings, now: float, states: States) -> str | None:
        cache = self._cache.for_rule(states) if self._cache and self._pinned_tokens is None else None
        needs = self._schedule.needs(self._whole_pin("chunk_tokens"))
        readings = self._cache.from_full_size(readings) if self._cache else readings
        readings = readings.with_more(self._room.used_bytes)  # the standby goes first, so its memory counts as free
        self._allowed, reason = rule.decide(self._allowed, now, readings, needs, cache)
        return reason

    def _start_from(self, kv_tokens: int) -> None:
        """Have the rule take over a cache of that size."""
        if self._cache:
            self._allowed = replace(self._allowed, kv_tokens=min(kv_tokens, self._cache.full_tokens))

    def _whole_pin(self, name: str) -> int | None:
        return int(self.pins[name]) if name in self.pins else None

    def _all_ranges(self, ranges: Mapping[str, Range]) -> Ranges:
        return {**ranges, **SCHEDULING_RANGES, **({KV_TOKENS: self._cache.sizes} if self._cache else {})}

    @property
    def _pinned_tokens(self) -> int | None:
        return self._whole_pin(KV_TOKENS) or self._configured_tokens

    @property
    def _configured_tokens(self) -> int | None:
        """`memory.kv` pins the size at boot, until the operator sets `auto`."""
        cache, set_to_auto = self._cache, self._stored.values.get(KV_TOKENS, 0) is None
        return cache.boot_tokens if cache and cache.pinned_in_config and not set_to_auto else None

    def _wanted(self, version: int) -> Knobs:
        knobs = self._schedule.knobs(self._allowed, self._whole_pin("chunk_tokens"))
        values: dict[str, Any] = {"floor_bytes": self._floor_bytes, **self._configured, **self.pins}
        values["chunk_sizes"] = self._schedule.sizes
        if self._cache:
            allowed_tokens = min(self._allowed.kv_tokens, self._cache.beside(self._room.size_bytes))
            values[KV_TOKENS] = self._cache.in_pages(self._pinned_tokens or allowed_tokens)
        return replace(knobs, version=version, hold=knobs.hold and self._holds, **values)

    def _decide(self, kind: str, reason: str) -> None:
        before = self._decided
        if self._wanted(before.version) != before:
            self._decided = self._wanted(before.version + VERSION_STEP)
        hidden_knobs = () if kind == "set" else self._idle_knobs
        moves = ", ".join(describe_moves(before, self._decided, hidden_knobs)) or "no change"
        if not self._applies:
            self._events.add("observe", f"would move {moves}: {reason}")
        else:
            self.knobs = self._decided
            self._events.add(kind, f"{moves}: {reason}")
