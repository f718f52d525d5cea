"""Turn the room that the tuner allows into knobs, and into the chunk size for each prefix. Pure."""

import functools
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from tidegate.adapters.cost.model import Costs
from tidegate.adapters.protocol.messages import ChunkLimit, Confirmation, Gap, Offer, ProbeShape, Split
from tidegate.controller.budget import rooms
from tidegate.controller.budget.fitting import CHUNK_STEP_TOKENS, Budget
from tidegate.controller.budget.offers import cost_models
from tidegate.controller.budget.rooms import FULL, Need
from tidegate.controller.budget.search import largest_for_all
from tidegate.controller.budget.shapes import SMALLEST_LOGPROBS_TOKENS
from tidegate.controller.budget.shares import shares
from tidegate.controller.config.units import MIB
from tidegate.controller.tuning.knobs import Range

EMPTY_CACHE_TOKENS = 8192
SMALLEST_TOKENS = 256  # below this, prefill slows down much and saves little
SHORT_PROMPT_TOKENS, SHORT_CHUNKS_TOKENS = 4096, (512, 1024, 2048, 4096)  # while the KV cache has the steps' room
SHORT_EIGHTHS, FEW_EIGHTHS = [quarters / 4 for quarters in range(4, 4 * FULL)], 1.5  # that leaves over 80% to lend
SLACK_BYTES, SMALLEST_SLACK_BYTES = 512 * MIB, 32 * MIB
SMALLEST_LOGITS_BYTES = 32 * MIB
UNMEASURED_ROOM_BYTES = 1024 * MIB
ANY_PREFIX_TOKENS = 1 << 27

Kind = Literal["any", "alone", "logprobs"]  # of step
Limits = tuple[tuple[ChunkLimit, ...], bool]  # with whether the prefixes that they do not reach are held


