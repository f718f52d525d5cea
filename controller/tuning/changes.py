"""Say how two sets of knobs differ. Pure."""

import dataclasses
from collections.abc import Collection

from tidegate.adapters.protocol.messages import Knobs
from tidegate.controller.config.units import show_bytes
from tidegate.controller.tuning.knobs import MAX_PAUSE, PARSERS


def describe_hold(knobs: Knobs) -> str:
    reach = knobs.limits[-1].prefix_tokens if knobs.limits else -1
    longest = f"prompts of more than {reach + 1:,} tokens" if reach > 0 else "all prefills"
    return f"holding {longest} until memory is back or floor_bytes is lowered"


def describe_moves(before: Knobs, after: Knobs, idle_knobs: Collection[str]) -> list[str]:
    old, new = dataclasses.asdict(before), dataclasses.asdict(after)
    for values in (old, new):
        values[MAX_PAUSE] = values[MAX_PAUSE] or "auto"
    moves = [
        f"{name} {old[name]} -> {new[name]}" for name in PARSERS if old[name] != new[name] and name not in idle_knobs
    ]
    if after.reserve_bytes != before.reserve_bytes:
        moves.append(f"the step reserve {show_bytes(before.reserve_bytes)} -> {show_bytes(after.reserve_bytes)}")
    if after.hold and (not before.hold or after.limits != before.limits):
        return [*moves, describe_hold(after)]
    if before.hold and not after.hold:
        return [*moves, "prefills go on"]
    if not moves and dataclasses.replace(before, version=after.version) != after:
        return ["the chunk sizes for long prefixes"]
    return moves
