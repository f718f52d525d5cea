"""Find the best KV size, context and chunk that fit into every rank's ledger. Pure."""

import bisect
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tidegate.adapters.domain.steps import Gap
from tidegate.adapters.memory.profile import WARM_UP_TOKENS, Profile
from tidegate.controller.budget import reserve
from tidegate.controller.budget.chunks import chunk_sizes
from tidegate.controller.budget.ledger import (
    EXTRAPOLATED,
    MEASURED,
    Item,
    Ledger,
    RankBudget,
    bytes_for,
    chunk_page_tokens,
    tokens_in,
    whole_pages,
)
from tidegate.controller.budget.reserve import Workload
from tidegate.controller.config.units import show_bytes
from tidegate.controller.config.values import KvPin
from tidegate.controller.errors import Refusal

MIN_CONTEXT_TOKENS = 2 * WARM_UP_TOKENS  # the engine's own warm-up prompt must fit, with its output
USEFUL_CONTEXT_CHUNKS = 16  # an open context that is shorter than so many chunks is worth a smaller chunk


@dataclass(frozen=True)
class BudgetRequest:
    floor_bytes: int
    kv: KvPin | None = None
    context_tokens: int | None = None
    max_chunk_tokens: int = 2048
    min_chunk_tokens: int | None = None
    on_cpu: bool = False
    fraction: float | None = None
    added_margin_bytes: int = 0  # since the engine ran out of memory


@dataclass(frozen=True)
class Budget:
    ranks: tuple[RankBudget, ...]
    kv_tokens: int
    context_tokens: int
    chunk_tokens: int
    min_chunk_tokens: int
    limited_by: int
    reason: str
    chunk_sizes: tuple[int, ...] = ()  # all that it has chosen from
    most_reserve_bytes: int = 0  # what steps can have beside a cache of that size
    state_slots: int = 0
    estimate_share: float = 1  # the part of each estimate that it keeps free
    gap: Gap | None = None
    pinned: bool = False  # then no rank limits the KV cache
    warnings: tuple[str, ...] = ()

    @property
    def workload(self) -> Workload:
        return Workload(self.chunk_tokens, self.min_chunk_tokens, self.context_tokens, self.gap)


