"""Pins are the deployment's, so a change of them goes to every replica."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tidegate.controller.errors import NotReady, Refusal, TidegateError
from tidegate.controller.replica.parts import Parts
from tidegate.controller.tuning.loop import KnobChange
from tidegate.controller.tuning.service import TuningService


def set_on_all(
    first: TuningService, others: Mapping[int, Parts], pin: Mapping[str, float], unpin: Sequence[str], timeout_s: float
) -> KnobChange:
    """If one replica refuses the change, it is undone on all. One that is down gets it at its next launch."""
    before = next((parts.pins.values for parts in others.values()), {})
    change = first.submit(pin, unpin).result(timeout_s)
    changed = [first]
    down = []
    for number, parts in sorted(others.items()):
        try:
            parts.tuning.submit(pin, unpin).result(timeout_s)
        except NotReady:
            down.append(parts)
        except Refusal as refusal:
            old_pins = {name: value for name in (*pin, *unpin) if (value := before.get(name)) is not None}
            for tuning in changed:
                tuning.submit(old_pins, [name for name in pin if name not in old_pins]).result(timeout_s)
            raise Refusal(*(f"replica {number}: {problem}" for problem in refusal.problems)) from None
        except TidegateError as error:  # the change stands
            change = replace(change, warnings=(*change.warnings, f"replica {number}: {error}"))
        else:
            changed.append(parts.tuning)
    for parts in down:
        parts.pins.update(pin, unpin)
    return change
