"""What follows from a budget for the ranks: each one's claim on its pool, and how large the cache may grow. Pure."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping

from tidegate.adapters.domain.readings import Reading
from tidegate.adapters.protocol.messages import Claim, Offer
from tidegate.controller.budget.fitting import Budget
from tidegate.controller.budget.ledger import bytes_for, tokens_in
from tidegate.controller.budget.shares import shares
from tidegate.controller.config.units import show_bytes


def claims(readings: Mapping[int, Reading], floor_bytes: int, lendable_bytes: int = 0) -> tuple[Claim, ...]:
    """A discrete GPU that runs out raises an error by itself. Unified memory would freeze the host instead."""
    limited = shares(readings, floor_bytes)
    pools = shares({rank: dataclasses.replace(r, limit_bytes=None) for rank, r in readings.items()}, floor_bytes)
    sharers, result = Counter(reading.pool for reading in readings.values()), []
    for rank, reading in sorted(readings.items()):
        caps = [reading.limit_bytes] if reading.limit_bytes is not None else []
        if reading.free_bytes is not None:
            caps.append(pools[rank].free_bytes + reading.reserved_bytes)
        ceiling_bytes = limited[rank].free_bytes + reading.reserved_bytes + lendable_bytes
        result.append(Claim(ceiling_bytes, sharers[reading.pool], min(caps, default=None)))
    return tuple(result)


def most_kv_tokens(budget: Budget, offers: Mapping[int, Offer]) -> int:
    """Return the size that can be pinned: the whole offer, with what is left to the host."""
    sizes = (tokens_in(rank.kv_bytes + rank.sum_of("left_to_host"), offers[rank.rank].kv) for rank in budget.ranks)
    return max(budget.kv_tokens, min(sizes))


def address_tokens(budget: Budget, offers: Mapping[int, Offer], lendable_bytes: int = 0) -> int:
    """Return the size to reserve addresses for. Until warm-up is over, a token's bytes and the graphs are estimates.

    `lendable_bytes` is what other models may give each rank later.
    """
    most_tokens = most_kv_tokens(budget, offers)
    if budget.pinned or any(rank.item("left_to_host").bytes for rank in budget.ranks):
        return most_tokens
    page_tokens = max(offer.kv.page_tokens for offer in offers.values())
    lendable_tokens = min(tokens_in(lendable_bytes, offer.kv) for offer in offers.values())
    return most_tokens + max(most_tokens // 2, lendable_tokens) // page_tokens * page_tokens


def most_granted_tokens(budget: Budget, offers: Mapping[int, Offer]) -> int | None:
    """Return what bounds the cache however much other models give up, or None if only its addresses do.

    On unified memory that is its size at boot, since the allocator's cap is set then.
    """
    bounds = []
    for rank in budget.ranks:
        reading, cost = offers[rank.rank].reading, offers[rank.rank].kv
        if rank.item("left_to_host").bytes or reading.free_bytes is not None:
            return budget.kv_tokens
        if rank.fraction_bytes is not None:
            bounds.append(tokens_in(rank.fraction_bytes, cost))
        if reading.limit_bytes is not None:
            taken_bytes = sum(item.bytes for item in rank.items) - rank.sum_of("non_torch", "beyond_fraction")
            bounds.append(tokens_in(reading.limit_bytes - taken_bytes, cost))
    return max(budget.kv_tokens, min(bounds)) if bounds else None


def page_cache_warnings(offers: Mapping[int, Offer], kv_tokens: int) -> Iterator[str]:
    """An integrated GPU's driver may fail an allocation before the kernel has dropped enough page cache for it."""
    for rank, offer in offers.items():
        reading, kv_bytes = offer.reading, bytes_for(kv_tokens, offer.kv)
        if reading.free_bytes is not None and reading.free_bytes < kv_bytes:
            yield (
                f"rank {rank} has {show_bytes(reading.available_bytes)} available but only "
                f"{show_bytes(reading.free_bytes)} free for {show_bytes(kv_bytes)} of KV cache; the rest is page "
                "cache. If the allocation fails, run `sync; echo 3 > /proc/sys/vm/drop_caches` there as root"
            )