def with_standby(budget: Budget, size_bytes: int) -> Budget:
    """Take that much out of each rank's offer, after the boot."""
    if not size_bytes:
        return budget

    def lowered(rank: RankBudget) -> RankBudget:
        kv_bytes = rank.kv_bytes - size_bytes
        kv_tokens = max(0, rank.kv_tokens * kv_bytes // max(1, rank.kv_bytes))
        items = (*rank.items, Item("standby", size_bytes, MEASURED))
        return replace(rank, items=items, kv_bytes=kv_bytes, kv_tokens=kv_tokens)

    return replace(budget, ranks=tuple(map(lowered, budget.ranks)))


class Fitting:
    """A larger chunk or context only ever takes more, so the best that fits is found by bisection."""

    def __init__(
        self,
        ledgers: Sequence[Ledger],
        profile: Profile | None,
        request: BudgetRequest,
        ceiling_tokens: int | None,
        most_chunk_tokens: int | None = None,
    ) -> None:
        self._ledgers, self._profile, self._request = ledgers, profile, request
        self._ceiling_tokens = ceiling_tokens or sys.maxsize
        self._costs = {ledger.rank: ledger.offer.kv for ledger in ledgers}
        self._spare_tokens = max(cost.spare_tokens for cost in self._costs.values())
        self._model_tokens = min(ledger.offer.model_context_tokens for ledger in ledgers)
        self._stated_tokens = self._tokens_of(request.kv) if request.kv else None
        self._pinned_tokens = self._stated_tokens and self._within_fraction(self._stated_tokens)
        self._others = [reserve.other_needs(profile, ledger.offer.engine, ledger.estimate_share) for ledger in ledgers]

        engine = ledgers[0].offer.engine
        self._whole_tokens = engine.whole_tokens
        sizes = chunk_sizes(
            request.max_chunk_tokens,
            chunk_page_tokens(self._costs.values()),
            max(request.min_chunk_tokens or 1, engine.min_chunk_tokens),
            profile.live.sizes if profile else [],
        )
        self._chunks = [size for size in sizes if size <= (most_chunk_tokens or size)]
        # A stated minimum trades speed on long prompts for KV cache, where the cache can take what that frees.
        trades = request.min_chunk_tokens and not request.kv and not any(ledger.leaves_to_host for ledger in ledgers)
        self._last_chunks = self._chunks[-1:] if trades else self._chunks
        gap = reserve.widest_gap(profile) if profile and engine.skips_sizes else None
        least_tokens = request.context_tokens or min(MIN_CONTEXT_TOKENS, self._model_tokens)
        self.least = Workload(self._chunks[-1], self._chunks[-1], least_tokens, gap)

    def best(self) -> Budget:
        """Steps leave out the sizes that cost more than larger ones only if that allows a larger chunk."""
        if not self.fits(self.least):
            raise self._refusal()
        workload = self._best_above(self.least)
        if workload.gap and self.fits(with_all_sizes := replace(self.least, gap=None)):
            other = self._best_above(with_all_sizes)
            if other.chunk_tokens >= workload.chunk_tokens and other.min_chunk_tokens >= workload.min_chunk_tokens:
                workload = other
        return self.budget(workload)

    def fits(self, workload: Workload) -> bool:
        needed_tokens = workload.context_tokens + self._spare_tokens
        if needed_tokens > (self._ceiling_tokens if self._pinned_tokens is None else self._pinned_tokens):
            return False
        return tightest(self._ranks(workload)).kv_tokens >= (self._pinned_tokens or needed_tokens)

    def budget(self, workload: Workload) -> Budget:
        ranks = self._ranks(workload)
        least = tightest(ranks)
        reason = f"rank {least.rank} offers the least: {show_bytes(least.kv_bytes)}, or {least.kv_tokens:,} tokens"
        if least.is_limited_by_fraction:
            reason = f"limited by memory.fraction of {self._request.fraction:g}; {reason}"
        if self._pinned_tokens != self._stated_tokens:
            reason = f"less than the {self._stated_tokens:,} tokens of memory.kv, being {reason}"
        elif self._pinned_tokens is not None:
            reason = f"pinned by memory.kv; {reason}"
        kv_tokens = self._pinned_tokens or min(least.kv_tokens, self._ceiling_tokens)
        free_items = ("transient", "allocator_slack", "beyond_fraction", "engine_margin", "left_to_host")
        return Budget(
            ranks,
            kv_tokens,
            workload.context_tokens,
            workload.chunk_tokens,
            workload.min_chunk_tokens,
            least.rank,
            reason,
            tuple(self._chunks),
            min(
                rank.sum_of(*free_items) + rank.kv_bytes - bytes_for(kv_tokens, self._costs[rank.rank])
                for rank in ranks
            ),
            self._ledgers[0].state_slots,
            self._ledgers[0].estimate_share,
            workload.gap,
            self._pinned_tokens is not None,
        )

    def _tokens_of(self, pin: KvPin) -> int:
        costs, context_tokens = self._costs.values(), self._request.context_tokens
        tokens = min(whole_pages(pin.tokens, cost) if pin.tokens else tokens_in(pin.bytes or 0, cost) for cost in costs)
        if context_tokens and context_tokens <= tokens:  # the engine's spare pages come on top
            return max(tokens, *(whole_pages(context_tokens + self._spare_tokens, cost) for cost in costs))
        return tokens

    def _within_fraction(self, pinned_tokens: int) -> int:
        """Of a pin and a fraction the smaller counts, unless that is too small for the context."""
        sizes = [
            tokens_in(fraction_bytes, ledger.offer.kv)
            for ledger in self._ledgers
            if (fraction_bytes := ledger.fraction_bytes) is not None
        ]
        tokens = min([pinned_tokens, *sizes])
        needed_tokens = (self._request.context_tokens or MIN_CONTEXT_TOKENS) + self._spare_tokens
        return tokens if tokens >= needed_tokens else pinned_tokens

    def _best_above(self, least: Workload) -> Workload:
        """An open context goes at full speed, unless that leaves a few chunks and smaller ones would double it."""
        half_tokens = 0 if self._request.context_tokens else self._longest_context(least) // 2

        def fits(first_tokens: int, last_tokens: int) -> bool:
            useful_tokens = max(least.context_tokens, min(half_tokens, USEFUL_CONTEXT_CHUNKS * last_tokens))
            return last_tokens <= first_tokens and self.fits(
                Workload(first_tokens, last_tokens, useful_tokens, least.gap)
            )

        first = next((size for size in self._chunks if fits(size, least.min_chunk_tokens)), least.chunk_tokens)
        last = next((size for size in self._last_chunks if fits(first, size)), least.min_chunk_tokens)
        workload = Workload(first, last, least.context_tokens, least.gap)
        context_tokens = self._request.context_tokens or self._longest_context(workload)
        return replace(workload, context_tokens=context_tokens) if context_tokens >= least.context_tokens else least

    def _longest_context(self, workload: Workload) -> int:
        lengths = range(1, self._model_tokens + 1)
        return bisect.bisect(lengths, False, key=lambda tokens: not self.fits(replace(workload, context_tokens=tokens)))

    def _ranks(self, workload: Workload) -> tuple[RankBudget, ...]:
        prefills = reserve.prefill_needs(self._profile, workload, self._whole_tokens) if self._profile else []
        pairs = zip(self._ledgers, self._others, strict=True)
        return tuple(ledger.itemise(prefills, others, workload.context_tokens) for ledger, others in pairs)

    def _refusal(self) -> Refusal:
        asked = self._request.context_tokens
        needed_tokens = self.least.context_tokens + self._spare_tokens
        if self._pinned_tokens is not None and needed_tokens > self._pinned_tokens:
            what = f"max_context_tokens of {asked:,}" if asked else "a request"
            return Refusal(f"memory.kv holds only {self._pinned_tokens:,} tokens, and {what} needs {needed_tokens:,}")
        least = tightest(self._ranks(self.least))
        tokens = self._pinned_tokens or needed_tokens
        needed_bytes = bytes_for(tokens, self._costs[least.rank])
        what = "memory.kv" if self._pinned_tokens else "max_context_tokens" if asked else "serving"
        longest = self._longest_context(self.least)
        if self._pinned_tokens and longest:
            way_out = f"{least.kv_tokens:,} tokens fit, or that many with a context of {longest:,}"
        elif self._pinned_tokens:
            way_out = f"{least.kv_tokens:,} tokens fit"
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
