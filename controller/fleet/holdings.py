"""What a serving model has of the memories that it shares, by its ranks' latest readings. Pure."""

import collections
import math
from collections.abc import Mapping
from dataclasses import dataclass

from tidegate.adapters.memory.table import CLEAR_DIFFERENCE
from tidegate.controller.cluster.seating import Place
from tidegate.controller.fleet import dividing, promises
from tidegate.controller.fleet.dividing import Appetite, Bytes, Cache
from tidegate.controller.replica.sleeping import movable_bytes
from tidegate.controller.state.checkpoint import Seat
from tidegate.controller.state.snapshot import Snapshot
from tidegate.controller.tuning.readings import STALE_S


@dataclass(frozen=True)
class Holding:
    spare_bytes: Mapping[Place, tuple[float, int]]  # the age of the reading, and what it has above the floor
    untaken_bytes: Bytes  # in its budget, and still available
    fixed_bytes: Bytes  # all of its budget, with the smallest cache
    cache: Cache | None  # if the ledger may resize it
    can_grow: bool  # beyond its size at boot
    sleeping_bytes: Bytes | None = None  # what it would keep in a sleep, if its cache can be resized

    @property
    def need_bytes(self) -> float:
        """What its next boot takes in each memory. The budget lacks the driver's part, which is allowed for."""
        return max(self.fixed_bytes.values()) * (1 + CLEAR_DIFFERENCE)


def holding_of(now: Snapshot, seat: Seat, appetite: Appetite) -> Holding | None:
    """Return None unless every rank has a fresh reading."""
    if now.tuning is None or (spare := _spare_bytes(now, seat)) is None:
        return None
    sleeping = _sleeping_bytes(now, seat) if now.tuning.cache else None
    view = now.tuning.cache if now.tuning.cache and not now.tuning.cache.pinned and now.mode == "manage" else None
    present_tokens = max(now.kv_tokens.values(), default=0)
    promised = promises.promises_of(now)
    margins = {rank.rank: rank.item("engine_margin").bytes for rank in now.budget.ranks} if now.budget else {}
    untaken: dict[Place, float] = collections.defaultdict(float)
    fixed: dict[Place, float] = collections.defaultdict(float)
    token_bytes: dict[Place, float] = collections.defaultdict(float)
    for rank, (sample, _) in now.samples().items():
        place, reading = _place_of(rank, now, seat), sample.reading
        size_bytes = max(reading.reserved_bytes, promised[rank].size_bytes + margins[rank] if rank in promised else 0)
        untaken[place] += size_bytes - reading.reserved_bytes
        fixed[place] += size_bytes - ((present_tokens - view.min_tokens) * view.token_bytes if view else 0)
        token_bytes[place] += view.token_bytes if view else 0
    if view is None:
        return Holding(spare, untaken, fixed, None, False, sleeping)
    granted_tokens = now.granted_tokens or now.tuning.knobs.kv_tokens or present_tokens
    cache = Cache(token_bytes, view.min_tokens, view.most_granted_tokens, present_tokens, granted_tokens, appetite)
    return Holding(spare, untaken, fixed, cache, view.most_granted_tokens > view.boot_tokens, sleeping)


def holding_asleep(now: Snapshot, seat: Seat) -> Holding | None:
    """Return the same for a model that sleeps."""
    if (spare := _spare_bytes(now, seat)) is None:
        return None
    fixed: dict[Place, float] = collections.defaultdict(float)
    for rank, (sample, _) in now.samples().items():
        fixed[_place_of(rank, now, seat)] += sample.reading.reserved_bytes
    return Holding(spare, dict.fromkeys(spare, 0), fixed, None, can_grow=False)


def _spare_bytes(now: Snapshot, seat: Seat) -> dict[Place, tuple[float, int]] | None:
    layout, samples = now.identity.layout, now.samples()
    if len(seat) != layout.nodes or len(samples) < layout.world_size:
        return None
    if any(age_s > STALE_S for _, age_s in samples.values()):
        return None
    spare: dict[Place, tuple[float, int]] = {}
    for rank, (sample, age_s) in samples.items():
        place, size_bytes = _place_of(rank, now, seat), sample.reading.available_bytes - sample.knobs.floor_bytes
        spare[place] = min(spare.get(place, (math.inf, 0)), (age_s, size_bytes))
    return spare


def _sleeping_bytes(now: Snapshot, seat: Seat) -> Bytes:
    samples = now.samples()
    sleeping: dict[Place, float] = collections.defaultdict(float)
    for items in now.budget.ranks if now.budget else ():
        size_bytes = items.sum_of("weights", "buffers", "graphs", "state_cache") - movable_bytes(samples[items.rank][0])
        sleeping[_place_of(items.rank, now, seat)] += max(0, size_bytes)
    return sleeping


def _place_of(rank: int, now: Snapshot, seat: Seat) -> Place:
    layout = now.identity.layout
    devices = seat[layout.node_rank_of(rank)]
    return devices.address, devices.ids[rank % layout.ranks_per_node % len(devices.ids)]


def caches_of(holdings: Mapping[int, Holding]) -> dict[int, Cache]:
    return {number: holding.cache for number, holding in holdings.items() if holding.cache}


def free_bytes(holdings: Mapping[int, Holding]) -> dict[Place, float]:
    """Return what is in no model's budget, and above the floor."""
    free = {}
    for place in {place for holding in holdings.values() for place in holding.spare_bytes}:
        here = [holding for holding in holdings.values() if place in holding.spare_bytes]
        _, spare_bytes = min(holding.spare_bytes[place] for holding in here)
        free[place] = spare_bytes - sum(holding.untaken_bytes[place] for holding in here)
    return free


def capacity_bytes(holdings: Mapping[int, Holding]) -> dict[Place, float]:
    """Return what all caches together can have."""
    caches = caches_of(holdings)
    present = dividing.taken_bytes(caches, {number: cache.present_tokens for number, cache in caches.items()})
    return {place: size + present.get(place, 0) for place, size in free_bytes(holdings).items()}


def room_bytes(holdings: Mapping[int, Holding]) -> dict[Place, float]:
    """Return what would be free with every cache at its smallest."""
    caches = caches_of(holdings)
    least = dividing.taken_bytes(caches, {number: cache.least_tokens for number, cache in caches.items()})
    return {place: size - least.get(place, 0) for place, size in capacity_bytes(holdings).items()}


def written_tokens(now: Snapshot) -> int:
    """Return how many tokens this generation has put into its busiest cache."""
    return max((group.totals.prefilled_tokens + group.totals.output_tokens for group in now.activities()), default=0)


def is_hungry(now: Snapshot, written_when_idle: int) -> bool:
    """Tell whether what it has done since it was last idle, with what waits, fills half of its cache."""
    groups = now.activities()
    coming_tokens = max((group.queued_tokens + group.prefill_left_tokens for group in groups), default=0)
    share = (written_tokens(now) - written_when_idle + coming_tokens) / max([1, *now.kv_tokens.values()])
    return max([share, *(group.cache_usage or 0 for group in groups)]) >= 1 / 2
