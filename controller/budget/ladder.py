"""Choose the probe's next shape. It climbs from small ones, and every rank must have room for it."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

from tidegate.adapters.messages import PROBE_REQUESTS, Measurement, Probing, Reach, Rung
from tidegate.controller.budget.shares import shares
from tidegate.controller.budget.transient import Transients

SMALLEST_CHUNK_TOKENS = 256
FIRST_PREFIXES = (0, 256, 1024, 4096)  # then they double
CAUTION = 1.25  # a rung's own cost is always an extrapolation
TOLERATED_DOUBT = 0.05
FINEST_TOKENS = 256
MAX_RUNGS = 150


def next_rung(climbs: Mapping[int, Probing], floor_bytes: int, max_chunk_tokens: int, budget_s: float) -> Rung | None:
    """None ends the probe. Past `budget_s` only the shapes run without which nothing could be predicted."""
    reaches = [climb.reach for climb in climbs.values()]
    reach = Reach(min(r.context_tokens for r in reaches), reaches[0].page_tokens, min(r.requests for r in reaches))
    chunks = _chunks(max(1, min(max_chunk_tokens, reach.context_tokens - 1)))
    history = next(iter(climbs.values())).measured
    if not history:
        return Rung(chunks[0], 0)
    if len(history) >= MAX_RUNGS:
        return None
    split = shares({rank: climb.reading for rank, climb in climbs.items()}, floor_bytes)
    costs = {rank: Transients(climb.measured) for rank, climb in climbs.items()}
    done = {measurement.rung for measurement in history}

    def fits(rung: Rung) -> bool:
        return all(_reserved_bytes(costs[rank], rung) * CAUTION <= split[rank].free_bytes for rank in climbs)

    def in_time(rung: Rung) -> bool:
        return sum(measurement.seconds for measurement in history) + _seconds(history, rung) <= budget_s

    for rung, after, essential in _grid(chunks, reach):
        if rung not in done and done.issuperset(after) and (essential or in_time(rung)) and fits(rung):
            return rung
    finer = (rung for cost in costs.values() for rung in _refinements(cost, reach.page_tokens))
    return next((rung for rung in finer if rung not in done and in_time(rung) and fits(rung)), None)


def _chunks(largest: int) -> list[int]:
    chunks = [largest]
    while chunks[0] > SMALLEST_CHUNK_TOKENS:
        chunks.insert(0, chunks[0] // 2)
    return chunks


def _prefixes(chunk_tokens: int, reach: Reach) -> list[int]:
    page = reach.page_tokens
    top = (reach.context_tokens - chunk_tokens - 1) // page * page
    doubling = (FIRST_PREFIXES[-1] << step for step in itertools.count(1))
    whole_pages = (-(-prefix // page) * page for prefix in itertools.chain(FIRST_PREFIXES, doubling))
    # A last step that is much shorter than the one before would give a slope made of noise.
    return sorted({0, max(0, top), *itertools.takewhile(lambda prefix: prefix * 1.2 < top, whole_pages)})


def _grid(chunks: Sequence[int], reach: Reach) -> Iterator[tuple[Rung, list[Rung], bool]]:
    """Each rung with those that must have run before it, and whether it is essential."""
    rows = [[Rung(chunk, prefix) for prefix in _prefixes(chunk, reach)] for chunk in chunks]
    for column in range(len(rows[0])):
        for index, row in enumerate(rows):
            if column < len(row):
                after = [*row[:column], *(smaller[column] for smaller in rows[:index])]
                yield row[column], after, column == 0 or (index == 0 and column <= 2)
        if column == 0:
            widths = sorted({min(count, reach.requests, chunks[-1]) for count in (8, PROBE_REQUESTS)} - {1})
            wide = [Rung(count, 0, count) for count in widths]
            yield from ((rung, wide[:index], True) for index, rung in enumerate(wide))


def _refinements(cost: Transients, page_tokens: int) -> Iterator[Rung]:
    """Halve the intervals in which the cost bends or jumps."""
    for chunk, row in cost.live.rows.items():
        for left, (low, high) in enumerate(itertools.pairwise(row.xs)):
            if high - low > max(FINEST_TOKENS, page_tokens, low // 32) and row.doubt(left) > TOLERATED_DOUBT:
                yield Rung(chunk, (low + high) // 2 // page_tokens * page_tokens)


def _reserved_bytes(cost: Transients, rung: Rung) -> int:
    peak = cost.batch(rung.requests) if rung.requests > 1 else cost.prefill(rung.chunk_tokens, rung.prefix_tokens)
    return peak.reserved_bytes


def _seconds(history: Sequence[Measurement], rung: Rung) -> float:
    """A rough guess: the best rate so far, since the first runs of a kernel include its compilation."""

    def work(shape: Rung) -> int:
        return shape.chunk_tokens + shape.prefix_tokens

    like = [m for m in history if m.rung.chunk_tokens == rung.chunk_tokens and m.rung.requests == 1] or history
    return min(measurement.seconds / work(measurement.rung) for measurement in like) * work(rung)
