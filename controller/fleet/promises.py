"""Memory that replicas have in their budgets and have not taken yet. Pure.

On a CPU, a cache takes its pages only as it fills, and a step's memory is free between steps. Both look available to
a replica that boots on the same host, and must not be given out twice.
"""

import collections
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from tidegate.adapters.domain.readings import Reading
from tidegate.controller.config.units import show_bytes
from tidegate.controller.state.snapshot import Snapshot

_OF_OTHERS = ("non_torch", "floor", "beyond_fraction", "engine_margin", "left_to_host")


@dataclass(frozen=True)
class Promise:
    """What one rank may take. It stands while its replica restarts."""

    reading: Reading  # its latest
    size_bytes: int


def promises_of(now: Snapshot) -> dict[int, Promise]:
    """Return them by rank, for a replica that serves."""
    samples = now.samples()
    kv_tokens = now.kv_tokens
    promises = {}
    for rank in now.budget.ranks if now.budget else ():
        if rank.rank in samples:
            cache_bytes = rank.kv_bytes * kv_tokens.get(rank.rank, 0) // max(1, rank.kv_tokens)
            other_bytes = sum(item.bytes for item in rank.items if item.name not in _OF_OTHERS)
            promises[rank.rank] = Promise(samples[rank.rank][0].reading, cache_bytes + other_bytes)
    return promises


def untaken_bytes(promises: Mapping[int, Promise], now: Snapshot) -> collections.Counter[str]:
    """Return them by pool, for one replica. A rank that gives no reading holds nothing."""
    samples = now.samples()
    untaken: collections.Counter[str] = collections.Counter()
    for rank, promise in promises.items():
        taken_bytes = samples[rank][0].reading.reserved_bytes if rank in samples else 0
        for pool in {promise.reading.pool, promise.reading.host}:
            untaken[pool] += max(0, promise.size_bytes - taken_bytes)
    return untaken


def lack_for_another(like: Iterable[Promise], untaken: Mapping[str, int], floor_bytes: int) -> str:
    """Say why the hosts of a replica have no memory for another one like it, or return an empty text."""
    needed: collections.Counter[str] = collections.Counter()
    for promise in like:
        reading = promise.reading
        needed[reading.pool] += promise.size_bytes
        spare_bytes = max(0, reading.available_bytes - floor_bytes - untaken.get(reading.pool, 0))
        if needed[reading.pool] > spare_bytes:
            return f"a replica takes {show_bytes(needed[reading.pool])}, and the host has {show_bytes(spare_bytes)}"
    return ""
