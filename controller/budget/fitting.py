"""Find the best KV size, context and chunk that fit into every rank's ledger."""

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tidegate.adapters.protocol.messages import Gap, Offer
from tidegate.controller.budget.ledger import (
    EXTRAPOLATED,
    Late,
    Ledger,
    RankBudget,
    Workload,
    bytes_for,
    chunk_page_tokens,
    tokens_in,
    whole_pages,
)
from tidegate.controller.budget.search import largest_for_all
from tidegate.controller.budget.shares import shares
from tidegate.controller.config.schema import KvPin
from tidegate.controller.config.units import show_bytes
from tidegate.controller.errors import Refusal

MIN_CONTEXT_TOKENS = 64
CHUNK_STEP_TOKENS = 256
USEFUL_CONTEXT_CHUNKS = 16
GAP_STEP_TOKENS = 32
MAX_CHUNK_SIZES = 256


@dataclass(frozen=True)
class BudgetRequest:
    floor_bytes: int
    kv: KvPin | None = None
    context_tokens: int | None = None
    max_chunk_tokens: int = 2048
    min_chunk_tokens: int | None = None
    on_cpu: bool = False
    fraction: float | None = None


@dataclass(frozen=True)
class Budget:
    ranks: tuple[RankBudget, ...]
    kv_tokens: int
    context_tokens: int
    chunk_tokens: int
    min_chunk_tokens: int
    limited_by: int
    reason: str
    state_slots: int = 0
    belief: float = 1  # the part of each estimate that it keeps free
    gap: Gap | None = None
    pinned: bool = False  # then no rank limits the KV cache
    warnings: tuple[str, ...] = ()

    @property
    def workload(self) -> Workload:
        return Workload(self.chunk_tokens, self.min_chunk_tokens, self.context_tokens, self.gap)


def open_ledgers(offers: Mapping[int, Offer], request: BudgetRequest, late: Mapping[int, Late]) -> list[Ledger]:
    split = shares({rank: offer.reading for rank, offer in offers.items()}, request.floor_bytes)
    modest = request.on_cpu and request.kv is None
    return [
        Ledger(rank, offer, split[rank], late.get(rank), modest and offer.reading.limit_bytes is None, request.fraction)
        for rank, offer in sorted(offers.items())
    ]


