"""How far the neighbours' caches shrink for a model that is to boot beside them. Pure."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from tidegate.adapters.memory.table import CLEAR_DIFFERENCE
from tidegate.controller.cluster.seating import Place
from tidegate.controller.fleet import dividing, holdings
from tidegate.controller.fleet.holdings import Holding


@dataclass(frozen=True)
class Room:
    grants: Mapping[int, int]  # empty once the boot may begin
    free_bytes: float  # now; infinite with no neighbour
    could_be_more: bool
    lendable_bytes: float  # all that the neighbours have, since any of them may leave


def make_room(places: Collection[Place], held: Mapping[int, Holding], need_bytes: float, part: float) -> Room:
    """The model gets what it needs, and that `part` of what the caches have beyond it."""
    near = {number: holding for number, holding in held.items() if holding.spare_bytes.keys() & places}
    if not near:
        return Room({}, math.inf, False, 0)
    free, room, capacity = holdings.free_bytes(held), holdings.room_bytes(held), holdings.capacity_bytes(held)
    shared = [place for place in places if place in free]
    wishes = {place: min(room[place], need_bytes) + part * max(0, room[place] - need_bytes) for place in shared}
    caches = holdings.caches_of(near)
    can_shrink = any(cache.present_tokens > cache.least_tokens for cache in caches.values())
    grants = {}
    if can_shrink and any(free[place] < wishes[place] for place in shared):
        # Somewhat more, or noise in the readings could keep it waiting.
        left = {place: size - max(0, wishes.get(place, 0)) * (1 + CLEAR_DIFFERENCE) for place, size in capacity.items()}
        divided = dividing.divide(holdings.caches_of(held), left, left, is_exact=True)
        grants = {number: min(divided[number], cache.granted_tokens) for number, cache in caches.items()}
    lendable_bytes = max(
        room[place] - free[place] + sum(holding.fixed_bytes.get(place, 0) for holding in near.values())
        for place in shared
    )
    return Room(grants, min(free[place] for place in shared), can_shrink, lendable_bytes)
