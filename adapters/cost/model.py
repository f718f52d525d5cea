"""One rank's cost model: what any step takes, from the probe and from the steps that have run since. Pure."""

import copy
import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence

from tidegate.adapters.cost.step_log import chunk_cell
from tidegate.adapters.cost.surface import Curve
from tidegate.adapters.cost.transient import SAFETY_FACTOR, Peak, Transients, last_runs, with_safety
from tidegate.adapters.protocol.messages import Gap, Measurement, Probed, ProbeShape

MAX_EXCESS_GROWTH = 2  # an overrun is taken to grow with the step, but a small step's says little of a large one
MAX_OVERRUNS = 6
MAX_STRIDE = 2  # nothing is concluded from a step about one that is more than twice as large
SAME_CHUNK = 1.05
GRID_TOKENS = 64  # a chunk that ends off the kernels' grid may take the path that a shared one does


class Costs:
    """A step is one prompt's chunk, plus what the other requests in it add, plus what prompt logprobs add."""

    def __init__(self, probed: Probed, page_tokens: int = 1) -> None:
        self.max_requests, self.expandable = probed.max_requests, probed.expandable
        self._decode_tokens, self._logits_bytes = probed.decode_tokens, probed.logits_bytes
        ran = tuple(last_runs(m for m in probed.measured if not m.error).values())
        self._probed = (*ran, *probed.too_large)
        self.probe = Transients(ran, page_tokens, probed.too_large)
        self._ceiling_tokens = probed.step_tokens
        self._predicted: dict[ProbeShape, int] = {}
        self._learn(probed.served)

    def having_served(self, steps: Sequence[Measurement]) -> "Costs":
        costs = copy.copy(self)
        costs._learn(steps)
        return costs

    def step(self, shape: ProbeShape, gap: Gap | None = None) -> Peak:
        """For exactly that shape. An encoder's part is not in it."""
        if not shape.chunk_tokens:
            return self.batch(shape.decodes)
        sizes = {shape.chunk_tokens, self._tokens(shape.chunk_tokens, shape.decodes)}
        alone = _larger(*(self._chunk(size, shape.prefix_tokens, shape.logits_bytes, shape.logprobs) for size in sizes))
        sharing = max(shape.requests, 2) if shape.chunk_tokens % GRID_TOKENS else shape.requests
        batch = self._batch((shape.decodes, shape.requests + shape.decodes))
        short = self._short_prompts(shape.requests, shape.chunk_tokens, shape.decodes, shape.logits_bytes, gap)
        return _larger(_plus(alone, self.company(sharing, shape.decodes, shape.chunk_tokens)), batch, short)

    def prefill(
        self,
        chunk_tokens: int,
        prefix_tokens: int,
        logits_bytes: int = 0,
        logprobs: bool = False,
        alone: bool = False,
        gap: Gap | None = None,
    ) -> Peak:
        """For any chunk up to that size, since a prompt's last one can have any. In any company, unless `alone`."""
        decodes = 0 if alone else self.max_requests - 1
        peak = _larger(
            self._up_to(chunk_tokens, decodes, prefix_tokens, logits_bytes, logprobs, gap),
            self._short_prompts(1 if alone else self.max_requests, chunk_tokens, decodes, logits_bytes, gap),
        )
        half = self.max_requests // 2
        mixes = [(2, 0)] if alone else [(self.max_requests, 0), (1, decodes), (self.max_requests - half, half)]
        return _plus(peak, max(self.company(*mix, chunk_tokens) for mix in mixes))

    def worst_prefill(self, chunk_tokens: int, context_tokens: int, gap: Gap | None = None) -> Peak:
        """The last chunk of the longest prompt. There always is a prefix: DCP gathers only for one."""
        return self.prefill(self.fullest(chunk_tokens, context_tokens), max(1, context_tokens - chunk_tokens), gap=gap)

    def first_prefill(self, chunk_tokens: int, context_tokens: int, gap: Gap | None = None) -> Peak:
        """Of a prompt that has the step to itself."""
        return self.prefill(min(chunk_tokens, context_tokens), 0, alone=True, gap=gap)

    @property
    def smallest_tokens(self) -> int:
        """The smallest chunk that the probe has run."""
        return min(self.probe.live.rows)

    def cheaper_from(self, context_tokens: int) -> int:
        """The chunk from which on a step takes less than some smaller ones. 0 if there is none."""
        return max(self.probe.live.column(context_tokens).edges, default=-1) + 1

    def fullest(self, chunk_tokens: int, context_tokens: int) -> int:
        """How much of a chunk the requests of one batch can fill."""
        return min(chunk_tokens, context_tokens * self.max_requests)

    def batch(self, requests: int, measured_only: bool = False) -> Peak:
        """Decoding, verifying drafts and sampling for that many requests at once."""
        return self._batch((requests, requests), measured_only)

    def _batch(self, widths: tuple[int, int], measured_only: bool = False) -> Peak:
        """The requests that decode, and those that sample."""
        kinds = [(curve, n) for curve, n in zip(self._batches, widths, strict=True) if n > 1 and curve.xs[-1]]
        if not kinds:
            return Peak(0, 0)
        live = with_safety(max(curve.at(min(n, curve.xs[-1]) if measured_only else n) for curve, n in kinds))
        beyond = max(widths) > max(curve.xs[-1] for curve in self._batches)
        return Peak(live, live + self._batch_rounding, beyond and not measured_only)

    def company(self, requests: int, decodes: int, chunk_tokens: int) -> int:
        """What so many prompts in a step, and requests that decode in it, add to one prompt's chunk.

        The probe has measured it beside its largest chunk. Beside none, it is what such a batch takes by itself.
        """
        most, least = self._shared.at(requests) + self._mixed.at(decodes), 0.0
        if most:  # more requests than were measured add no more than they take by themselves
            batch_bytes = self._batch((decodes, requests + decodes)).live_bytes
            seen = sum(
                curve.at(min(n, curve.xs[-1])) for curve, n in ((self._shared, requests), (self._mixed, decodes))
            )
            most = min(most, seen + batch_bytes)
            least = min(most, batch_bytes)
        probed = least + (most - least) * min(1, chunk_tokens / self._company_tokens)
        return round(probed * SAFETY_FACTOR + _flat(self._more_company, requests + decodes))

    def at_least(self, chunk_tokens: int, prefix_tokens: int) -> int:
        """What a step no larger has been seen to take."""
        return round(self.probe.live.at_least(chunk_tokens, prefix_tokens))

    def _learn(self, served: Sequence[Measurement]) -> None:
        self._overflows = [m for m in served if m.shape.workspace_percent]
        served = [m for m in served if not (m.error or m.shape.workspace_percent)]
        self.image_bytes = max((m.live_bytes for m in served if m.shape.images), default=0)
        steps = [m for m in (*self._probed, *served) if not m.shape.images]
        self.knows_logprobs = any(m.shape.logprobs for m in steps)
        self._learn_chunks([m for m in served if m.shape.chunk_tokens and not m.shape.images])

        decoding = [m for m in steps if not m.shape.chunk_tokens]
        sampling = [m for m in steps if m.shape.requests == m.shape.chunk_tokens > 1 and not m.shape.decodes]
        self._batches = [
            _curve(0, ((m.shape.decodes or m.shape.requests, m.live_bytes) for m in kind))
            for kind in (decoding, sampling)
        ]
        self._batch_rounding = max((m.reserved_bytes - m.live_bytes for m in (*decoding, *sampling)), default=0)

        def beyond_chunk(m: Measurement) -> int:
            return m.live_bytes - round(
                self.probe.live.at(self._tokens(m.shape.chunk_tokens, m.shape.decodes), m.shape.prefix_tokens)
            )

        probed = [m for m in self._probed if m.shape.chunk_tokens > m.shape.requests]
        self._shared = _curve(1, ((m.shape.requests, beyond_chunk(m)) for m in probed if m.shape.requests > 1))
        self._mixed = _curve(0, ((m.shape.decodes, beyond_chunk(m)) for m in probed if m.shape.decodes))
        self._logprobs = _curve(0, ((m.shape.chunk_tokens, beyond_chunk(m)) for m in probed if m.shape.logprobs))
        self._company_tokens = max(
            (m.shape.chunk_tokens for m in probed if m.shape.requests > 1 or m.shape.decodes), default=1
        )
        self._more_company = self._more_logprobs = Curve({0: 0})

        # What real steps took on top of all that is put down to their company, or to their logprobs.
        def unexplained(wanted: Callable[[ProbeShape], bool]) -> list[tuple[ProbeShape, int]]:
            excesses = ((m.shape, m.live_bytes - self._explained_bytes(m.shape)) for m in served if wanted(m.shape))
            return [(shape, with_safety(excess)) for shape, excess in excesses if excess > 0 and not shape.images]

        crowded = unexplained(lambda shape: bool(shape.chunk_tokens) and not shape.is_alone and not shape.logprobs)
        self._more_company = _curve(1, ((shape.requests + shape.decodes, size) for shape, size in crowded))
        with_logprobs = unexplained(lambda shape: shape.logprobs)
        self._more_logprobs = _curve(0, ((shape.chunk_tokens, size) for shape, size in with_logprobs))

    def _explained_bytes(self, shape: ProbeShape) -> int:
        """A small chunk that was split against all expectation has not taken that memory for its company."""
        split, predicted = self.probe.split, self.step(shape).live_bytes
        if split is None or shape.chunk_tokens > split.step_tokens:
            return predicted
        return max(predicted, self.step(dataclasses.replace(shape, prefix_tokens=split.prefix_tokens)).live_bytes)

    def _learn_chunks(self, served: Sequence[Measurement]) -> None:
        rows: dict[int, list[Measurement]] = {}
        for m in served:  # requests that decode beside a chunk only add to it, so such a step is an upper bound too
            if m.shape.requests == 1 and not (m.shape.logprobs or m.shape.logits_bytes):
                rows.setdefault(chunk_cell(m.shape.chunk_tokens), []).append(m)
        self._rows: dict[int, Curve] = {}
        for row in rows.values():
            chunk = max(m.shape.chunk_tokens for m in row)
            points = ((m.shape.prefix_tokens, m.live_bytes * chunk // m.shape.chunk_tokens) for m in row)
            self._rows[chunk] = _curve(None, points)

        # Each with what the probe predicted, and the excess. One that a larger step has not repeated says nothing of
        # larger steps. If it is the only such one, it may have been a one-off, and is left out.
        self._overruns: list[tuple[ProbeShape, int, int]] = []
        alone = [(m.shape, self._by_probe(m.shape), m.live_bytes) for m in served if m.shape.is_alone]
        kept = (predicted for _, predicted, live in alone if live <= predicted)
        self._kept_to_bytes = max(kept, default=0) // MAX_STRIDE
        local = sum(live > predicted and predicted <= self._kept_to_bytes for _, predicted, live in alone)
        for shape, predicted, live in sorted(alone, key=lambda step: step[1] - step[2]):
            counts = (local > 1 or predicted > self._kept_to_bytes) and len(self._overruns) < MAX_OVERRUNS
            if counts and live > self._raised(predicted, shape.chunk_tokens):
                self._overruns.append((shape, predicted, with_safety(live) - predicted))

    def _up_to(
        self, chunk_tokens: int, decodes: int, prefix_tokens: int, logits_bytes: int, logprobs: bool, gap: Gap | None
    ) -> Peak:
        most, least = self._tokens(chunk_tokens, decodes), self._tokens(Gap.LEAST_PREFILL_TOKENS, decodes)
        overran = (shape.chunk_tokens for shape, _, _ in self._overruns)
        split_tokens = self.probe.split.step_tokens if self.probe.split else chunk_tokens
        known = (chunk_tokens, most, split_tokens, *self.probe.live.column(prefix_tokens).edges, *overran)
        sizes = {max(gap.cut(size), min(size, least)) if gap else size for size in known if size <= most}
        return _larger(*(self._chunk(size, prefix_tokens, logits_bytes, logprobs) for size in sizes))

    def _short_prompts(
        self, requests: int, chunk_tokens: int, decodes: int, logits_bytes: int, gap: Gap | None
    ) -> Peak:
        """As many of them as the step can have. Beside longer ones, the scheduler admits no more than fit in that."""
        split = self.probe.split
        if split is None or (requests == 1 and not decodes):
            return Peak(0, 0)
        tokens = min(chunk_tokens, split.step_tokens)
        if requests == 1 and chunk_tokens > split.prompt_tokens:  # only the decoding is split
            return _plus(self._chunk(tokens, 0, logits_bytes, False), self.batch(decodes).live_bytes)
        return self._up_to(tokens, decodes, split.prefix_tokens, logits_bytes, False, gap)

    def _tokens(self, chunk_tokens: int, decodes: int) -> int:
        """Of the whole step. The engine's own ceiling holds for them all."""
        return max(chunk_tokens, min(chunk_tokens + decodes * self._decode_tokens, self._ceiling_tokens))

    def _by_probe(self, shape: ProbeShape) -> int:
        if shape not in self._predicted:
            peak = self.probe.prefill(shape.chunk_tokens, shape.prefix_tokens, shape.logits_bytes or self._logits_bytes)
            if len(self._predicted) > 4096:
                self._predicted.clear()
            self._predicted[shape] = peak.live_bytes
        return self._predicted[shape]

    def _raised(self, predicted_bytes: int, chunk_tokens: int) -> int:
        excesses = (
            excess * min(MAX_EXCESS_GROWTH if at > self._kept_to_bytes else 1, predicted_bytes / at)
            for shape, at, excess in self._overruns
            if at > self._kept_to_bytes or chunk_tokens <= shape.chunk_tokens * SAME_CHUNK
        )
        return predicted_bytes + math.ceil(max(excesses, default=0))

    def _chunk(self, chunk_tokens: int, prefix_tokens: int, logits_bytes: int, logprobs: bool) -> Peak:
        probed = self.probe.prefill(chunk_tokens, prefix_tokens, logits_bytes or self._logits_bytes)
        live, extrapolated = self._raised(probed.live_bytes, chunk_tokens), probed.extrapolated
        if logprobs:  # such a step may leave the engine's graphs, so the others' lower peaks say nothing of it
            live += round(self._logprobs.at(chunk_tokens) + _flat(self._more_logprobs, chunk_tokens))
        elif self._rows and chunk_tokens > self.probe.either_way_tokens:
            seen, concluded = self._bounds(chunk_tokens, prefix_tokens)
            # A smaller step may have run in a graph, with its activations in the graph's pool.
            guessed = max(concluded, self.at_least(chunk_tokens, prefix_tokens)) if extrapolated else math.inf
            bound = min(seen, guessed)
            live = min(live, with_safety(bound)) if bound < math.inf else live
            extrapolated = extrapolated and seen == math.inf
        reserved = probed.reserved_bytes if live == probed.live_bytes else self.probe.reserved_for(live, chunk_tokens)
        lost = (
            (m.reserved_bytes - m.live_bytes) * min(MAX_EXCESS_GROWTH, live / max(1, m.live_bytes))
            for m in self._overflows
        )
        return Peak(live, max(reserved, live + round(max(lost, default=0))), extrapolated)

    def _bounds(self, chunk_tokens: int, prefix_tokens: int) -> tuple[float, float]:
        """From real steps: by those at least as large, and by smaller ones in proportion, or as the probe rose."""
        seen = concluded = math.inf
        edges = self.probe.live.column(prefix_tokens).edges
        cheaper_from = min((edge + 1 for edge in edges if edge >= chunk_tokens), default=math.inf)
        for chunk, row in sorted(self._rows.items()):
            wider = max(1, chunk_tokens / chunk)
            longer = max(1, (chunk_tokens + prefix_tokens) / (chunk + row.xs[-1]))
            if chunk >= cheaper_from or max(wider, longer) > MAX_STRIDE:
                continue
            nearest = min(prefix_tokens, row.xs[-1])
            jump = self.at_least(chunk_tokens, prefix_tokens) - self.probe.live.at(chunk, nearest)
            cost = max(row.at(nearest) * wider * longer, row.at(nearest) + jump)
            if wider > SAME_CHUNK or prefix_tokens > row.xs[-1] + 2 * chunk:
                concluded = cost if wider > 1 or chunk == chunk_tokens else min(concluded, cost)  # the nearest
            elif chunk_cell(chunk) == chunk_cell(chunk_tokens):
                return cost, math.inf
            else:
                seen = min(seen, cost)
        return seen, concluded


def _curve(zero_at: int | None, points: Iterable[tuple[int, int]]) -> Curve:
    most: dict[int, float] = {} if zero_at is None else {zero_at: 0}
    for x, size_bytes in points:
        most[x] = max(most.get(x, 0), size_bytes)
    return Curve(most)


def _flat(curve: Curve, x: int) -> float:
    """In proportion beyond its end, but only so far."""
    end = curve.xs[-1]
    return curve.at(x) if x <= end else curve.at(end) * min(MAX_EXCESS_GROWTH, x / max(1, end))


def _plus(peak: Peak, size_bytes: int) -> Peak:
    return Peak(peak.live_bytes + size_bytes, peak.reserved_bytes + size_bytes, peak.extrapolated)


def _larger(*peaks: Peak) -> Peak:
    largest = max(peaks, key=lambda peak: peak.live_bytes)
    return Peak(largest.live_bytes, max(peak.reserved_bytes for peak in peaks), any(p.extrapolated for p in peaks))
