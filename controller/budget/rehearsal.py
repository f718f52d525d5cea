"""Choose the next step to run again once the engine has its real cache, its graphs and its draft model. Pure."""

import dataclasses
from collections.abc import Iterator, Mapping

from tidegate.adapters.cost.model import Costs
from tidegate.adapters.cost.transient import last_runs
from tidegate.adapters.protocol.messages import ProbeShape, Probing, Reach
from tidegate.controller.budget import shapes
from tidegate.controller.budget.probe_plan import Bounds
from tidegate.controller.budget.shares import shares


def next_rehearsal(
    probings: Mapping[int, Probing], probed: Mapping[int, Costs], bounds: Bounds, context_tokens: int
) -> ProbeShape | None:
    """None ends the rehearsal."""
    reach, history = shapes.common_reach(probings), shapes.slowest(probings)
    reach = dataclasses.replace(reach, context_tokens=min(reach.context_tokens, context_tokens))
    if history and (again := shapes.to_repeat(history)):
        return again
    done = last_runs(history)
    if any(m.error and m.shape.is_alone for m in history):  # then it can run nothing
        return None
    if sum(m.seconds for m in done.values()) > bounds.seconds:
        return None
    split = shares({rank: probing.reading for rank, probing in probings.items()}, bounds.floor_bytes)
    costs = {rank: probed[rank].having_served([*last_runs(probings[rank].measured).values()]) for rank in split}
    for series in _plan(bounds.max_chunk_tokens, reach):
        shape = next((shape for shape in series if shape not in done or done[shape].error), None)
        if shape is None or shape in done or any(shapes.includes(shape, failed) for failed in bounds.too_large):
            continue
        if all(costs[rank].step(shape).live_bytes <= share.free_bytes for rank, share in split.items()):
            return shape
    return None


def _plan(chunk_tokens: int, reach: Reach) -> Iterator[list[ProbeShape]]:
    """Both ends of each smaller chunk's row, all of the largest one's, and the batches."""
    for chunk in (chunks := shapes.chunks(chunk_tokens, reach)):
        row = shapes.prefixes(chunk, reach)
        yield [ProbeShape(chunk, prefix) for prefix in (row if chunk == chunks[-1] else sorted({0, row[-1]}))]
    yield from shapes.in_company(chunks[-1], chunk_tokens, reach)
