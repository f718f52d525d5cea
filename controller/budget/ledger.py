"""The equation, for one rank: kv = memory - floor - resident - step reserve - margin. Pure."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tidegate.adapters.domain.cache import FractionRule, KvCost
from tidegate.adapters.memory.exhaustion import EMPTY_BYTES
from tidegate.adapters.protocol.messages import Offer
from tidegate.controller.budget.reserve import Need
from tidegate.controller.budget.shares import Share

MARGIN_SHARE = 1 / 256  # of the rank's memory, for kernels and library workspaces that load on first use
HOST_KV_SHARE = 1 / 4  # a CPU rank's memory is also its user's, so with no limit and no pin it takes only so much

# Where an item's figure comes from.
MEASURED, EXTRAPOLATED, LAST_BOOT = "measured", "extrapolated", "last boot"
ENGINE, ENGINE_ESTIMATE, SET = "engine", "engine estimate", "set"


@dataclass(frozen=True)
class Item:
    name: str
    bytes: int
    origin: str


@dataclass(frozen=True)
class RankBudget:
    rank: int
    source: str
    total_bytes: int
    items: tuple[Item, ...]  # with `kv_bytes`, these add up to the total
    kv_bytes: int  # negative if the rest does not fit
    kv_tokens: int
    prefill_bytes: int  # the tensors of the costliest prefill step
    transient_cause: str
    fraction_bytes: int | None = None  # the most KV cache that `memory.fraction` allows

    def item(self, name: str) -> Item:
        return next(item for item in self.items if item.name == name)

    def sum_of(self, *names: str) -> int:
        return sum(self.item(name).bytes for name in names)

    @property
    def is_limited_by_fraction(self) -> bool:
        return self.item("beyond_fraction").bytes > 0 and not self.item("left_to_host").bytes


def usual_margin_bytes(memory_bytes: int) -> int:
    """Return the margin of a rank that has not run out of memory. It is never so small that the rank is empty."""
    return max(EMPTY_BYTES, int(memory_bytes * MARGIN_SHARE))


@dataclass(frozen=True)
class Ledger:
    rank: int
    offer: Offer
    share: Share
    added_margin_bytes: int = 0  # since the engine ran out of memory
    late_bytes: int | None = None  # what an earlier boot's warm-up took beyond the engine's estimate
    leaves_to_host: bool = False
    fraction: float | None = None
    state_slots: int = 0
    estimate_share: float = 1  # the part of each estimate that is kept free
    margin_share: float = 1  # the part of the usual margin that is kept free

    def itemise(self, prefills: Sequence[Need], others: Sequence[Need], context_tokens: int) -> RankBudget:
        offer, share, cost = self.offer, self.share, self.offer.kv
        weights_bytes = min(offer.weights_bytes, offer.reading.reserved_bytes)
        captured_bytes = offer.engine.graphs_bytes if offer.warmed_up else 0
        buffers_bytes = offer.reading.reserved_bytes - weights_bytes - captured_bytes + cost.fixed_bytes
        usual_bytes = 0 if offer.provisional else usual_margin_bytes(share.total_bytes)
        transient, slack, cause = _step_reserve([*others[:1], *prefills, *others[1:]])
        items = [
            Item("weights", weights_bytes, MEASURED),
            Item("buffers", buffers_bytes, MEASURED),
            Item("non_torch", share.non_torch_bytes, MEASURED),
            self._graphs(),
            transient,
            slack,
            Item("state_cache", self._state_bytes, SET),
            Item("cushion", usual_bytes + self.added_margin_bytes, SET),
            Item("floor", share.floor_bytes, SET),
        ]
        correction = Item("correction", round(usual_bytes * (self.margin_share - 1)), MEASURED)
        left_bytes = share.total_bytes - sum(item.bytes for item in (*items, correction))

        fraction_bytes = self.fraction_bytes
        beyond_fraction = 0 if fraction_bytes is None else max(0, left_bytes - fraction_bytes)
        engine_margin = max(0, self._engine_margin(left_bytes) - beyond_fraction)  # the same free memory serves as both
        kv_bytes, left_to_host = left_bytes - beyond_fraction - engine_margin, 0
        if self.leaves_to_host:
            needed_bytes = bytes_for(context_tokens + cost.spare_tokens, cost)
            left_to_host = max(0, kv_bytes - max(int(left_bytes * HOST_KV_SHARE), needed_bytes))
        kv_bytes -= left_to_host
        items += [
            Item("beyond_fraction", beyond_fraction, SET),
            Item("engine_margin", engine_margin, ENGINE),
            Item("left_to_host", left_to_host, SET),
            correction,
        ]
        return RankBudget(
            self.rank,
            offer.reading.source,
            share.total_bytes,
            tuple(items),
            kv_bytes,
            tokens_in(kv_bytes, cost),
            max((need.live_bytes for need in prefills), default=0),
            cause,
            fraction_bytes,
        )

    @property
    def _state_bytes(self) -> int:
        states = self.offer.kv.states
        return states.bytes_for(self.state_slots) if states else 0

    def _graphs(self) -> Item:
        engine = self.offer.engine
        if self.offer.provisional:  # the engine measures them under this ceiling
            return Item("graphs", 0, ENGINE_ESTIMATE)
        if self.offer.warmed_up:
            return Item("graphs", engine.graphs_bytes + max(0, self.late_bytes or 0), MEASURED)
        # The last boot's figure leaves out what the driver took, which cannot be told from other processes' memory.
        counts_driver = self.share.non_torch_bytes > 0 and self.offer.reading.source == "cuda"
        if self.late_bytes is None or (self.late_bytes < 0 and counts_driver):
            return Item("graphs", round(engine.graphs_bytes * self.estimate_share), ENGINE_ESTIMATE)
        return Item("graphs", max(0, engine.graphs_bytes + self.late_bytes), LAST_BOOT)

    @property
    def fraction_bytes(self) -> int | None:
        """The most KV cache that `memory.fraction` allows."""
        if self.fraction is None:
            return None
        reading = self.offer.reading
        rule = self.offer.fraction_rule or FractionRule(reading.total_bytes, reading.reserved_bytes)
        return rule.cache_bytes(self.fraction) - self._state_bytes

    def _engine_margin(self, left_bytes: int) -> int:
        engine = self.offer.engine
        if engine.most_kv_tokens is not None:
            return max(0, left_bytes - bytes_for(engine.most_kv_tokens, self.offer.kv))
        memory_bytes = self.share.total_bytes - self.share.non_torch_bytes
        return round(self.estimate_share * engine.margin_fraction * memory_bytes)


def _step_reserve(needs: Sequence[Need]) -> tuple[Item, Item, str]:
    """Return the costliest step's tensors, what the allocator adds, and that step. The engine's need comes first."""
    costliest = max(needs, key=lambda need: need.live_bytes)
    ours = EXTRAPOLATED if any(need.extrapolated for need in needs) else MEASURED
    origin = ENGINE if costliest is needs[0] and ours == MEASURED else ours
    slack_bytes = max(need.reserved_bytes for need in needs) - costliest.live_bytes
    return Item("transient", costliest.live_bytes, origin), Item("allocator_slack", slack_bytes, ours), costliest.cause


def move_to(budget: RankBudget, name: str, size_bytes: int, cost: KvCost) -> RankBudget:
    """Take that much out of the offer and add it to an item."""
    items = tuple(
        dataclasses.replace(item, bytes=item.bytes + size_bytes) if item.name == name else item for item in budget.items
    )
    kv_bytes = budget.kv_bytes - size_bytes
    return dataclasses.replace(budget, items=items, kv_bytes=kv_bytes, kv_tokens=tokens_in(kv_bytes, cost))


def tokens_in(size_bytes: int, cost: KvCost) -> int:
    return max(0, int(size_bytes / cost.bytes_per_token)) // cost.page_tokens * cost.page_tokens


def chunk_page_tokens(costs: Iterable[KvCost]) -> int:
    """Return what a chunk must be a multiple of."""
    return max(1 if cost.splits_pages else cost.page_tokens for cost in costs)


def whole_pages(tokens: int, cost: KvCost) -> int:
    return math.ceil(tokens / cost.page_tokens) * cost.page_tokens


def bytes_for(tokens: int, cost: KvCost) -> int:
    return math.ceil(whole_pages(tokens, cost) * cost.bytes_per_token)
