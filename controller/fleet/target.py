"""What the fleet is to become."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from tidegate.controller.fleet.step import Wanted
from tidegate.controller.replica.setups import Setup

NONE_WANTED = Wanted((), frees_first=True)


@dataclass(frozen=True)
class Target:
    """A config for the whole fleet, and the way to it. Under `models`, it has one of its kind for each."""

    setup_of: Callable[[int], Setup]  # it gives the same object for the same replica
    wanted: Wanted
    lifted_pins: Collection[str] = ()
    models: Mapping[int, "Target"] = field(default_factory=dict)  # by base

    @property
    def by_base(self) -> dict[int, "Target"]:
        return {0: self, **self.models}

    def wanted_of(self, base: int) -> Wanted:
        return self.by_base[base].wanted if base in self.by_base else NONE_WANTED

    def lifted_pins_of(self, base: int) -> Collection[str]:
        return self.by_base[base].lifted_pins if base in self.by_base else ()

    def differences(self, other: "Target") -> set[int]:
        """Return the bases of the models that the two want other replicas of."""
        bases = {*self.by_base, *other.by_base}
        return {base for base in bases if self.wanted_of(base).revisions != other.wanted_of(base).revisions}

    def at_rest(self) -> "Target":
        """Return it without what was only for the way."""
        models = {base: model.at_rest() for base, model in self.models.items()}
        return Target(self.setup_of, dataclasses.replace(self.wanted, extra=None), models=models)
