"""What follows from a budget for the running ranks: each one's claim on its pool, and its room for a prefill step."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tidegate.adapters.cost.model import Costs
from tidegate.adapters.memory.governor import SMALL_BYTES
from tidegate.adapters.protocol.messages import Claim, Offer, Reading
from tidegate.controller.budget.fitting import CHUNK_STEP_TOKENS, Budget, BudgetRequest
from tidegate.controller.budget.ledger import RankBudget, bytes_for, tokens_in
from tidegate.controller.budget.shares import shares
from tidegate.controller.config.units import MIB, show_bytes

FULL = 8  # the room is counted in eighths
MARGIN_BYTES = 32 * MIB
TOLERATED_SHORTFALL = 1 / 64  # of the room; about half of the safety margin that is in it
# A tile of fewer rows than this leaves a large GPU's cores idle: 256 MiB is free at 128K and slow at 1M.
LOGITS_ROWS = 1088
LOGIT_BYTES = 4
SMALLEST_LOGITS_BYTES = 256 * MIB
SCRATCH_FACTOR = 1.0625  # the operands beside a tile
PLENTY = 16


@dataclass(frozen=True)
class Need:
    """One rank's room at full speed, and how far clear of it the rank must stay before a rise."""

    room_bytes: int
    margin_bytes: int = 0
    small_bytes: int = 0  # the part of any room that is for the allocator's pool of small blocks
    freed_bytes: int = 0  # beside the room: what the boot kept, and measurements have since shown no need for

    def eighths_in(self, headroom_bytes: int) -> int:
        if headroom_bytes >= max(1, self.room_bytes) * (1 - TOLERATED_SHORTFALL):
            return FULL
        return max(0, FULL * headroom_bytes // max(1, self.room_bytes))


def claims(readings: Mapping[int, Reading], floor_bytes: int) -> tuple[Claim, ...]:
    """A discrete GPU that runs out raises an error by itself. Unified memory would freeze the host instead."""
    own = shares(readings, floor_bytes)
    pools = shares({rank: dataclasses.replace(r, limit_bytes=None) for rank, r in readings.items()}, floor_bytes)
    sharers, found = Counter(reading.pool for reading in readings.values()), []
    for rank, reading in sorted(readings.items()):
        caps = [reading.limit_bytes] if reading.limit_bytes is not None else []
        if reading.free_bytes is not None:
            caps.append(pools[rank].free_bytes + reading.reserved_bytes)
        found.append(
            Claim(own[rank].free_bytes + reading.reserved_bytes, sharers[reading.pool], min(caps, default=None))
        )
    return tuple(found)


def need(budget: RankBudget, cost: Costs | None, agreed: Budget) -> Need:
    """It leaves most of the cushion alone, since an engine's first requests still make some lasting allocations."""
    cushion_bytes = budget.item("cushion").bytes + budget.item("correction").bytes
    unclaimed_bytes = budget.item("left_to_host").bytes + budget.item("beyond_fraction").bytes
    spare = max(0, cushion_bytes + unclaimed_bytes)
    if cost is None:
        room = sum(budget.item(name).bytes for name in ("transient", "allocator_slack", "engine_margin"))
    else:
        first = cost.first_prefill(agreed.chunk_tokens, agreed.context_tokens, agreed.gap)
        room = max(
            first.reserved_bytes,
            cost.worst_prefill(agreed.min_chunk_tokens, agreed.context_tokens, agreed.gap).reserved_bytes,
        )
        if agreed.min_chunk_tokens <= CHUNK_STEP_TOKENS or cushion_bytes < 0:
            # No smaller chunk can help, and the tuner would hold prompts for memory that was never there.
            room += min(0, cushion_bytes + unclaimed_bytes - MARGIN_BYTES)
    small = min(SMALL_BYTES, spare * 3 // 8)
    return Need(room + small, min(MARGIN_BYTES, spare // 16), small, max(0, budget.item("correction").bytes))


def most_kv_tokens(budget: Budget, offers: Mapping[int, Offer], with_transient: bool) -> int:
    """What a running cache can grow to: the whole offer with what is left to the host, and perhaps the steps' room."""
    items = ("left_to_host", *(("transient", "allocator_slack") if with_transient else ()))
    sizes = {rank.rank: rank.kv_bytes + sum(rank.item(name).bytes for name in items) for rank in budget.ranks}
    most_tokens = min(tokens_in(size_bytes, offers[rank].kv) for rank, size_bytes in sizes.items())
    return max(budget.kv_tokens, within_fraction(most_tokens, budget, offers))


def within_fraction(kv_tokens: int, budget: Budget, offers: Mapping[int, Offer]) -> int:
    """Lower that size of the cache to what `memory.fraction` allows on every rank."""
    for rank in budget.ranks:
        if rank.fraction_bytes is not None:
            allowed_bytes = rank.fraction_bytes - rank.item("engine_margin").bytes
            kv_tokens = min(kv_tokens, max(budget.kv_tokens, tokens_in(allowed_bytes, offers[rank.rank].kv)))
    return kv_tokens


def logits_budget(
    engine_bytes: int, request: BudgetRequest, context_tokens: int, free_bytes: int, streams: bool
) -> int:
    """Enough for a whole chunk, since every cut costs time, and no more than half of what the weights have left.

    With the context left open, the KV cache comes first: short of memory, it is the least that keeps the GPU busy.
    """
    whole = round(request.max_chunk_tokens * LOGIT_BYTES * context_tokens * SCRATCH_FACTOR)
    busy = 0 if streams else LOGITS_ROWS * LOGIT_BYTES * context_tokens
    wanted = whole if request.context_tokens else min(whole, max(busy, free_bytes // PLENTY))
    return math.ceil(min(engine_bytes, max(SMALLEST_LOGITS_BYTES, wanted), max(MIB, free_bytes // 2)) / MIB) * MIB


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


def floor_left(budget: Budget, offers: Mapping[int, Offer], floor_bytes: int) -> int:
    """The floor, less what warm-up has borrowed from it."""
    split = shares({rank: offer.reading for rank, offer in offers.items()}, floor_bytes)
    kept = (floor_bytes * rank.item("floor").bytes // max(1, split[rank.rank].floor_bytes) for rank in budget.ranks)
    return min(floor_bytes, *kept)
