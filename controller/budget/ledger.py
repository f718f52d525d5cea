"""Itemise one rank's memory for a given chunk and context. What is left over is its offer for the KV cache."""

import dataclasses
import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass

from tidegate.adapters.cost.model import Costs
from tidegate.adapters.cost.transient import Peak
from tidegate.adapters.protocol.messages import FractionRule, Gap, KvCost, Offer
from tidegate.controller.budget.shares import Share
from tidegate.controller.config.units import MIB

# For kernels and library workspaces that load on first use: 1/256 of the rank's memory, within these bounds.
CUSHION_BYTES = (64 * MIB, 512 * MIB)
# A CPU rank's memory is also its user's and the page cache's. Without a limit or a pin, it takes only this much of it.
HOST_KV_FRACTION = 0.25

# Where an item's figure comes from.
MEASURED, EXTRAPOLATED, LAST_BOOT = "measured", "extrapolated", "last boot"
ENGINE, ENGINE_ESTIMATE, SET = "engine", "engine estimate", "set"


@dataclass(frozen=True)
class Workload:
    chunk_tokens: int  # at the start of a prompt that runs alone
    min_chunk_tokens: int  # at the end of the longest one, in any company
    context_tokens: int
    gap: Gap | None = None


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
    prefill_bytes: int  # predicted for the costliest prefill step
    transient_cause: str
    fraction_bytes: int | None = None  # the most KV cache that `memory.fraction` allows

    def item(self, name: str) -> Item:
        return next(item for item in self.items if item.name == name)

    @property
    def is_limited_by_fraction(self) -> bool:
        return self.item("beyond_fraction").bytes > 0 and not self.item("left_to_host").bytes


@dataclass(frozen=True)
class Late:
    """What graph capture and warm-up took beyond the engine's figure. Negative if they took less."""

    bytes: int
    origin: str


