"""The memory that a standby would draw on, from the serving generation's budget and its workers' views. Pure."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence

from tidegate.adapters.memory.profile import TOLERATED_SHORTFALL
from tidegate.adapters.memory.table import CLEAR_DIFFERENCE
from tidegate.adapters.protocol.messages import Sample
from tidegate.controller.boot import canary
from tidegate.controller.budget.fitting import Budget
from tidegate.controller.replica.standby_rule import Pool
from tidegate.controller.state.snapshot import Snapshot
from tidegate.workers.spec import Footprint, WorkerView


def scratch_tokens(budget: Budget) -> int:
    """Return a cache that holds the canary, with as much as a chunk to spare for the engine's own reserve."""
    long_tokens = canary.long_tokens(budget.chunk_tokens, budget.context_tokens)
    return min(budget.kv_tokens, long_tokens + budget.chunk_tokens)


def would_get_larger_cache(snapshot: Snapshot) -> bool:
    """Tell whether so much memory has come free on every rank that a new budget would give a clearly larger cache."""
    budget, samples = snapshot.budget, snapshot.samples()
    if budget is None or budget.pinned or not samples:
        return False
    for items in budget.ranks:
        if items.rank not in samples or items.is_limited_by_fraction:
            return False
        pool = _of_rank(snapshot, items.rank, samples[items.rank][0], None)
        free_bytes = pool.spare_bytes - pool.returned_bytes + snapshot.room.used_bytes
        gain_bytes = free_bytes - items.sum_of("cushion", "engine_margin", "left_to_host")
        if gain_bytes <= CLEAR_DIFFERENCE * (pool.cache_bytes or 0):
            return False
    return True


def pools_of(snapshot: Snapshot, views: Mapping[int, WorkerView]) -> list[Pool]:
    """Return each host, and each rank that has a GPU's own memory or a limit."""
    assert snapshot.site is not None
    by_address = collections.defaultdict(list)
    for index, view in views.items():
        by_address[snapshot.site.addresses[index]].append(view)
    return [pool for address, here in by_address.items() for pool in _pools_on(snapshot, address, here)]


def _pools_on(snapshot: Snapshot, address: str, views: Sequence[WorkerView]) -> list[Pool]:
    samples = {rank: sample for view in views for rank, (sample, _) in view.samples.items()}
    ranks = {rank: _of_rank(snapshot, rank, samples[rank], _footprint(view)) for view in views for rank in view.samples}
    sharing = [rank for rank, sample in samples.items() if sample.reading.source != "cuda"]
    shared = [ranks[rank] for rank in sharing]
    footprints = [_footprint(view) for view in views]
    processes_bytes = _total([footprint.host_bytes if footprint else None for footprint in footprints])
    promised_bytes = max((snapshot.promised_bytes.get(samples[rank].reading.host, 0) for rank in sharing), default=0)
    host = Pool(
        address,
        sum(pool.spare_bytes for pool in shared) - promised_bytes,
        _total([view.imports_bytes for view in views]),
        _total([processes_bytes, *(pool.full_bytes for pool in shared)]),
        sum(pool.boot_bytes for pool in shared),
        sum(pool.margin_bytes for pool in shared),
        len(shared),
        sum(pool.cache_bytes or 0 for pool in shared) if shared else None,
        sum(pool.returned_bytes for pool in shared),
        sum(pool.can_give_bytes for pool in shared),
    )
    if sharing and all(samples[rank].reading.limit_bytes is None for rank in sharing):
        return [host]
    floor_bytes = max((sample.knobs.floor_bytes for sample in samples.values()), default=0)
    owed_bytes = promised_bytes + sum(samples[rank].knobs.reserve_bytes for rank in sharing)
    spare_bytes = min(view.host_available_bytes for view in views) - floor_bytes - owed_bytes
    return [dataclasses.replace(host, spare_bytes=spare_bytes, caches=0, can_give_bytes=0), *ranks.values()]


def _of_rank(snapshot: Snapshot, rank: int, sample: Sample, footprint: Footprint | None) -> Pool:
    """A standby's processes are left out of it."""
    name = f"the memory of rank {rank}"
    spare_bytes = sample.headroom_bytes - round(sample.knobs.reserve_bytes * (1 - TOLERATED_SHORTFALL))
    if (budget := snapshot.budget) is None:
        return Pool(name, spare_bytes, 0, None)
    items = next(items for items in budget.ranks if items.rank == rank)
    bytes_per_token = items.kv_bytes / max(1, items.kv_tokens)
    full_bytes, scratch_bytes = None, round(scratch_tokens(budget) * bytes_per_token)
    if footprint:
        driver_bytes = items.sum_of("non_torch") if footprint.driver_bytes is None else footprint.driver_bytes
        full_bytes = footprint.device_bytes + driver_bytes
        scratch_bytes += footprint.fixed_cache_bytes
    sizes = snapshot.tuning.cache if snapshot.tuning else None
    can_give_tokens = sample.cache.kv_tokens - sizes.min_tokens if sample.cache and sizes and not sizes.pinned else 0
    return Pool(
        name,
        spare_bytes,
        0,
        full_bytes,
        scratch_bytes + items.sum_of("transient", "allocator_slack"),
        items.sum_of("cushion"),
        1,
        round(budget.kv_tokens * bytes_per_token),
        max(0, sample.cache.returned_bytes) if sample.cache else 0,
        max(0, round(can_give_tokens * bytes_per_token)),
    )


def _footprint(view: WorkerView) -> Footprint | None:
    """Until the standby has been measured, the serving generation stands in for it."""
    return (view.standby and view.standby.footprint) or view.footprint


def _total(sizes: Sequence[int | None]) -> int | None:
    return None if None in sizes else sum(filter(None, sizes))
