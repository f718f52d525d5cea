"""Tell a hold that the engine's own growth has caused from one that a neighbour has. Pure.

Only a restart gives leaked memory back. It does nothing about a neighbour or a raised floor. So the memory that the
tightest rank's pool has lost since the engine began to serve is split into the engine's part and all the rest.
"""

import collections
import statistics
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tidegate.workers.spec import WorkerView

BASELINE_S = 30  # the median of so long leaves out the steps that were running
LEAST_LEAK_BYTES = 256 << 20
LEAK_SHARE = 1 / 2  # of what the pool has lost, so the engine has taken more than all others together
HELD_FOR_S = 60


@dataclass(frozen=True)
class Usage:
    """One pool's memory. The allocators' caches and what the KV cache has returned are left out of all figures."""

    engine_bytes: int
    spare_bytes: int  # above the floor
    floor_bytes: int
    driver_bytes: int | None = None  # what the ranks hold on the GPU past their allocator, if NVML says


@dataclass(frozen=True)
class Watch:
    since: float
    early: Mapping[str, tuple[Usage, ...]] = field(default_factory=dict)  # by pool, while no prefill was held
    leaking_since: float | None = None


@dataclass(frozen=True)
class Leak:
    rank: int
    size_bytes: int


def judge(
    watch: Watch, now: float, views: Collection[WorkerView], untouched_bytes: int = 0, standby_bytes: int = 0
) -> Watch | Leak:
    """`untouched_bytes` may come into use with no leak: a CPU rank's cache gets its pages as it fills.

    `standby_bytes` count as spare, since the standby is gone before a prefill is held. Both are for one rank.
    """
    samples = {rank: sample for view in views for rank, (sample, _) in view.samples.items()}
    if not samples or any(view.compiling for view in views):  # a compiler gives its memory back
        return replace(watch, leaking_since=None)
    if not any(sample.knobs.hold for sample in samples.values()):
        sharers_of = collections.Counter(sample.reading.pool for sample in samples.values())
        return _with_early_usage(watch, now, views, {pool: n * standby_bytes for pool, n in sharers_of.items()})
    tightest = min(samples, key=lambda rank: samples[rank].headroom_bytes)
    reading = samples[tightest].reading
    pool = reading.pool
    if pool not in watch.early or (usage := usage_of(pool, views)) is None:
        return replace(watch, leaking_since=None)
    baseline = _median(watch.early[pool])
    sharers = sum(sample.reading.pool == pool for sample in samples.values())
    grown_bytes = usage.engine_bytes - baseline.engine_bytes - untouched_bytes * sharers
    if usage.driver_bytes is not None and baseline.driver_bytes is not None:
        grown_bytes += usage.driver_bytes - baseline.driver_bytes
    lost_bytes = baseline.spare_bytes - usage.spare_bytes
    if reading.usable_bytes < reading.available_bytes:  # its `memory.limit` binds, of which no neighbour takes anything
        lost_bytes = grown_bytes + usage.floor_bytes - baseline.floor_bytes
    if grown_bytes < max(LEAST_LEAK_BYTES, lost_bytes * LEAK_SHARE):
        return replace(watch, leaking_since=None)
    if watch.leaking_since is None:
        return replace(watch, leaking_since=now)
    return Leak(tightest, grown_bytes) if now - watch.leaking_since >= HELD_FOR_S else watch


def usage_of(pool: str, views: Collection[WorkerView]) -> Usage | None:
    """Return None if the engine's part of a host's memory is not known."""
    engine_bytes = returnable_bytes = 0
    floor_bytes = 0
    available_bytes = []
    driver_bytes: list[int | None] = []
    for view in views:
        samples = {rank: sample for rank, (sample, _) in view.samples.items() if sample.reading.pool == pool}
        if any(sample.reading.source != "cuda" for sample in samples.values()):
            if view.host_bytes is None:
                return None
            engine_bytes += view.host_bytes
        for rank, sample in samples.items():
            reading, gpu = sample.reading, view.gpus.get(rank)
            floor_bytes = sample.knobs.floor_bytes
            available_bytes.append(reading.available_bytes)
            is_on_gpu = reading.source == "cuda" or reading.free_bytes is not None
            if is_on_gpu:  # a CPU rank's tensors are among the host's bytes
                returned_bytes = sample.cache.returned_bytes if sample.cache else 0
                engine_bytes += reading.allocated_bytes + returned_bytes
                returnable_bytes += reading.reserved_bytes - reading.allocated_bytes - returned_bytes
            driver_bytes.append(gpu.process_bytes - reading.reserved_bytes if gpu and gpu.process_bytes else None)
    known_bytes = [size_bytes for size_bytes in driver_bytes if size_bytes is not None]
    is_known = len(known_bytes) == len(driver_bytes)
    spare_bytes = min(available_bytes) + returnable_bytes - floor_bytes
    return Usage(engine_bytes, spare_bytes, floor_bytes, sum(known_bytes) if is_known else None)


def _with_early_usage(watch: Watch, now: float, views: Collection[WorkerView], pools: Mapping[str, int]) -> Watch:
    """`pools` has what the standby may hold of each."""
    since = watch.since if watch.early else now
    early = dict(watch.early)
    for pool in pools if now - since <= BASELINE_S else ():
        if usage := usage_of(pool, views):
            early[pool] = (*early.get(pool, ()), replace(usage, spare_bytes=usage.spare_bytes + pools[pool]))
    return Watch(since, early)


def _median(usages: Sequence[Usage]) -> Usage:
    driver_bytes = [usage.driver_bytes for usage in usages if usage.driver_bytes is not None]
    return Usage(
        statistics.median_high(usage.engine_bytes for usage in usages),
        statistics.median_low(usage.spare_bytes for usage in usages),
        statistics.median_low(usage.floor_bytes for usage in usages),
        statistics.median_high(driver_bytes) if driver_bytes else None,
    )
