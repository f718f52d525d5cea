"""Which model boots next in a memory that models share, and which give way to it. Pure.

One boots at a time, in the order in which they have asked. So none starves, and each sees what the others have taken.
"""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from tidegate.adapters.memory.governor import IDLE_S
from tidegate.controller.cluster.seating import Place
from tidegate.controller.fleet.dividing import Bytes

TURN_BOOTS = 2  # a turn lasts as long as so many of the model's boots, so that most of the time goes to serving


class Stage(enum.Enum):
    EMPTY = enum.auto()
    ASKING = enum.auto()
    SERVING = enum.auto()
    MOVING = enum.auto()  # it is taking memory or giving it up, so nobody can tell what is free


@dataclass(frozen=True)
class Tenant:
    number: int
    name: str
    places: frozenset[Place]
    stage: Stage
    stage_s: float = 0  # for how long it has been there
    is_on_demand: bool = False
    idle_stop_s: float | None = None
    idle_s: float = 0  # since its last request ended
    boot_s: float = 0
    holds_memory: bool = False  # one that asks and does is restarting in its own
    need_bytes: float = math.inf  # in each of its memories, with the smallest cache
    fixed_bytes: Bytes = field(default_factory=dict)  # what it frees only by leaving


@dataclass(frozen=True)
class Decision:
    admitted: dict[int, bool] = field(default_factory=dict)  # with whether any model could still give way to it
    leaving: dict[int, str] = field(default_factory=dict)  # with the reason


def decide(tenants: Sequence[Tenant], room_bytes: Bytes) -> Decision:
    """`room_bytes` is what a memory would have free if every cache in it were at its smallest."""
    decision = Decision()
    serving = [tenant for tenant in tenants if tenant.stage is Stage.SERVING]
    for tenant in serving:
        if tenant.idle_stop_s is not None and tenant.idle_s >= tenant.idle_stop_s:
            decision.leaving[tenant.number] = f"it has had no request for {tenant.idle_stop_s:g} s"
    moving = [tenant for tenant in tenants if tenant.stage is Stage.MOVING or tenant.number in decision.leaving]
    taken = {place for tenant in moving for place in tenant.places}
    askers = [tenant for tenant in tenants if tenant.stage is Stage.ASKING]
    for asker in sorted(askers, key=lambda tenant: (not tenant.holds_memory, -tenant.stage_s)):
        is_blocked = bool(asker.places & taken) and not asker.holds_memory
        taken |= asker.places
        if is_blocked:
            continue
        neighbours = [tenant for tenant in serving if tenant.places & asker.places and tenant.name != asker.name]
        candidates = [tenant for tenant in neighbours if tenant.is_on_demand]
        in_the_way = [] if asker.holds_memory else _in_the_way(asker, candidates, room_bytes)
        if not in_the_way:
            decision.admitted[asker.number] = bool(candidates)
        elif all(_may_give_way(tenant, asker.stage_s) for tenant in in_the_way):
            decision.leaving.update({tenant.number: f"{asker.name} needs its memory" for tenant in in_the_way})
    return decision


def _in_the_way(asker: Tenant, candidates: Sequence[Tenant], room_bytes: Bytes) -> list[Tenant]:
    """Return those that must go for it, the longest idle first."""
    room = {place: room_bytes.get(place, 0) for place in asker.places}
    chosen = []
    for tenant in sorted(candidates, key=lambda tenant: -tenant.idle_s):
        if any(room[place] < asker.need_bytes for place in tenant.places & asker.places):
            chosen.append(tenant)
            room = {place: size + tenant.fixed_bytes.get(place, 0) for place, size in room.items()}
    return chosen


def _may_give_way(tenant: Tenant, waited_s: float) -> bool:
    """During its turn, the pause between an agent's requests is no reason to go. After it, only a busy one stays."""
    turn_s = TURN_BOOTS * tenant.boot_s
    if tenant.stage_s < turn_s:
        return tenant.idle_s >= IDLE_S
    return tenant.idle_s > 0 or waited_s >= turn_s