class Fitting:
    """A larger chunk or context only ever takes more, so the best that fits is found by bisection."""

    def __init__(self, ledgers: Sequence[Ledger], request: BudgetRequest, ceiling_tokens: int | None = None) -> None:
        self._ceiling_tokens = ceiling_tokens or sys.maxsize
        self._ledgers = ledgers
        self._tightest_first = sorted(ledgers, key=lambda ledger: ledger.share.free_bytes)
        self._longest: dict[tuple[int, int, Gap | None], int] = {}
        self._request = request
        self._costs = {ledger.rank: ledger.offer.kv for ledger in ledgers}
        self._spare_tokens = max(cost.spare_tokens for cost in self._costs.values())
        self._model_tokens = min(ledger.offer.model_context_tokens for ledger in ledgers)
        self._pinned_tokens = None
        if pin := request.kv:
            self._pinned_tokens = min(
                whole_pages(pin.tokens, cost) if pin.tokens else tokens_in(pin.bytes or 0, cost)
                for cost in self._costs.values()
            )
            if request.context_tokens and request.context_tokens <= self._pinned_tokens:  # the spare comes on top
                needed = (whole_pages(request.context_tokens + self._spare_tokens, c) for c in self._costs.values())
                self._pinned_tokens = max(self._pinned_tokens, *needed)
        engine_min_tokens = max(ledger.offer.engine.min_chunk_tokens for ledger in ledgers)
        self.chunks = _chunk_sizes(request, chunk_page_tokens(self._costs.values()), engine_min_tokens)
        # A stated minimum trades speed on long prompts for KV cache, where the cache can take what that frees.
        traded = request.min_chunk_tokens and not request.kv and not any(ledger.leave_to_host for ledger in ledgers)
        self.min_chunks = self.chunks[-1:] if traded else self.chunks
        least_tokens = request.context_tokens or min(MIN_CONTEXT_TOKENS, self._model_tokens)
        self.least = Workload(self.chunks[-1], self.chunks[-1], least_tokens)
        skipping = [own.costs for own in ledgers if own.costs and own.offer.engine.skips_sizes]
        high = max((costs.cheaper_from(request.context_tokens or self._model_tokens) for costs in skipping), default=0)
        usable = self.chunks[-1] < high <= self.chunks[0]
        self._widest_gap = Gap(max(costs.smallest_tokens for costs in skipping), high) if usable else None
        if self._widest_gap and not self.fits(self.least):
            self.least = replace(self.least, gap=self._widest_gap)

    def best(self) -> Budget:
        """If sizes that cost more than larger ones are all that keeps the chunk down, steps leave those out."""
        if not self.fits(least := self.least):
            raise self._refusal()
        workload = self._best_above(least)
        if (gap := self._widest_gap) and (least.gap or workload.min_chunk_tokens < gap.high_tokens):
            gapped = self._best_above(replace(least, gap=gap))
            if least.gap or gapped.min_chunk_tokens >= gap.high_tokens:
                lows = range(gap.high_tokens - GAP_STEP_TOKENS, gap.low_tokens, -GAP_STEP_TOKENS)
                narrower = (replace(gapped, gap=Gap(low, gap.high_tokens)) for low in lows)
                workload = next(filter(self.fits, narrower), gapped)
        return self.budget(workload)

    def _best_above(self, least: Workload) -> Workload:
        """An open context goes at full speed, unless that leaves a few chunks and smaller ones would double it."""
        half, fastest = 0, replace(least, chunk_tokens=self.chunks[0], min_chunk_tokens=self.min_chunks[0])
        if self._request.context_tokens:
            if self.fits(fastest):
                return fastest
        elif (longest := self.longest_context(fastest)) >= USEFUL_CONTEXT_CHUNKS * fastest.chunk_tokens:
            return replace(fastest, context_tokens=longest)
        else:
            half = self.longest_context(least) // 2

        def fits(chunk: int, min_chunk: int) -> bool:
            useful = max(least.context_tokens, min(half, USEFUL_CONTEXT_CHUNKS * min_chunk))
            return min_chunk <= chunk and self.fits(Workload(chunk, min_chunk, useful, least.gap))

        # An estimate can dip a little where one measured row ends, so the least workload is the only one known to fit.
        chunk = next((size for size in self.chunks if fits(size, least.min_chunk_tokens)), least.chunk_tokens)
        min_chunk = next((size for size in self.min_chunks if fits(chunk, size)), least.min_chunk_tokens)
        workload = Workload(chunk, min_chunk, least.context_tokens, least.gap)
        context_tokens = self._request.context_tokens or self.longest_context(workload)
        return replace(workload, context_tokens=context_tokens) if context_tokens >= least.context_tokens else least

    def fits(self, workload: Workload) -> bool:
        return all(self._fits_rank(ledger, workload) for ledger in self._tightest_first)

    def longest_context(self, workload: Workload) -> int:
        def fits(ledger: Ledger, tokens: int) -> bool:
            return self._fits_rank(ledger, replace(workload, context_tokens=tokens))

        if (key := (workload.chunk_tokens, workload.min_chunk_tokens, workload.gap)) not in self._longest:
            self._longest[key] = max(0, largest_for_all(self._tightest_first, fits, 1, self._model_tokens))
        return self._longest[key]

    def _fits_rank(self, ledger: Ledger, workload: Workload) -> bool:
        needed = workload.context_tokens + self._spare_tokens
        if needed > (self._ceiling_tokens if self._pinned_tokens is None else self._pinned_tokens):
            return False
        return ledger.itemise(workload).kv_tokens >= (self._pinned_tokens or needed)

    def ranks(self, workload: Workload) -> tuple[RankBudget, ...]:
        return tuple(ledger.itemise(workload) for ledger in self._ledgers)

    def budget(self, workload: Workload) -> Budget:
        ranks = self.ranks(workload)
        least = tightest(ranks)
        reason = f"rank {least.rank} offers the least: {show_bytes(least.kv_bytes)}, or {least.kv_tokens:,} tokens"
        if least.is_limited_by_fraction:
            reason = f"limited by memory.fraction of {self._request.fraction:g}; {reason}"
        if self._pinned_tokens is not None:
            reason = f"pinned by memory.kv; {reason}"
        kv_tokens = self._pinned_tokens or min(least.kv_tokens, self._ceiling_tokens)
        sizes = (kv_tokens, workload.context_tokens, workload.chunk_tokens, workload.min_chunk_tokens)
        return Budget(
            ranks,
            *sizes,
            least.rank,
            reason,
            self._ledgers[0].state_slots,
            self._ledgers[0].belief,
            workload.gap,
            self._pinned_tokens is not None,
        )

    def _refusal(self) -> Refusal:
        asked = self._request.context_tokens
        needed_tokens = self.least.context_tokens + self._spare_tokens
        if self._pinned_tokens is not None and needed_tokens > self._pinned_tokens:
            what = f"max_context_tokens of {asked:,}" if asked else "a request"
            return Refusal(f"memory.kv holds only {self._pinned_tokens:,} tokens, and {what} needs {needed_tokens:,}")
        least = tightest(self.ranks(self.least))
        tokens = self._pinned_tokens or needed_tokens
        needed_bytes = bytes_for(tokens, self._costs[least.rank])
        what = "memory.kv" if self._pinned_tokens else "max_context_tokens" if asked else "serving"
        longest = self.longest_context(self.least)
        if self._pinned_tokens:
            way_out = f"{least.kv_tokens:,} tokens fit" + (
                f", or that many with a context of {longest:,}" * (longest > 0)
            )
        else:
            way_out = f"a context of {longest:,} tokens fits" if longest >= MIN_CONTEXT_TOKENS else "no context fits"
        items = ", ".join(f"{item.name} {show_bytes(item.bytes)}" for item in least.items if item.bytes)
        if least.is_limited_by_fraction:
            cause = f"memory.fraction of {self._request.fraction:g} is what limits the cache; raise it or leave it out"
        elif least.item("transient").origin == EXTRAPOLATED:
            cause = f"its transient, which is extrapolated beyond what the probe could run: {least.transient_cause}"
        else:
            cause = f"its transient: {least.transient_cause}"
        return Refusal(
            f"{what} needs {show_bytes(needed_bytes)} of KV cache for {tokens:,} tokens, and rank {least.rank} is "
            f"{show_bytes(needed_bytes - least.kv_bytes)} short; {way_out}",
            f"rank {least.rank} has {show_bytes(least.total_bytes)}: {items}",
            cause,
        )


def tightest(ranks: Sequence[RankBudget]) -> RankBudget:
    return min(ranks, key=lambda rank: (rank.kv_tokens, rank.kv_bytes))


def _chunk_sizes(request: BudgetRequest, page_tokens: int, engine_min_tokens: int) -> list[int]:
    """From the largest down."""
    largest, step = request.max_chunk_tokens, math.lcm(CHUNK_STEP_TOKENS, page_tokens)
    step = step if step <= largest else CHUNK_STEP_TOKENS
    step *= math.ceil(largest / step / MAX_CHUNK_SIZES)
    smallest = min(
        largest, math.ceil(max(request.min_chunk_tokens or step, engine_min_tokens) / page_tokens) * page_tokens
    )
    return sorted({largest, smallest, *range(math.ceil(smallest / step) * step, largest, step)}, reverse=True)
