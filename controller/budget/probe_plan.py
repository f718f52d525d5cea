"""Choose the probe's next shape. It climbs from small ones, and every rank must have the memory for it. Pure."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from tidegate.adapters.domain.steps import LEAST_PREFILL_TOKENS, Measurement, Probed, ProbeShape, Reach
from tidegate.adapters.memory.profile import TOLERATED_SHORTFALL, Profile, best_workspace
from tidegate.adapters.memory.table import CLEAR_DIFFERENCE, NOISE_BYTES, is_clearly_more
from tidegate.controller.budget import chunks

PROBE_S = 10  # after so long, a probe runs no shape that would only save a little memory
GPU_PROBE_S = 120  # a GPU goes on to the end of the context for so long, since a wrong guess there ends the engine
STRIDE = 4  # from one size to the next in a search: steps are few, and a steep cost shows before it is too much
POINTS_FOR_TWO_SLOPES = 3


@dataclass(frozen=True)
class Bounds:
    max_chunk_tokens: int
    seconds: float  # after so long, it runs only the shapes without which nothing could be looked up
    too_large: tuple[ProbeShape, ...] = ()  # on these an earlier boot ran out of memory
    on_gpu: bool = True  # then steps are quick enough to repeat and to refine
    is_tight: bool = False  # whatever is free now, since the cache's size is pinned


def next_shape(history: Sequence[Measurement], reach: Reach, free_bytes: int, bounds: Bounds) -> ProbeShape | None:
    """Return None to end the probe. `free_bytes` is what the tightest rank has above its floor."""
    if not history:
        return first_shape(reach, bounds)
    if history[0].error:  # then it can run nothing
        return None
    return to_repeat(history, bounds) or next(Plan(history, reach, free_bytes, bounds).shapes(), None)


def first_shape(reach: Reach, bounds: Bounds) -> ProbeShape:
    return ProbeShape(_halves(reach, bounds)[0], 0)


def was_tight(probed: Probed, free_bytes: int) -> bool:
    """Tell whether the costliest step makes a clear difference to so much free memory, and so to the KV cache."""
    return max(step.reserved_bytes for step in probed.measured) > free_bytes * CLEAR_DIFFERENCE


def to_repeat(history: Sequence[Measurement], bounds: Bounds) -> ProbeShape | None:
    """Return the last step if it seems to have compiled kernels: tuning them takes memory that no later step does."""
    *earlier, last = history
    if last.error or any(step.shape == last.shape for step in earlier):
        return None
    is_worth_it = bounds.on_gpu or last.seconds > bounds.seconds  # a CPU's steps are slow, and their times vary
    if not earlier or (is_worth_it and was_slow(last, earlier)):
        return last.shape
    return None


def was_slow(step: Measurement, others: Sequence[Measurement]) -> bool:
    return step.seconds > 2 * _seconds(others, step.shape)


class Plan:
    """Each method yields the shapes that it still wants and that may run, the most needed first."""

    def __init__(self, history: Sequence[Measurement], reach: Reach, free_bytes: int, bounds: Bounds) -> None:
        self._reach, self._free_bytes, self._bounds = reach, free_bytes, bounds
        self._done = {step.shape: step for step in history}
        self._spent_s = sum(step.seconds for step in self._done.values())
        self._profile = Profile(Probed(tuple(history), 1, 0), reach.page_tokens)
        self._table = self._profile.live

    def shapes(self) -> Iterator[ProbeShape]:
        halves = _halves(self._reach, self._bounds)
        first_prefixes = self._prefixes(halves[0])[:POINTS_FOR_TWO_SLOPES]
        yield from self._in_order(ProbeShape(halves[0], prefix) for prefix in first_prefixes)
        yield from self._in_order(ProbeShape(size, 0) for size in halves)
        yield from self.batches()
        yield from self._prompt_logprobs()
        for size in self._table.listed_sizes:
            yield from self._along_row(size)
        yield from self._edge()
        yield from self._fine_sizes(halves[-1])
        yield from self._workspaces()
        if self._bounds.on_gpu:
            yield from self._between_prefixes()

    def batches(self) -> Iterator[ProbeShape]:
        """Sample and decode for ever more requests, and then put the most beside a chunk."""
        reach, step_tokens, seconds = self._reach, self._bounds.max_chunk_tokens, self._bounds.seconds
        yield from self._in_order(ProbeShape(count, 0, count) for count in _widths(min(reach.requests, step_tokens)))
        if reach.decode_tokens:
            prefix_tokens = self._prefixes(self._table.sizes[0])[-1]
            decoding = (ProbeShape(0, prefix_tokens, decodes=count) for count in _widths(reach.requests))
            yield from self._in_order(decoding, seconds)
        width, sizes = self._table.widest_batch, self._table.listed_sizes[::-1]
        shared = [ProbeShape(size, 0, min(width, size // 2)) for size in sizes if min(width, size // 2) > 1]
        yield from self._first_of(shared)
        if reach.mixes and width > 1:
            most_tokens = min(reach.context_tokens - 1, step_tokens - (width - 1) * reach.decode_tokens)
            mixed = [ProbeShape(min(size, most_tokens), 0, decodes=width - 1) for size in sizes if most_tokens > 1]
            yield from self._first_of(mixed)

    def _prompt_logprobs(self) -> Iterator[ProbeShape]:
        if self._reach.logprobs:
            listed = (size for size in _halves(self._reach, self._bounds) if size in self._table.rows)
            sizes = {min(size, self._reach.context_tokens - 1) for size in (LEAST_PREFILL_TOKENS, *listed)}
            shapes = (ProbeShape(size, 0, logprobs=True) for size in sorted(sizes))
            yield from self._in_order(shapes, self._bounds.seconds)

    def _along_row(self, size: int) -> Iterator[ProbeShape]:
        """Go straight to the longest prefix if a smaller size has shown what that takes at most. Otherwise climb."""
        prefixes, end_tokens, seconds = self._prefixes(size), self._table.rows[size].end, self._bounds.seconds
        smaller_ends = (self._table.rows[smaller].end for smaller in self._table.sizes if smaller < size)
        if not end_tokens and max(smaller_ends, default=0) >= prefixes[-1]:
            yield from self._in_order([ProbeShape(size, prefixes[-1])], seconds)
        yield from self._in_order((ProbeShape(size, prefix) for prefix in prefixes if prefix > end_tokens), seconds)

    def _edge(self) -> Iterator[ProbeShape]:
        """Where a size costs more than a larger one, bisect for the last that does. It is often one token short."""
        costly, cheap = self._table.last_costly_tokens, self._table.cheaper_from_tokens
        if cheap > costly * (1 + CLEAR_DIFFERENCE):
            is_listed = cheap in _halves(self._reach, self._bounds)
            size = cheap - 1 if is_listed else (costly + cheap) // 2
            yield from self._in_order([ProbeShape(size, self._prefixes(cheap)[-1])], self._bounds.seconds)

    def _fine_sizes(self, launch_tokens: int) -> Iterator[ProbeShape]:
        if self._bounds.is_tight or was_tight(self._profile.probed, self._free_bytes):
            sizes = sorted(chunks.fine_sizes(launch_tokens, self._reach.chunk_page_tokens))
            yield from self._in_order((ProbeShape(size, 0) for size in sizes), self._bounds.seconds)

    def _workspaces(self) -> Iterator[ProbeShape]:
        """Run the costliest chunk in ever larger workspaces, for as long as a larger one could take less in all."""
        if not self._reach.can_carve:
            return
        best = best_workspace(self._done.values())
        plain = best.shape.plain if best else self._costliest_chunk()
        if plain is None:
            return
        least_bytes = best.reserved_bytes - NOISE_BYTES if best else math.inf
        live_bytes = self._done[plain].live_bytes
        percents = (percent for percent in _workspace_percents() if live_bytes * percent / 100 < least_bytes)
        yield from self._in_order(dataclasses.replace(plain, workspace_percent=percent) for percent in percents)

    def _costliest_chunk(self) -> ProbeShape | None:
        """Of those that take about as much, choose the quickest."""
        plain = (step for step in self._done.values() if step.shape.is_plain and not step.error)
        percent = _workspace_percents()[0]
        steps = [step for step in plain if self._fits(dataclasses.replace(step.shape, workspace_percent=percent))]
        most_bytes = max((step.live_bytes for step in steps), default=0)
        costliest = (step.shape for step in steps if step.live_bytes >= most_bytes - NOISE_BYTES)
        return min(costliest, key=lambda shape: (-shape.chunk_tokens, shape.prefix_tokens), default=None)

    def _between_prefixes(self) -> Iterator[ProbeShape]:
        """Halve the stretches of a row in which the cost rises, since a look-up there takes their upper end."""
        page_tokens, stretches = self._reach.page_tokens, []
        for size, row in self._table.rows.items():
            for (low, low_bytes), (high, high_bytes) in itertools.pairwise(zip(row.places, row.costs, strict=True)):
                is_wide = high - low > max(size, 2 * page_tokens, row.end // STRIDE**2)
                if is_wide and is_clearly_more(high_bytes, low_bytes):
                    middle = (low + high) // 2 // page_tokens * page_tokens
                    stretches.append(((high_bytes - low_bytes) * (high - low), ProbeShape(size, middle)))
        for _, shape in sorted(stretches, key=lambda stretch: -stretch[0]):
            yield from self._in_order([shape], min(PROBE_S, self._bounds.seconds))

    def _in_order(self, series: Iterable[ProbeShape], until_s: float = math.inf) -> Iterator[ProbeShape]:
        """Yield the first of a rising series that has not run. One that failed or does not fit ends the series."""
        shape = next((shape for shape in series if shape not in self._done or self._done[shape].error), None)
        if shape is None or shape in self._done or not self._fits(shape):
            return
        if self._spent_s + _seconds(list(self._done.values()), shape) / 2 <= until_s:
            yield shape

    def _first_of(self, options: Sequence[ProbeShape]) -> Iterator[ProbeShape]:
        if not any(shape in self._done for shape in options):
            yield from itertools.islice(filter(self._fits, options), 1)

    def _fits(self, shape: ProbeShape) -> bool:
        if any(shape.includes(failed) and shape.is_batch == failed.is_batch for failed in self._bounds.too_large):
            return False
        return self._reserved_bytes(shape) <= self._free_bytes

    def _reserved_bytes(self, shape: ProbeShape) -> float:
        table = self._profile.plain
        if shape.is_batch:
            return table.batch(shape.width).bytes
        if shape.workspace_percent:  # a tensor that does not fit into the workspace comes on top
            return self._done[shape.plain].live_bytes * (shape.workspace_percent / 100 + 1 / 2)
        size_bytes = table.chunk(shape.chunk_tokens, shape.prefix_tokens).bytes
        if shape.chunk_tokens in table.listed_sizes and 0 < shape.prefix_tokens <= chunks.SMALLEST_CHUNK_TOKENS:
            # A smaller size's jump need not be this one's, and its first stride will show that.
            size_bytes = min(size_bytes, 2 * self._done[ProbeShape(shape.chunk_tokens, 0)].reserved_bytes)
        if shape.logprobs:
            size_bytes = max(size_bytes, table.logprobs_bytes(shape.chunk_tokens))
        return size_bytes + (table.batch(shape.width).bytes if shape.width > 1 else 0)

    def _prefixes(self, size: int) -> list[int]:
        """A last stride that is much shorter than the one before would give a slope made of noise."""
        page = self._reach.page_tokens
        longest = max(0, (self._reach.context_tokens - size - 1) // page * page)
        strides = (-(-chunks.SMALLEST_CHUNK_TOKENS * STRIDE**power // page) * page for power in itertools.count())
        return sorted({0, longest, *itertools.takewhile(lambda prefix: prefix + prefix // 2 < longest, strides)})


def _halves(reach: Reach, bounds: Bounds) -> list[int]:
    """Return them from the smallest up. Several prompts can fill a chunk that is longer than the context."""
    fullest_tokens = max(1, (reach.context_tokens - 1) * reach.requests)
    sizes = chunks.halves(bounds.max_chunk_tokens, reach.chunk_page_tokens)
    return sorted({min(size, fullest_tokens) for size in sizes})


def _workspace_percents() -> list[int]:
    """Return the workspaces to try, in per cent of a step's tensors. Each has twice as much to spare as the last.

    The first still holds the step if it is carved with the tolerated shortfall.
    """
    percents, spare_share = [], 2 * TOLERATED_SHORTFALL
    while spare_share < 1:
        percents.append(int(100 * (1 + spare_share)))
        spare_share *= 2
    return percents


def _widths(most: int) -> list[int]:
    """A short first stride tells a cost that any batch has from one that grows with it."""
    rising = itertools.takewhile(lambda count: count < most, (2 * STRIDE**power for power in itertools.count()))
    return sorted({*rising, most} - {0, 1})


def _seconds(history: Sequence[Measurement], shape: ProbeShape) -> float:
    """Return the most that a step can take, going by any other in proportion to its tokens and its length."""

    def scaled(step: Measurement) -> float:
        tokens, other_tokens = shape.chunk_tokens + shape.decodes, step.shape.chunk_tokens + step.shape.decodes
        longer = (tokens + shape.prefix_tokens) / (other_tokens + step.shape.prefix_tokens)
        return step.seconds * max(1, tokens / other_tokens) * max(1, longer)

    return min((scaled(step) for step in history if not step.error), default=0)
