"""Choose the probe's next shape. It climbs from small ones, and every rank must have room for it."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from tidegate.adapters.cost.model import Costs
from tidegate.adapters.cost.surface import Curve
from tidegate.adapters.cost.transient import OVERFLOW_BYTES, Transients, last_runs, size_of, was_held
from tidegate.adapters.protocol.messages import Measurement, Probed, ProbeShape, Probing, Reach
from tidegate.controller.budget import shapes
from tidegate.controller.budget.shares import shares
from tidegate.controller.config.units import MIB

EXTRAPOLATION_MARGIN = 1.25  # on a cost that is extrapolated
REFINING_MARGIN = 2  # no refinement is worth a boot that runs out, and the allocator can take twice a step's peak
CREEP_FACTORS = (2, 1.4, 1.15)
WORKSPACE_PERCENTS = (102, 106, 112, 125, 150, 175, 200)
FEARED_FACTOR = 1.25  # of reserved over live
TOLERATED_DOUBT, TOLERATED_BYTES = 0.025, 3 * MIB
FINEST_TOKENS = 256
FINEST_CHUNK_RATIO = 1.3
MAX_STEPS = 250
# As parts of the probe's time.
COMPANY_TIME, REFINING_TIME = 1.25, 0.1


@dataclass(frozen=True)
class Bounds:
    floor_bytes: int
    max_chunk_tokens: int
    seconds: float  # past this, only the shapes run without which nothing could be predicted
    logits_bytes: int | None = None  # the budget in force, if the engine has a hook for it
    too_large: tuple[ProbeShape, ...] = ()  # on these an earlier boot ran out of memory
    compiles: bool = True  # whether a slow step may have been compiling kernels


def next_shape(probings: Mapping[int, Probing], bounds: Bounds) -> ProbeShape | None:
    """None ends the probe."""
    reach = shapes.common_reach(probings)
    chunks, history = shapes.chunks(bounds.max_chunk_tokens, reach), shapes.slowest(probings)
    if not history:
        return ProbeShape(chunks[0], 0)
    if len(history) >= MAX_STEPS:
        return None
    again = shapes.to_repeat(history) if bounds.compiles or len(history) == 1 else None
    return again or next(_Plan(probings, bounds, reach, history).candidates(), None)


class _Plan:
    def __init__(
        self, probings: Mapping[int, Probing], bounds: Bounds, reach: Reach, history: Sequence[Measurement]
    ) -> None:
        self._probings, self._bounds, self._reach = probings, bounds, reach
        self._split = shares({rank: probing.reading for rank, probing in probings.items()}, bounds.floor_bytes)
        self._costs = {rank: Costs(Probed(probing.measured, 1, 0)) for rank, probing in probings.items()}
        self._done = last_runs(history)
        self._spent_s = sum(m.seconds + shapes.ROUND_S for m in self._done.values())
        self._history, self._chunks = history, shapes.chunks(bounds.max_chunk_tokens, reach)

    def candidates(self) -> Iterator[ProbeShape]:
        """Row by row: a small chunk is quick even on a long prefix, and shows what a larger one can take at most."""
        seconds, chunks = self._bounds.seconds, self._chunks
        for chunk in chunks:
            yield from self._along_row(chunk, essential=3 if chunk == chunks[0] else 1)
            if ProbeShape(chunk, 0) not in self._done:
                break
        if any(costs.cheaper_from(self._reach.context_tokens) for costs in self._costs.values()):
            yield from self._along_row(chunks[0] // 2, essential=0)  # the last resort, where small steps are costly
        widest = max(shape.chunk_tokens for shape in self._done if shape.is_plain)
        for index, series in enumerate(shapes.in_company(widest, self._bounds.max_chunk_tokens, self._reach)):
            shape = next((shape for shape in series if shape not in self._done or self._done[shape].error), None)
            if shape and self._may_run(shape, seconds * COMPANY_TIME if index else None):
                yield shape
        carves = all(probing.can_carve for probing in self._probings.values())
        yield from (shape for shape in self._variants(carves) if self._may_run(shape, None if carves else seconds))
        finer = (shape for costs in self._costs.values() for shape in _refinements(costs.probe, self._reach))
        # Some kernels are compiled anew for each size of chunk, and no refinement is worth that.
        extra_s = sum(
            m.seconds
            for m in self._history
            if m.shape.is_plain and m.shape.chunk_tokens not in chunks and m is not self._done[m.shape]
        )
        yield from (shape for shape in finer if self._may_run(shape, seconds * REFINING_TIME - extra_s, refines=True))

    def _along_row(self, chunk_tokens: int, essential: int) -> Iterator[ProbeShape]:
        """Where the next prefix seems too large, a shorter stride may show that the cost had only jumped."""
        row, page = shapes.prefixes(chunk_tokens, self._reach), self._reach.page_tokens
        end = max((r.prefix_tokens for r in self._done if r.is_plain and r.chunk_tokens == chunk_tokens), default=-1)
        if end >= row[-1]:
            return
        index, prefix = next((index, prefix) for index, prefix in enumerate(row) if prefix > end)
        strides = (-(-round(max(end, row[1]) * factor) // page) * page for factor in CREEP_FACTORS if end > 0)
        options = (
            ProbeShape(chunk_tokens, length) for length in (prefix, *(stride for stride in strides if stride < prefix))
        )
        yield from (
            shape for shape in options if self._may_run(shape, None if index < essential else self._bounds.seconds)
        )

    def _variants(self, carves: bool) -> Iterator[ProbeShape]:
        """The largest shape again: with a smaller logits budget, and in ever larger workspaces until one holds it."""
        by_size = sorted((shape for shape in self._done if shape.is_plain), key=size_of, reverse=True)
        measured = [last_runs(probing.measured) for probing in self._probings.values()]
        live_bytes, logits_bytes = max(own[by_size[0]].live_bytes for own in measured), self._bounds.logits_bytes
        if logits_bytes and live_bytes > 4 * OVERFLOW_BYTES and by_size[0].prefix_tokens:
            quarter_bytes = max(MIB, min(logits_bytes, live_bytes) // 4 // MIB * MIB)
            yield dataclasses.replace(by_size[0], logits_bytes=quarter_bytes)
        tried = (shape.plain for shape in self._done if shape.workspace_percent)
        roomy = (r for r in by_size if self._has_room(dataclasses.replace(r, workspace_percent=WORKSPACE_PERCENTS[2])))
        if not carves or (largest := max([*tried, *itertools.islice(roomy, 1)], key=size_of, default=None)) is None:
            return
        yield from self._in_workspaces(largest, measured)
        # Where much is only feared to be stranded in a smaller chunk's workspace, see how much is.
        half = next((shape for shape in by_size if shape.chunk_tokens == largest.chunk_tokens // 2), None)
        if half and self._is_held(largest, measured):
            peaks = [costs.probe.prefill(*size_of(half)) for costs in self._costs.values()]
            if any(peak.reserved_bytes > peak.live_bytes * FEARED_FACTOR for peak in peaks):
                yield from self._in_workspaces(half, measured)

    def _in_workspaces(
        self, plain: ProbeShape, measured: Sequence[Mapping[ProbeShape, Measurement]]
    ) -> Iterator[ProbeShape]:
        options = (dataclasses.replace(plain, workspace_percent=percent) for percent in WORKSPACE_PERCENTS)
        if not self._is_held(plain, measured):
            yield from itertools.islice((shape for shape in options if shape not in self._done), 1)

    @staticmethod
    def _is_held(plain: ProbeShape, measured: Sequence[Mapping[ProbeShape, Measurement]]) -> bool:
        carved = (shape for shape in measured[0] if shape.workspace_percent and shape.plain == plain)
        return any(all(was_held(own[shape], own[plain]) for own in measured) for shape in carved)

    def _may_run(self, shape: ProbeShape, until_s: float | None, refines: bool = False) -> bool:
        if shape in self._done:
            return False
        in_time = until_s is None or self._spent_s + shapes.seconds(self._done.values(), shape) / 2 <= until_s
        return in_time and self._has_room(shape, refines)

    def _has_room(self, shape: ProbeShape, refines: bool = False) -> bool:
        # A size between two rows was tried because it might cost more than the larger row does.
        failures = (f for f in self._bounds.too_large if refines or not f.is_plain or f.chunk_tokens in self._chunks)
        if any(shapes.includes(shape, failed) for failed in failures):
            return False
        factor = REFINING_MARGIN if refines else 1
        return all(
            self._reserved_bytes(rank, shape) * factor <= share.free_bytes for rank, share in self._split.items()
        )

    def _reserved_bytes(self, rank: int, shape: ProbeShape) -> float:
        costs, chunk, prefix = self._costs[rank], shape.chunk_tokens, shape.prefix_tokens
        if shape.logprobs and (smaller := [m for m in self._probings[rank].measured if m.shape.logprobs]):
            return smaller[-1].reserved_bytes * chunk / smaller[-1].shape.chunk_tokens
        if not shape.is_alone:
            return costs.step(shape).reserved_bytes * EXTRAPOLATION_MARGIN
        if not shape.is_plain:  # a tensor that does not fit into a workspace comes on top
            peak = costs.probe.prefill(chunk, prefix)
            return (
                peak.live_bytes * (shape.workspace_percent / 100 + 0.5) if shape.workspace_percent else peak.live_bytes
            )
        # At the same prefix, a new row's step is longer than those that it is extrapolated from.
        shift = 0 if chunk in costs.probe.live.rows else chunk // 2
        extrapolated = costs.probe.prefill(chunk, prefix + shift).reserved_bytes * EXTRAPOLATION_MARGIN
        return min(extrapolated, costs.probe.reserved.scaled(chunk, prefix))


def _refinements(cost: Transients, reach: Reach) -> Iterator[ProbeShape]:
    """Halve the intervals in which the cost bends or jumps: between two prefixes, or between two chunk sizes."""
    page, rows = reach.page_tokens, cost.live.rows
    longest = max(row.xs[-1] for row in rows.values())
    for chunk, row in rows.items():  # finish a row before it is trusted
        wanted = (prefix for prefix in shapes.prefixes(chunk, reach) if row.xs[-1] < prefix <= longest)
        yield from (ProbeShape(chunk, prefix) for prefix in itertools.islice(wanted, 1))
    # Elsewhere a row may be estimated, and seem to cost more than a larger chunk's that was measured.
    columns = [cost.live.column(prefix) for prefix in shapes.prefixes(max(rows), reach)]
    drops = ((low.xs[-1], high.xs[0]) for column in columns for low, high in itertools.pairwise(column.stretches))
    yield from _between(drops)
    for chunk, row in reversed(rows.items()):
        for low, high in _doubtful(row):
            if high - low > max(FINEST_TOKENS, page, low // 32):
                yield ProbeShape(chunk, (low + high) // 2 // page * page)
    columns = [
        cost.live.column(x) for x in sorted({x for row in rows.values() for x in row.xs if x <= rows[max(rows)].xs[-1]})
    ]
    yield from _between(gap for column in columns for curve in column.stretches for gap in _doubtful(curve))


def _doubtful(curve: Curve) -> Iterator[tuple[int, int]]:
    for left, (low, high) in enumerate(itertools.pairwise(curve.xs)):
        if (doubt := curve.doubt(left)) > TOLERATED_DOUBT and doubt * curve.at(high) > TOLERATED_BYTES:
            yield low, high


def _between(chunks: Iterable[tuple[int, int]]) -> Iterator[ProbeShape]:
    return (ProbeShape((low + high) // 2, 0) for low, high in chunks if high > low * FINEST_CHUNK_RATIO)
