"""What an `apply` does to each entry of `models`, and the checks that come before it."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from tidegate.controller.config import entries
from tidegate.controller.config.changes import own_changes
from tidegate.controller.config.engine_parser import Parsed, parse_engine_args
from tidegate.controller.config.resolved import ResolvedConfig
from tidegate.controller.errors import Refusal
from tidegate.controller.fleet.target import Target
from tidegate.controller.replica.parts import Parts
from tidegate.controller.tuning.overriding import overriding_pins

CHECK_VALID_S = 60  # the command line has a dry run first, and a check can take half a minute


@dataclass
class Plan:
    restarts: bool = False  # some engine is launched
    pauses: bool = False  # some model's requests wait meanwhile
    notes: list[str] = field(default_factory=list)
    lifted_pins: dict[int, list[str]] = field(default_factory=dict)  # by base

    def with_lifted_pins(self, target: Target) -> Target:
        models = {
            base: replace(model, lifted_pins=self.lifted_pins.get(base, ())) for base, model in target.models.items()
        }
        return replace(target, models=models)


class ModelChanges:
    def __init__(self) -> None:
        self._parsed: dict[str, tuple[ResolvedConfig, float, Parsed]] = {}  # by name, with until when that holds

    def plan(self, running: ResolvedConfig, new: ResolvedConfig, parts: Mapping[int, Parts], device: str) -> Plan:
        """Refuse an entry that its engine would not take. `parts` are the running replicas'."""
        plan = Plan()
        before = {entry.model_name: entry for entry in running.entries}
        for entry in new.entries:
            name, base = entry.model_name, entry.numbers.start
            old = before.get(name)
            keys = [change.key for change in own_changes(old, entry) if not change.live] if old else []
            if old and not keys:
                continue
            with entries.naming(name):
                entry.require_legal_on(device)
                notes = list(self._check(entry))
            if first := parts.get(base):
                lifted = overriding_pins(keys, first.pins.values)
                plan.lifted_pins[base] = [pin.knob for pin in lifted]
                notes += map(str, lifted)
            is_up = first is not None and not first.board.snapshot.is_idle
            if entry.listing and entry.listing.is_on_demand and not is_up:
                notes.append("it is not booted now, so only its next request shows whether it boots")
            else:
                plan.restarts = True
                plan.pauses |= is_up and entry.config.replicas == 1
            plan.notes += (f"{name}: {note}" for note in notes)
        return plan

    def _check(self, entry: ResolvedConfig) -> tuple[str, ...]:
        checked, valid_until, parsed = self._parsed.get(entry.model_name, (None, 0, Parsed()))
        if checked != entry or time.monotonic() >= valid_until:
            parsed = parse_engine_args(entry)
            self._parsed[entry.model_name] = entry, time.monotonic() + CHECK_VALID_S, parsed
        if parsed.problems:
            raise Refusal(*parsed.problems)
        return parsed.notes
