"""The pins of one launch: those in force, and those that it cannot apply. Pure."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from tidegate.controller.config.hand_tuning import HandTuning
from tidegate.controller.tuning.knobs import Ranges, repin
from tidegate.controller.tuning.pins import Values, reverted


@dataclass(frozen=True)
class Pinned:
    in_force: Mapping[str, float]
    set_aside: Mapping[str, float]
    variables: Mapping[str, str]  # by knob: the one in `env` that its pin comes from

    @classmethod
    def at_launch(cls, stored: Values, hand_tuning: HandTuning, ranges: Ranges) -> "Pinned":
        known = {name: value for name, value in hand_tuning.pins.items() if name in ranges}
        from_env = dict(hand_tuning.pins) | (repin({}, known, (), ranges) if known else {})
        wanted = {name: value for name, value in {**from_env, **stored}.items() if value is not None}
        variables = {knob: name for knob, name in hand_tuning.variables.items() if knob in known.keys() - stored}
        return cls({}, wanted, variables).within(ranges)

    def within(self, ranges: Ranges) -> "Pinned":
        """Put in force the pins that these ranges allow."""
        allowed = {name: value for name, value in self.set_aside.items() if value in ranges.get(name, ())}
        return replace(self, in_force={**self.in_force, **allowed}, set_aside=_without(self.set_aside, allowed))

    def changed(self, pin: Mapping[str, float], unpin: Sequence[str], ranges: Ranges) -> "Pinned":
        in_force = repin(self.in_force, pin, unpin, ranges)
        variables = {knob: name for knob, name in self.variables.items() if knob in in_force and knob not in pin}
        return Pinned(in_force, _without(self.set_aside, {*pin, *unpin}), variables)

    def reverted(self, names: Collection[str], earlier: "Pinned") -> "Pinned":
        return Pinned(
            reverted(self.in_force, names, earlier.in_force),
            reverted(self.set_aside, names, earlier.set_aside),
            reverted(self.variables, names, earlier.variables),
        )

    def putting_aside(self, name: str, value: int, instead: int | None) -> "Pinned":
        in_force = _without(self.in_force, {name}) | ({} if instead is None else {name: instead})
        return replace(self, in_force=in_force, set_aside={**self.set_aside, name: value})

    def set_aside_notes(self, ranges: Ranges) -> list[str]:
        def why(name: str, value: float) -> str:
            allowed = ranges.get(name, ())
            return "it did not fit" if value in allowed else f"this launch allows {allowed or 'none'}"

        pins = self.set_aside.items()
        return [f"the pin {name}={value} is kept but not applied; {why(name, value)}" for name, value in pins]


def _without(pins: Mapping[str, float], names: Collection[str]) -> dict[str, float]:
    return {name: value for name, value in pins.items() if name not in names}
