"""One figure of the measured steps, such as their peak, looked up by tokens, prefix and requests. Pure.

A look-up takes the next measured shape up. Beyond the table it scales linearly, and says so.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from tidegate.adapters.domain.steps import LEAST_PREFILL_TOKENS, Gap, Measurement, Probed, ProbeShape, Split

NOISE_BYTES = 24 << 20  # the allocator's pool of small blocks moves by about this much in a step
CLEAR_DIFFERENCE = 1 / 8  # two sizes that are closer than this are not worth telling apart


class Cost(NamedTuple):
    bytes: int
    extrapolated: bool = False

    def scaled(self, factor: float) -> "Cost":
        return Cost(math.ceil(self.bytes * factor), self.extrapolated)

    def plus(self, more_bytes: float) -> "Cost":
        return Cost(self.bytes + math.ceil(more_bytes), self.extrapolated)


def largest(costs: Iterable[Cost]) -> Cost:
    """Return the largest cost, which is extrapolated if any of them is."""
    listed = [Cost(0), *costs]
    return Cost(max(cost.bytes for cost in listed), any(cost.extrapolated for cost in listed))


def is_clearly_more(size_bytes: int, other_bytes: int) -> bool:
    return size_bytes - other_bytes > max(NOISE_BYTES, size_bytes * CLEAR_DIFFERENCE)


class Row:
    """Measured costs along one axis, on which a larger step never takes less."""

    def __init__(self, points: Iterable[tuple[int, int]]) -> None:
        costs = dict(sorted(points))
        self.places = list(costs)
        self.costs = list(itertools.accumulate(costs.values(), max))

    @property
    def end(self) -> int:
        return self.places[-1]

    @property
    def ends_straight(self) -> bool:
        """Whether its last rise continues the one before, and so is neither noise nor a jump."""
        points = zip(self.places, self.costs, strict=True)
        slopes = [(high - low) / (end - start) for (start, low), (end, high) in itertools.pairwise(points)]
        return len(slopes) >= 2 and math.isclose(*slopes[-2:], rel_tol=CLEAR_DIFFERENCE)

    def at(self, place: int) -> int:
        if place <= self.end:
            return self.costs[bisect.bisect_left(self.places, place)]
        if len(self.places) == 1:
            return self.costs[-1]
        slope = (self.costs[-1] - self.costs[-2]) / (self.end - self.places[-2])
        return self.costs[-1] + math.ceil(slope * (place - self.end))


class Table:
    """The table needs at least one measured chunk of a single prompt."""

    def __init__(self, probed: Probed, page_tokens: int, figure: Callable[[Measurement], int]) -> None:
        self._probed, self._page_tokens = probed, page_tokens
        cells = {step.shape: figure(step) for step in probed.measured if not step.error}
        self._raised = [(step.shape, figure(step)) for step in (*probed.served, *probed.too_large) if not step.error]
        self._raised = [(shape, size) for shape, size in self._raised if not shape.workspace_percent]

        chunks = [(shape, size) for shape, size in cells.items() if shape.is_plain]
        self.sizes = sorted({shape.chunk_tokens for shape, _ in chunks})
        self.rows = {
            tokens: Row((shape.prefix_tokens, size) for shape, size in chunks if shape.chunk_tokens == tokens)
            for tokens in self.sizes
        }
        self.listed_sizes = [size for size in self.sizes if not self.rows[size].places[0]]  # the others are edges
        self.last_costly_tokens, self.cheaper_from_tokens, self._costly_prefix_tokens = self._find_drop()

        batches = [(shape, size) for shape, size in (*cells.items(), *self._raised) if shape.is_batch]
        self._batches = [
            Row([(0, 0), *((shape.width, size) for shape, size in batches if bool(shape.decodes) == decodes)])
            for decodes in (True, False)
        ]
        self._logprobs = Row([(0, 0), *((shape.chunk_tokens, size) for shape, size in cells.items() if shape.logprobs)])
        self._mixed_steps = [(shape, size) for shape, size in cells.items() if shape.width > 1 and not shape.is_batch]
        self.image_bytes = max((size for shape, size in self._raised if shape.images), default=0)

    @property
    def widest_batch(self) -> int:
        return max(row.end for row in self._batches)

    @property
    def knows_logprobs(self) -> bool:
        return self._logprobs.end > 0 or any(shape.logprobs for shape, _ in self._raised)

    def batch(self, requests: int) -> Cost:
        """Look up decoding, verifying drafts and sampling for that many requests at once."""
        widest_rows = [row for row in self._batches if row.end == self.widest_batch]
        measured_bytes = max(row.at(min(requests, row.end)) for row in self._batches)
        size_bytes = max(measured_bytes, *(row.at(requests) for row in widest_rows))
        return Cost(size_bytes, 0 < self.widest_batch < requests)

    def logprobs_bytes(self, tokens: int) -> int:
        """Look up a first chunk of that size whose prompt logprobs are asked for."""
        return self._logprobs.at(tokens)

    def chunk(self, tokens: int, prefix_tokens: int) -> Cost:
        """Look up a step of exactly that size, which one prompt has to itself."""
        if tokens < self.cheaper_from_tokens:  # a batch of short prompts is split too, on no prefix at all
            prefix_tokens = max(prefix_tokens, self._costly_prefix_tokens)
        if tokens > self.sizes[-1]:
            return Cost(self._in_row(self.sizes[-1], prefix_tokens).scaled(tokens / self.sizes[-1]).bytes, True)
        if self.last_costly_tokens < tokens < self.cheaper_from_tokens:  # the next size up is past the drop
            return self._in_row(self.last_costly_tokens, prefix_tokens).scaled(tokens / self.last_costly_tokens)
        return self._in_row(self.sizes[bisect.bisect_left(self.sizes, tokens)], prefix_tokens)

    def prefill(
        self, tokens: int, prefix_tokens: int, alone: bool = False, logprobs: bool = False, gap: Gap | None = None
    ) -> Cost:
        """Look up the costliest step of up to that size, since a prompt's last chunk can have any."""
        decode_tokens = 0 if alone else (self._probed.max_requests - 1) * self._probed.decode_tokens
        step_tokens = max(tokens, min(tokens + decode_tokens, self._probed.step_tokens))
        costs = [self._up_to_the_drop(step_tokens, decode_tokens, prefix_tokens, gap)]
        if step_tokens >= self.cheaper_from_tokens:
            chunk_tokens = max(tokens, self.cheaper_from_tokens)
            smaller = (size for size in self.sizes if self.cheaper_from_tokens <= size < chunk_tokens)
            costs += [self.chunk(size, prefix_tokens) for size in smaller]
            costs.append(self.chunk(chunk_tokens, prefix_tokens).scaled(max(1, step_tokens / chunk_tokens)))
        cost = largest(costs)
        if not alone:
            cost = cost.plus(self._mixed_batch_bytes(tokens))
        if logprobs:
            cost = cost.plus(max(0, self.logprobs_bytes(tokens) - self._in_row_at_start(tokens)))
        query = ProbeShape(tokens, prefix_tokens, 1 if alone else self._probed.max_requests, logprobs=logprobs)
        return largest([cost, Cost(self._raised_bytes(query, gap))])

    @property
    def split(self) -> Split | None:
        """Where only the smallest of the costly sizes are costly on no prefix, attention goes by each prompt's size."""
        costly = [size for size in self.listed_sizes if size < self.cheaper_from_tokens]
        always = [size for size in costly if 2 * self.rows[size].at(0) >= self.chunk(size, 0).bytes]
        if not always or always == costly:
            return None
        step_tokens, largest_tokens = self.cheaper_from_tokens - 1, self.sizes[-1]
        token_bytes = max(1, self.chunk(largest_tokens, 0).bytes) / largest_tokens
        return Split(
            max(always), step_tokens, max(1, int(self.chunk(step_tokens, 0).bytes / step_tokens / token_bytes))
        )

    def _find_drop(self) -> tuple[int, int, int]:
        """Find the last two sizes of which the smaller takes more, and the prefix on which that was measured."""
        for smaller, larger in reversed(list(itertools.pairwise(self.sizes))):
            prefix_tokens = min(self.rows[smaller].end, self.rows[larger].end)
            costly_bytes = self.rows[smaller].at(prefix_tokens)
            if is_clearly_more(costly_bytes, self.rows[larger].at(prefix_tokens)):
                return smaller, larger, prefix_tokens
        return 0, 0, 0

    def _up_to_the_drop(self, step_tokens: int, decode_tokens: int, prefix_tokens: int, gap: Gap | None) -> Cost:
        tokens = min(step_tokens, self.cheaper_from_tokens - 1)
        if tokens <= 0:
            return Cost(0)
        if gap:
            tokens = min(tokens, max(gap.cut(tokens), LEAST_PREFILL_TOKENS + decode_tokens))
        smaller = [size for size in self.sizes if size <= tokens]
        if not smaller:
            return self.chunk(tokens, prefix_tokens)
        in_proportion = self.chunk(smaller[-1], prefix_tokens).scaled(tokens / smaller[-1])
        return largest([in_proportion, *(self.chunk(size, prefix_tokens) for size in smaller)])

    def _in_row(self, tokens: int, prefix_tokens: int) -> Cost:
        """Past its end, a row grows by its last slope, or like the nearest smaller size that went further."""
        row = self.rows[tokens]
        if prefix_tokens <= row.end:
            return Cost(row.at(prefix_tokens))
        if len(row.places) > 1 and not row.ends_straight and is_clearly_more(row.costs[-1], row.costs[-2]):
            # After a jump the slope says nothing, but a larger size that went further is a bound.
            larger = (self.rows[size] for size in self.sizes if size > tokens)
            if bound := next((other for other in larger if other.end >= prefix_tokens), None):
                return Cost(max(row.costs[-1], bound.at(prefix_tokens)))
        estimates = []
        if len(row.places) > 1:
            is_flat = row.costs[-1] - row.costs[-2] <= NOISE_BYTES and row.end > tokens and not row.ends_straight
            estimates.append(row.costs[-1] if is_flat else row.at(prefix_tokens))
        least_end = row.end + tokens if estimates else row.end
        further = [size for size in self.sizes if size < tokens and self.rows[size].end > least_end]
        if further:
            smaller = self.rows[further[-1]]
            start_bytes = smaller.costs[max(0, bisect.bisect_right(smaller.places, row.end) - 1)]
            growth_bytes = self._in_row(further[-1], prefix_tokens).bytes - start_bytes
            estimates.append(row.costs[-1] + math.ceil(growth_bytes * tokens / further[-1]))
        return Cost(min(estimates, default=row.costs[-1]), prefix_tokens > row.end + tokens + self._page_tokens)

    def _in_row_at_start(self, tokens: int) -> int:
        size = self.sizes[min(bisect.bisect_left(self.sizes, tokens), len(self.sizes) - 1)]
        return self.rows[size].at(0) * max(size, tokens) // size

    def _mixed_batch_bytes(self, tokens: int) -> float:
        """Return what other requests add to a chunk. What their own batch does not explain goes with its size."""
        if not self._mixed_steps:
            return self.batch(self.widest_batch).bytes
        additions = [0.0]
        for shape, size_bytes in self._mixed_steps:
            more_bytes = max(0, size_bytes - self._in_row_at_start(shape.chunk_tokens))
            batch_bytes = min(more_bytes, self.batch(shape.width).bytes)
            additions.append(batch_bytes + (more_bytes - batch_bytes) * min(1, tokens / shape.chunk_tokens))
        return max(additions)

    def _raised_bytes(self, query: ProbeShape, gap: Gap | None) -> int:
        """Return the most that a real step has taken which was no larger."""
        steps = ((shape, size) for shape, size in self._raised if not shape.is_batch and query.includes(shape))
        return max((size for shape, size in steps if not (gap and gap.forbids(shape.chunk_tokens))), default=0)