@dataclass
class Ledger:
    rank: int
    offer: Offer
    share: Share
    late: Late | None = None
    leave_to_host: bool = False
    fraction: float | None = None
    cushion: float = 1  # the part of it that is kept
    state_slots: int = 0
    belief: float = 1  # the part of each estimate that is kept free

    def __post_init__(self) -> None:
        probed = self.offer.probed
        self.costs = Costs(probed, self.offer.kv.page_tokens) if probed else None
        self._prefills = functools.cache(self._predict_prefills)

    def itemise(self, workload: Workload) -> RankBudget:
        offer, share, cost = self.offer, self.share, self.offer.kv
        prefills = self._prefills(workload)
        transient, slack, cause = self._transient(prefills)
        cushion = 0 if offer.provisional else max(CUSHION_BYTES[0], min(CUSHION_BYTES[1], share.total_bytes // 256))
        correction = Item("correction", round(cushion * (self.cushion - 1)), MEASURED)
        graphs = self._graphs()
        weights = min(offer.weights_bytes, offer.reading.reserved_bytes)
        held_graphs = offer.engine.graphs_bytes if offer.warmed_up else 0
        state_bytes = cost.states.bytes_for(self.state_slots) if cost.states else 0
        items = [
            Item("weights", weights, MEASURED),
            Item("buffers", offer.reading.reserved_bytes - weights - held_graphs + cost.fixed_bytes, MEASURED),
            Item("non_torch", share.non_torch_bytes, MEASURED),
            graphs,
            transient,
            slack,
            Item("state_cache", state_bytes, SET),
            Item("cushion", cushion, SET),
            Item("floor", share.floor_bytes, SET),
        ]
        left = share.total_bytes - sum(item.bytes for item in (*items, correction))
        fraction_bytes = self._fraction_bytes(state_bytes)
        beyond_fraction = 0 if fraction_bytes is None else max(0, left - fraction_bytes)
        margin = max(0, self._engine_margin(left) - beyond_fraction)  # the same free memory serves as both
        kv_bytes, for_host = left - beyond_fraction - margin, 0
        if self.leave_to_host:
            needed = bytes_for(workload.context_tokens + cost.spare_tokens, cost)
            for_host = max(0, kv_bytes - max(int(left * HOST_KV_FRACTION), needed))
        kv_bytes -= for_host
        items += [
            Item("beyond_fraction", beyond_fraction, SET),
            Item("engine_margin", margin, ENGINE),
            Item("left_to_host", for_host, SET),
            correction,
        ]
        return RankBudget(
            self.rank,
            offer.reading.source,
            share.total_bytes,
            tuple(items),
            kv_bytes,
            tokens_in(kv_bytes, cost),
            max((peak.live_bytes for peak, _ in prefills), default=0),
            cause,
            fraction_bytes,
        )

    def _fraction_bytes(self, state_bytes: int) -> int | None:
        if self.fraction is None:
            return None
        reading = self.offer.reading
        rule = self.offer.fraction_rule or FractionRule(reading.total_bytes, reading.reserved_bytes)
        return rule.cache_bytes(self.fraction) - state_bytes

    def _predict_prefills(self, workload: Workload) -> list[tuple[Peak, str]]:
        if (costs := self.costs) is None:
            return []
        context, chunk, last = workload.context_tokens, workload.chunk_tokens, workload.min_chunk_tokens
        kinds = [
            (
                costs.worst_prefill(last, context, workload.gap),
                f"a chunk of {last:,} tokens at the end of a context of {context:,}",
            ),
            (costs.first_prefill(chunk, context, workload.gap), f"a first chunk of {chunk:,} tokens"),
        ]
        if (image := self.offer.engine.whole_tokens) > last:
            kinds.append((costs.worst_prefill(image, context), f"an image of {image:,} tokens, which cannot be split"))
        return kinds

    def _transient(self, prefills: list[tuple[Peak, str]]) -> tuple[Item, Item, str]:
        """The costliest kind of step, and what the allocator's rounding adds to it."""
        engine_bytes = round(self.offer.engine.peak_bytes * (self.belief if self.costs else 1))
        engine = Peak(engine_bytes, engine_bytes)
        kinds = [(engine, "the engine's own start-up profile" if engine_bytes else "not probed"), *prefills]
        if costs := self.costs:
            kinds.append((self._batch(costs), f"sampling for {costs.max_requests:,} requests at once"))
            kinds.append((Peak(costs.image_bytes, costs.image_bytes), "a step with an image"))
        peak, cause = max(kinds, key=lambda kind: kind[0].live_bytes)
        ours = EXTRAPOLATED if any(kind.extrapolated for kind, _ in kinds) else MEASURED
        slack_bytes = max(kind.reserved_bytes for kind, _ in kinds) - peak.live_bytes
        origin = ENGINE if peak is engine and ours == MEASURED else ours
        return Item("transient", peak.live_bytes, origin), Item("allocator_slack", slack_bytes, ours), cause

    def _batch(self, costs: Costs) -> Peak:
        whole, seen = (costs.batch(costs.max_requests, measured_only) for measured_only in (False, True))
        doubted = round((whole.live_bytes - seen.live_bytes) * (1 - self.belief))
        return Peak(whole.live_bytes - doubted, whole.reserved_bytes - doubted, whole.extrapolated)

    def _graphs(self) -> Item:
        offer = self.offer
        if offer.provisional:  # the engine measures them under this ceiling
            return Item("graphs", 0, ENGINE_ESTIMATE)
        if self.late is None and offer.warmed_up:
            return Item("graphs", offer.engine.graphs_bytes, MEASURED)
        if self.late is None:
            return Item("graphs", round(offer.engine.graphs_bytes * self.belief), ENGINE_ESTIMATE)
        return Item("graphs", max(0, offer.engine.graphs_bytes + self.late.bytes), self.late.origin)

    def _engine_margin(self, left_bytes: int) -> int:
        engine = self.offer.engine
        if engine.most_kv_tokens is not None:
            return max(0, left_bytes - bytes_for(engine.most_kv_tokens, self.offer.kv))
        return round(self.belief * engine.margin_fraction * (self.share.total_bytes - self.share.non_torch_bytes))


def move_to(budget: RankBudget, name: str, size_bytes: int, cost: KvCost) -> RankBudget:
    """Take that much out of the offer and add it to an item."""
    items = tuple(dataclasses.replace(i, bytes=i.bytes + size_bytes) if i.name == name else i for i in budget.items)
    kv_bytes = budget.kv_bytes - size_bytes
    return dataclasses.replace(budget, items=items, kv_bytes=kv_bytes, kv_tokens=tokens_in(kv_bytes, cost))


def tokens_in(size_bytes: int, cost: KvCost) -> int:
    return max(0, int(size_bytes / cost.bytes_per_token)) // cost.page_tokens * cost.page_tokens


def chunk_page_tokens(costs: Iterable[KvCost]) -> int:
    """What a chunk must be a multiple of."""
    return max(1 if cost.splits_pages else cost.page_tokens for cost in costs)


def whole_pages(tokens: int, cost: KvCost) -> int:
    return math.ceil(tokens / cost.page_tokens) * cost.page_tokens


def bytes_for(tokens: int, cost: KvCost) -> int:
    return math.ceil(whole_pages(tokens, cost) * cost.bytes_per_token)