@dataclass(frozen=True)
class ChunkSchedule:
    needs: Mapping[int, Need]
    costs: Mapping[int, Costs]  # empty without a probe
    chunks: Range
    long_chunk_tokens: int  # what the budget allows at the longest context
    context_tokens: int
    logits_bytes: int
    slack_bytes: int = SLACK_BYTES
    gap: Gap | None = None
    expandable: bool = False  # where there are no costs to say so
    _known: dict[tuple[int, int | None, int, Kind], Limits] = field(default_factory=dict)

    @property
    def stays_flat(self) -> bool:
        """Whether each chunk can use the last one's memory: in a workspace, or in expandable segments."""
        flat = all(c.probe.workspace_factor or c.expandable for c in self.costs.values())
        return flat if self.costs else self.expandable

    @property
    def split(self) -> Split | None:
        splits = (costs.probe.split for costs in self.costs.values())
        return max(filter(None, splits), key=lambda split: split.weight, default=None)

    @functools.cached_property
    def for_short_prompts(self) -> tuple[float, ChunkLimit] | None:
        """The eighths in which decoding and short prompts run, with the chunk and the reach for those. The fewest,
        unless a little more allows a larger chunk."""
        possible = filter(None, map(self._short_prompts_in, SHORT_EIGHTHS if self.costs else ()))
        if (fewest := next(possible, None)) is None:
            return None
        nearly = itertools.takewhile(lambda short: short[0] <= FEW_EIGHTHS, possible)
        return max([fewest, *nearly], key=lambda short: short[1].chunk_tokens)

    def knobs(self, eighths: int) -> dict[str, int]:
        def scaled(full: int, smallest: int, step: int = 1) -> int:
            return full if eighths == FULL else max(min(full, smallest), full * eighths // FULL // step * step)

        flat = self.stays_flat and 2 * eighths >= FULL  # with less room, that is not to be relied on
        return {
            "chunk_tokens": scaled(self.chunks.high, self._sizes(self._smallest_tokens)[-1], self._step_tokens),
            "empty_cache_tokens": 0 if flat else scaled(EMPTY_CACHE_TOKENS, SMALLEST_TOKENS),
            "empty_cache_slack_bytes": scaled(self.slack_bytes, SMALLEST_SLACK_BYTES, MIB),
            "logits_budget_bytes": scaled(self.logits_bytes, SMALLEST_LOGITS_BYTES, MIB),
        }

    def limits(self, eighths: int, pinned_chunk_tokens: int | None, logits_bytes: int, kind: Kind = "any") -> Limits:
        """A pinned chunk gets smaller only as far as the budget has planned; past that, prefills are held."""
        if kind != "any" and not any(
            c.max_requests > 1 if kind == "alone" else c.knows_logprobs for c in self.costs.values()
        ):
            return (), False
        sizes = (None, self.logits_bytes) if eighths == FULL else (pinned_chunk_tokens, logits_bytes)
        if (key := (eighths, *sizes, kind)) not in self._known:
            self._known[key] = self._work_out(*key)
        return self._known[key]

    def _short_prompts_in(self, eighths: float) -> tuple[float, ChunkLimit] | None:
        batches = {rank: costs.batch(costs.max_requests).reserved_bytes for rank, costs in self.costs.items()}
        if any(batches[rank] > self.needs[rank].room_bytes * eighths // FULL for rank in batches):
            return None
        for chunk in sorted({self.chunks.high, *(self._sizes(size)[-1] for size in SHORT_CHUNKS_TOKENS)}, reverse=True):
            reach = self._longest_prefix(chunk, eighths, self.logits_bytes, "any")
            if reach >= min(self.chunks.high, SHORT_PROMPT_TOKENS):
                return eighths, ChunkLimit(chunk, reach)
        return None

    def _work_out(self, eighths: int, pinned: int | None, logits_bytes: int, kind: Kind) -> Limits:
        if not self.costs:
            return (), not eighths
        sizes = self._sizes(self.long_chunk_tokens if eighths == FULL or pinned else self._smallest_tokens)
        if kind == "logprobs":  # the budget has no room for them, so they make do with the others'
            halves = (self._sizes(max(SMALLEST_LOGPROBS_TOKENS, SMALLEST_TOKENS >> n))[-1] for n in range(4))
            sizes = sorted({*self._sizes(self._smallest_tokens), *halves}, reverse=True)
        limits: list[ChunkLimit] = []
        for chunk in [pinned, *(size for size in sizes if size < pinned)] if pinned else sizes:
            reach = self._longest_prefix(chunk, eighths, logits_bytes, kind, generous=kind == "logprobs")
            if eighths == FULL and reach >= 0 and reach + chunk >= self.context_tokens:
                # Or noise in a flat cost would keep requests with long prefixes out of one batch.
                reach = self._longest_prefix(chunk, eighths, logits_bytes, kind, generous=True)
            if reach > (limits[-1].prefix_tokens if limits else -1):
                limits.append(ChunkLimit(chunk, reach))
            if reach >= 0 and reach + chunk >= self.context_tokens:
                return tuple(limits), False
        # Should the hold's lease run out, the ranks go on with the last of these.
        return tuple(limits) or (ChunkLimit(chunk, -1),), eighths < FULL

    def _longest_prefix(
        self, chunk_tokens: int, eighths: float, logits_bytes: int, kind: Kind, generous: bool = False
    ) -> int:
        """-1 if the chunk does not fit at all."""
        alone = kind == "alone"

        def fits(rank: int, prefix_tokens: int) -> bool:
            costs, need = self.costs[rank], self.needs[rank]
            tokens = (
                min(chunk_tokens, self.context_tokens) if alone else costs.fullest(chunk_tokens, self.context_tokens)
            )
            peak = costs.prefill(tokens, prefix_tokens, logits_bytes, kind == "logprobs", alone, self.gap)
            return peak.reserved_bytes <= need.room_bytes * eighths // FULL - need.small_bytes // (2 if generous else 1)

        ranks, planned = list(self.costs), max(1, self.context_tokens - chunk_tokens)
        if all(fits(rank, planned) for rank in ranks):  # real steps may have shown that of this very prefix alone
            return largest_for_all(ranks, fits, planned, ANY_PREFIX_TOKENS)
        return largest_for_all(ranks, fits, 0, planned) if all(fits(rank, 0) for rank in ranks) else -1

    @property
    def _step_tokens(self) -> int:
        step = math.lcm(CHUNK_STEP_TOKENS, self.chunks.step)
        return step if step <= self.chunks.high else self.chunks.step

    @property
    def _smallest_tokens(self) -> int:
        return min(self.long_chunk_tokens, max(SMALLEST_TOKENS, self.chunks.low))

    def _sizes(self, smallest_tokens: int) -> list[int]:
        """Legal chunks, from the largest down."""
        chunks = self.chunks
        smallest = min(chunks.high, max(chunks.low, smallest_tokens // chunks.step * chunks.step))
        between = range(math.ceil(smallest / self._step_tokens) * self._step_tokens, chunks.high, self._step_tokens)
        return sorted({chunks.high, smallest, *between}, reverse=True)


def schedule_of(budget: Budget | None, offers: Mapping[int, Offer], chunks: Range, logits_bytes: int) -> ChunkSchedule:
    if budget is None:  # observe mode, with an engine that Tidegate would not have booted
        return ChunkSchedule(dict.fromkeys(offers, Need(0)), {}, chunks, chunks.high, 0, logits_bytes)
    costs = cost_models(offers)
    needs = {rank.rank: rooms.need(rank, costs.get(rank.rank), budget) for rank in budget.ranks}
    # What a wide decode batch caches has its room in the budget, and would only be allocated again.
    wide = [cost.batch(cost.max_requests) for cost in costs.values()]
    # So has a step that overflows its workspace, and a release after each would make the next one wait.
    wide += [c.step(ProbeShape(budget.chunk_tokens, 0)) for c in costs.values() if c.probe.workspace_factor]
    whole_rooms = (needs[rank].room_bytes for rank, cost in costs.items() if cost.expandable)  # all of it is cache
    slack_bytes = max(
        SLACK_BYTES, *whole_rooms, *(o.engine.peak_bytes for o in offers.values()), *(p.reserved_bytes for p in wide)
    )
    return ChunkSchedule(
        needs, costs, chunks, budget.min_chunk_tokens, budget.context_tokens, logits_bytes, slack_bytes, budget.gap
    )


def unbudgeted(ranks: Mapping[int, Confirmation], floor_bytes: int, chunks: Range, logits_bytes: int) -> ChunkSchedule:
    """Nobody knows what a step takes, but the engine has left room for it. Half of that room may go to the allocator's
    cache, and the knobs give way only when little is left."""
    split = shares({rank: confirmed.reading for rank, confirmed in ranks.items()}, floor_bytes)
    half_bytes = max(0, min(share.free_bytes for share in split.values()) // 2)
    room_bytes = min(half_bytes, UNMEASURED_ROOM_BYTES)
    needs = dict.fromkeys(ranks, Need(room_bytes, min(rooms.MARGIN_BYTES, room_bytes // 16)))
    expandable = all(confirmed.expandable for confirmed in ranks.values())
    slack_bytes = 0 if expandable else max(SLACK_BYTES, half_bytes // MIB * MIB)
    return ChunkSchedule(needs, {}, chunks, chunks.high, 0, logits_bytes, slack_bytes, expandable=expandable)
