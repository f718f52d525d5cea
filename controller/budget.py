"""Itemise each rank's memory, and choose the one KV size that all of them can hold. Pure."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from tidegate.adapters.messages import KvCost, Offer, Reading
from tidegate.controller.config import KvPin
from tidegate.controller.errors import Refusal
from tidegate.controller.units import show_bytes

# A CPU rank's memory is also its user's and the page cache's. Without a limit or a pin, it takes only this much of it.
HOST_KV_FRACTION = 0.25
MIN_KV_TOKENS = 64


@dataclass(frozen=True)
class Wishes:
    floor_bytes: int
    kv: KvPin | None = None
    context_tokens: int | None = None
    on_cpu: bool = False


@dataclass(frozen=True)
class Share:
    """The part of a pool that is one rank's to spend."""

    total_bytes: int
    non_torch_bytes: int  # in use outside the ranks' own figures: the driver, NCCL, other processes
    floor_bytes: int
    free_bytes: int  # what is left after those and after what the rank holds


@dataclass(frozen=True)
class RankBudget:
    rank: int
    source: str
    total_bytes: int
    items: dict[str, int]  # with `kv_bytes`, these add up to the total
    kv_bytes: int  # negative if the rest does not fit
    kv_tokens: int


@dataclass(frozen=True)
class Budget:
    ranks: tuple[RankBudget, ...]
    kv_tokens: int
    context_tokens: int
    limited_by: int
    reason: str


def shares(readings: Mapping[int, Reading], floor_bytes: int) -> dict[int, Share]:
    """Ranks on one device or host split it evenly, its floor too. A limit takes over where it is tighter."""
    pools: dict[str, list[Reading]] = {}
    for reading in readings.values():
        pools.setdefault(reading.pool, []).append(reading)
    held = {pool: sum(reading.reserved_bytes for reading in members) for pool, members in pools.items()}

    def share(own: Reading) -> Share:
        sharers = len(pools[own.pool])
        total, floor = own.total_bytes // sharers, math.ceil(floor_bytes / sharers)
        outside = total - (own.available_bytes + held[own.pool]) // sharers
        if own.limit_bytes is not None and own.limit_bytes - floor_bytes < total - outside - floor:
            total, outside, floor = own.limit_bytes, 0, floor_bytes
        return Share(total, outside, floor, total - outside - floor - own.reserved_bytes)

    return {rank: share(reading) for rank, reading in readings.items()}


def agree(offers: Mapping[int, Offer], wishes: Wishes) -> Budget:
    """A pinned size or context that does not fit is refused, never clamped."""
    split = shares({rank: offer.reading for rank, offer in offers.items()}, wishes.floor_bytes)
    ranks = tuple(_itemise(rank, offers[rank], split[rank], wishes) for rank in sorted(offers))
    tightest = min(ranks, key=lambda budget: (budget.kv_tokens, budget.kv_bytes))
    cost = offers[tightest.rank].kv

    if wishes.kv is None:
        kv_tokens = tightest.kv_tokens
        reason = f"rank {tightest.rank} offers the least: {show_bytes(tightest.kv_bytes)}, or {kv_tokens:,} tokens"
    else:
        kv_tokens = min(_pinned_tokens(wishes.kv, offer.kv) for offer in offers.values())
        if kv_tokens < max(MIN_KV_TOKENS, wishes.context_tokens or 0):
            needed = f"max_context_tokens of {wishes.context_tokens:,}" if wishes.context_tokens else "a request"
            raise Refusal(f"memory.kv holds only {kv_tokens:,} tokens, too few for {needed}")
        _require(tightest, cost, kv_tokens, "memory.kv")
        reason = f"pinned by memory.kv; rank {tightest.rank} offers the least, {tightest.kv_tokens:,} tokens"
    _require(
        tightest,
        cost,
        wishes.context_tokens or MIN_KV_TOKENS,
        "max_context_tokens" if wishes.context_tokens else "serving",
    )
    context_tokens = wishes.context_tokens or min(kv_tokens, *(offer.model_context_tokens for offer in offers.values()))
    return Budget(ranks, kv_tokens, context_tokens, tightest.rank, reason)


def _itemise(rank: int, offer: Offer, share: Share, wishes: Wishes) -> RankBudget:
    weights = min(offer.weights_bytes, offer.reading.reserved_bytes)
    margin = round(offer.margin_fraction * (share.total_bytes - share.non_torch_bytes))
    kv_bytes, spare = share.free_bytes - margin - offer.kv.fixed_bytes, 0
    if wishes.on_cpu and wishes.kv is None and offer.reading.limit_bytes is None:
        wanted = max(
            int(kv_bytes * HOST_KV_FRACTION), _bytes_for(wishes.context_tokens or offer.model_context_tokens, offer.kv)
        )
        spare = max(0, kv_bytes - wanted)
    items = {
        "weights": weights,
        "buffers": offer.reading.reserved_bytes - weights + offer.kv.fixed_bytes,
        "non_torch": share.non_torch_bytes,
        "engine_margin": margin,
        "floor": share.floor_bytes,
        "left_to_host": spare,
    }
    return RankBudget(
        rank, offer.reading.source, share.total_bytes, items, kv_bytes - spare, _tokens_in(kv_bytes - spare, offer.kv)
    )


def _require(tightest: RankBudget, cost: KvCost, tokens: int, what: str) -> None:
    if tokens > tightest.kv_tokens:
        needed = _bytes_for(tokens, cost)
        raise Refusal(
            f"{what} needs {show_bytes(needed)} of KV cache for {tokens:,} tokens, and rank {tightest.rank} is "
            f"{show_bytes(needed - tightest.kv_bytes)} short; {tightest.kv_tokens:,} tokens fit",
            f"rank {tightest.rank} has {show_bytes(tightest.total_bytes)}: {_list_items(tightest.items.items())}",
        )


def _list_items(items: Iterable[tuple[str, int]]) -> str:
    return ", ".join(f"{name} {show_bytes(size)}" for name, size in items if size)


def _pinned_tokens(pin: KvPin, cost: KvCost) -> int:
    return _tokens_in(pin.bytes, cost) if pin.bytes is not None else _whole_pages(pin.tokens or 0, cost)


def _tokens_in(size_bytes: int, cost: KvCost) -> int:
    return max(0, int(size_bytes / cost.bytes_per_token)) // cost.page_tokens * cost.page_tokens


def _whole_pages(tokens: int, cost: KvCost) -> int:
    return math.ceil(tokens / cost.page_tokens) * cost.page_tokens


def _bytes_for(tokens: int, cost: KvCost) -> int:
    return math.ceil(_whole_pages(tokens, cost) * cost.bytes_per_token)
