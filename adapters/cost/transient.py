"""What the probe says of one prompt's chunk: the memory that its step takes on top of what stays. Pure."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass

from tidegate.adapters.cost.surface import NOISE_BYTES, Surface
from tidegate.adapters.protocol.messages import Measurement, ProbeShape, Split

# The allocator hands out a cached block whole when little of it would be left, and kernels take scratch at some sizes.
SAFETY_FACTOR = 1.03
SAFETY_BYTES = 4 << 20
# In a workspace, a hidden state may come to lie anywhere among a step's activations. A buffer that grows with the
# prefix must then fit behind it, so this much of the activations' size can be lost in front.
STRANDED_FRACTION = 0.7
STRANDED_GROWTH = 4  # but none is while that buffer does not set the peak
OVERFLOW_BYTES = 24 << 20
MUCH_OVERFLOW = 1.15  # of a workspace; near the floor, that costs a release after each step
OVERFLOW_PRICE = 1.25  # so a workspace without it is worth this much more memory
MAX_PLAIN_FACTOR = 1.5  # the rounding in a small step says nothing of a large one


@dataclass(frozen=True)
class Peak:
    live_bytes: int
    reserved_bytes: int  # with what the allocator loses between the tensors
    extrapolated: bool = False


class Transients:
    """Takes one run of each shape."""

    def __init__(
        self, measured: Iterable[Measurement], page_tokens: int = 1, too_large: Iterable[Measurement] = ()
    ) -> None:
        self._page_tokens = page_tokens
        measured = [m for m in measured if m.shape.is_alone]
        plain = {size_of(m.shape): m for m in measured if m.shape.is_plain}
        bounds = self._bounds = {size_of(m.shape): m for m in too_large if m.shape.is_plain} | plain
        self.live = Surface({size: m.live_bytes for size, m in bounds.items()})
        self._ran = Surface(dict.fromkeys(plain, 0)) if len(bounds) > len(plain) else self.live

        # The workspace that held the largest shape. Failing that, the one with which the least was reserved in all.
        carved = [m for m in measured if m.shape.workspace_percent]
        held = [m for m in carved if was_held(m, plain[size_of(m.shape)])]
        tried = max((m.shape.plain for m in held or carved), key=size_of, default=None)
        best = min((m for m in carved if m.shape.plain == tried), key=self._price, default=None)
        self.workspace_factor = best.shape.workspace_percent / 100 if best else None
        self._carved_factor = best.reserved_bytes / max(1, self._plain_bytes(best.shape)) if best else None
        self.overflow_expected = best is not None and self._overflows_much(best)

        # By chunk: what a workspace that held the longest prefix had beside the tensors.
        longest = (m for m in held if m.shape.prefix_tokens == self.live.rows[m.shape.chunk_tokens].xs[-1])
        self._seen_slack = {
            m.shape.chunk_tokens: m.reserved_bytes - self._plain_bytes(m.shape)
            for m in sorted(longest, key=lambda m: -m.reserved_bytes)
        }

        largest = plain[max(plain)]
        self._plain_factor = largest.reserved_bytes / max(1, largest.live_bytes)
        self._most_bytes = max(m.live_bytes for m in plain.values())

        # How large the indexer's tile of logits was, going by what a smaller one saved.
        self._tile: tuple[int, int] | None = None
        self._capped_chunk = 0  # the largest, if its tile has been seen to reach the budget
        for m in measured:
            if (shape := m.shape).logits_bytes and (saved := self._plain_bytes(shape) - m.live_bytes) > NOISE_BYTES:
                self._tile = (saved + shape.logits_bytes, shape.chunk_tokens * max(1, shape.prefix_tokens))
                if shape.chunk_tokens == max(self.live.rows) and self.live.rows[shape.chunk_tokens].levels_off:
                    self._capped_chunk = shape.chunk_tokens

    @functools.cached_property
    def reserved(self) -> Surface:
        return Surface({size: m.reserved_bytes for size, m in self._bounds.items()})

    @functools.cached_property
    def either_way_tokens(self) -> int:
        """Up to this chunk, the prefix decides whether attention splits a step. So one says nothing of the next."""
        edges = set(self._edges.values())
        return max(max(own, default=0) for own in edges) if len(edges) > 1 else 0

    @functools.cached_property
    def split(self) -> Split | None:
        """Where larger chunks are split on a prefix than without one, the engine goes by each request's own size."""
        live, edges = self.live, {prefix: own[0] for prefix, own in self._edges.items() if own}
        if 0 not in edges or not (prefix_tokens := max(edges, key=edges.__getitem__)):
            return None
        step_tokens, largest = edges[prefix_tokens], max(live.rows)
        weight = live.at(step_tokens, prefix_tokens) * largest / (max(1, live.at(largest, 0)) * step_tokens)
        # The bound lies between two of the probe's chunks, and engines set theirs at a power of two.
        power = 1 << edges[0].bit_length() - 1
        prompt_tokens = power if power >= live.column(0).stretches[0].xs[-1] else edges[0]
        return Split(prompt_tokens, step_tokens, prefix_tokens, max(1, int(weight)))

    def prefill(self, chunk_tokens: int, prefix_tokens: int, logits_bytes: int = 0) -> Peak:
        """`logits_bytes` counts if the probe ran with more."""
        split = self.split
        if split and chunk_tokens <= split.step_tokens and chunk_tokens + prefix_tokens > self._unsplit_length:
            prefix_tokens = max(prefix_tokens, split.prefix_tokens)

        def capped(surface: Surface) -> float:
            """Smaller chunks' tiles stop at the budget too, so their growth says nothing beyond it."""
            cost = surface.at(chunk_tokens, prefix_tokens)
            if not self._capped_chunk or prefix_tokens <= (row := surface.rows[self._capped_chunk]).xs[-1]:
                return cost
            return min(cost, max(surface.at(chunk_tokens, row.xs[-1]), row.at(prefix_tokens)))

        live, saved = capped(self.live), 0.0
        if self._tile and logits_bytes:
            tile_bytes = self._tile[0] * min(1, chunk_tokens * prefix_tokens / self._tile[1])
            saved = max(0, min(tile_bytes - logits_bytes, live - self.live.at(chunk_tokens, 0)))
        safe = with_safety(live - saved)
        reserved = (
            capped(self.reserved) - saved if self._carved_factor is None else self.reserved_for(safe, chunk_tokens)
        )
        # The estimate between two measured shapes leans on the next one, and that may itself be extrapolated.
        measured = self.covers(chunk_tokens, prefix_tokens) and live <= 1.1 * self._most_bytes + NOISE_BYTES
        return Peak(safe, max(safe, math.ceil(reserved)), not measured)

    def covers(self, chunk_tokens: int, prefix_tokens: int) -> bool:
        return self._ran.covers(chunk_tokens, prefix_tokens, self._page_tokens)

    def reserved_for(self, live_bytes: int, chunk_tokens: int) -> int:
        """What the allocator takes for a step with that peak."""
        if self._carved_factor is None:
            return math.ceil(live_bytes * min(self._plain_factor, MAX_PLAIN_FACTOR))
        # A buffer that comes with the first prefix, and then keeps its size, does not count as growth.
        activations, level = (self.live.at(chunk_tokens, prefix) for prefix in (0, 1))
        stranded = min(STRANDED_FRACTION * activations, STRANDED_GROWTH * max(0, live_bytes - with_safety(level)))
        if len(seen := self._seen_slack) > 1 and (low := min(seen)) <= chunk_tokens <= (high := max(seen)):
            stranded = min(stranded, seen[low] + (seen[high] - seen[low]) * (chunk_tokens - low) / (high - low))
        return math.ceil(max(live_bytes * self._carved_factor, live_bytes / SAFETY_FACTOR - SAFETY_BYTES + stranded))

    @functools.cached_property
    def _edges(self) -> dict[int, tuple[int, ...]]:
        """By prefix. Where even the largest chunk is split, there is no drop to be seen, and that chunk is the edge."""
        live, largest, found = self.live, max(self.live.rows), {}
        first = live.column(0)
        small = first.stretches[0].xs[-1]
        least_split_bytes = largest * first.at(small) / small / 2
        for prefix in sorted({own for _, own in self._bounds}):
            column = live.column(prefix)
            all_split = first.at(largest) < least_split_bytes <= column.at(largest)
            found[prefix] = tuple(column.edges or [largest] * all_split)
        return found

    @functools.cached_property
    def _unsplit_length(self) -> int:
        """The most, chunk and prefix, at which a step was seen not to be split that would be on a longer prefix."""
        split = self.split
        assert split is not None
        lengths = (
            chunk + prefix
            for (chunk, prefix), m in self._bounds.items()
            if chunk <= split.step_tokens and 2 * m.live_bytes < self.live.at(chunk, split.prefix_tokens)
        )
        return max(lengths, default=split.step_tokens)

    def _overflows_much(self, carved: Measurement) -> bool:
        return not _stayed_within(carved, self._plain_bytes(carved.shape) * MUCH_OVERFLOW)

    def _price(self, carved: Measurement) -> float:
        return carved.reserved_bytes * (OVERFLOW_PRICE if self._overflows_much(carved) else 1)

    def _plain_bytes(self, shape: ProbeShape) -> int:
        return round(self.live.at(shape.chunk_tokens, shape.prefix_tokens))


def last_runs(measured: Iterable[Measurement]) -> dict[ProbeShape, Measurement]:
    """By shape. A repeat replaces the first run, which may have compiled kernels."""
    return {m.shape: m for m in measured}


def size_of(shape: ProbeShape) -> tuple[int, int]:
    return shape.chunk_tokens, shape.prefix_tokens


def was_held(carved: Measurement, plain: Measurement) -> bool:
    """Whether the step took nothing beside its workspace."""
    return _stayed_within(carved, plain.live_bytes)


def _stayed_within(carved: Measurement, plain_bytes: float) -> bool:
    return carved.reserved_bytes <= plain_bytes * carved.shape.workspace_percent / 100 + OVERFLOW_BYTES


def with_safety(live_bytes: float) -> int:
    return math.ceil(live_bytes * SAFETY_FACTOR) + SAFETY_BYTES
