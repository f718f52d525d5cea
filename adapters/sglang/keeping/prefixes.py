"""Put the entries of an index together into prefixes. Pure.

A *row* is the number of an entry. A prefix is the rows of its pages, in their order. It is given as spans of rows,
since thousands of prefixes may share most of their pages, and clients wait while this runs.
"""

import collections
from typing import Any, NamedTuple

from tidegate.adapters.sglang.keeping.entries import ID, NO_PARENT, PARENT_ID, SERIAL

Spans = list[range]


class Run(NamedTuple):
    """Pages that were published one after the other, each the parent of the next."""

    rows: range
    parent: "Run | None"
    parent_rows: range  # those of the parent's that come before it

    def prefix(self) -> Spans:
        spans, run = [self.rows], self
        while run.parent is not None:
            spans.append(run.parent_rows)
            run = run.parent
        return spans[::-1]


class Prefix(NamedTuple):
    spans: Spans
    own_spans: Spans  # its end, which no colder prefix has


class Newest:
    """The newest entry of each id. A prefix may have been computed twice, and a move may have left a copy."""

    def __init__(self, entries: Any) -> None:
        import torch

        by_age = entries[:, SERIAL].argsort(stable=True)
        ids, order = entries[by_age, ID].sort(stable=True)
        is_last = torch.ones_like(ids, dtype=torch.bool)
        is_last[:-1] = ids[:-1] != ids[1:]
        is_newest = torch.zeros_like(is_last).index_fill_(0, order[is_last], True)
        self.rows = by_age[is_newest]  # the oldest first
        self._ids, self._places = ids[is_last], (is_newest.cumsum(0) - 1)[order[is_last]]

    def places_of(self, ids: Any) -> Any:
        """Return where each of those ids is in `rows`, or -1."""
        import torch

        if not len(self._ids):
            return torch.full_like(ids, -1)
        nearest = torch.searchsorted(self._ids, ids.contiguous()).clamp_(max=len(self._ids) - 1)
        return self._places[nearest].masked_fill_(self._ids[nearest] != ids, -1)


def side_blocks_of(entries: Any, side_blocks: Any, side_entries: Any) -> Any:
    """Return for each row the block of the side that belongs to its page, or 0."""
    import torch

    newest = Newest(side_entries)
    return torch.cat([side_blocks[newest.rows], side_blocks.new_zeros(1)])[newest.places_of(entries[:, ID])]


def last_runs(entries: Any, newest: Newest) -> list[Run]:
    """Return the runs whose whole prefix is there and that nothing continues, the oldest first.

    `entries` has only the rows of `newest`, in their order.
    """
    import torch

    ids, parent_ids = entries[:, ID], entries[:, PARENT_ID]
    starts = torch.nonzero(parent_ids != ids.roll(1)).flatten()
    parent_places = newest.places_of(parent_ids[starts])
    parents = torch.searchsorted(starts, parent_places, right=True) - 1
    children = collections.defaultdict[int | None, list[tuple[int, int]]](list)
    links = zip(parent_ids[starts].tolist(), parents.tolist(), (parent_places + 1).tolist(), strict=True)
    for number, (parent_id, parent, parent_stop) in enumerate(links):
        children[None if parent_id == NO_PARENT else parent].append((number, parent_stop))
    edges, last = [*starts.tolist(), len(ids)], dict[int, Run]()
    waiting: list[tuple[Run | None, int, int]] = [(None, *child) for child in children[None]]
    while waiting:
        parent_run, number, parent_stop = waiting.pop()
        parent_rows = range(parent_run.rows.start, parent_stop) if parent_run else range(0)
        run = Run(range(edges[number], edges[number + 1]), parent_run, parent_rows)
        waiting += [(run, *child) for child in children[number]]
        if all(stop < run.rows.stop for _, stop in children[number]):
            last[number] = run
    return [last[number] for number in sorted(last)]


def choose(runs: list[Run], most_pages: int, side_blocks: Any = None) -> list[Prefix]:
    """Return the prefixes that have grown last, up to so many pages, the coldest first.

    With a side, each ends on a page that has its block.
    """
    stops_with_side = None if side_blocks is None else _stops_with_side(side_blocks)
    warmest_first, coverage = [], _Coverage()
    for run in reversed(runs):
        spans = run.prefix()
        spans = _without_last(spans, pages_in(coverage.lacks(spans)) - most_pages)
        if stops_with_side is not None:
            spans = _ending_with_side(spans, stops_with_side)
        if new_pages := pages_in(coverage.add(spans)):
            warmest_first.append(spans)
            most_pages -= new_pages
    coverage = _Coverage()
    return [Prefix(spans, coverage.add(spans)) for spans in reversed(warmest_first)]


def pages_in(spans: Spans) -> int:
    return sum(map(len, spans))


def own_rows(chosen: list[Prefix]) -> Any:
    """Return every row of those prefixes once, in their order."""
    import torch

    spans = [range(0), *(span for prefix in chosen for span in prefix.own_spans)]
    return torch.cat([torch.arange(span.start, span.stop, device="cpu") for span in spans])


class _Coverage:
    """The rows that some prefixes have between them. Of each run, that is a beginning."""

    def __init__(self) -> None:
        self._stops: dict[int, int] = {}  # by the first row of the run

    def lacks(self, prefix: Spans) -> Spans:
        lacking = []
        for span in reversed(prefix):
            stop = self._stops.get(span.start, span.start)
            if stop < span.stop:
                lacking.append(range(stop, span.stop))
            if stop > span.start:
                break
        return lacking[::-1]

    def add(self, prefix: Spans) -> Spans:
        """Return what is new."""
        new = self.lacks(prefix)
        self._stops.update((span.start, span.stop) for span in prefix[len(prefix) - len(new) :])
        return new


def _without_last(spans: Spans, pages: int) -> Spans:
    spans = list(spans)
    while pages > 0:
        last = spans.pop()
        if len(last) > pages:
            spans.append(last[:-pages])
        pages -= len(last)
    return spans


def _stops_with_side(side_blocks: Any) -> Any:
    """Return for each row what follows the last one up to it that has a block of the side, or 0."""
    import torch

    stops = torch.arange(1, len(side_blocks) + 1, device="cpu").masked_fill_(side_blocks == 0, 0)
    return stops.cummax(0).values.numpy()


def _ending_with_side(spans: Spans, stops_with_side: Any) -> Spans:
    for place in reversed(range(len(spans))):
        start, stop = spans[place].start, int(stops_with_side[spans[place][-1]])
        if stop > start:
            return [*spans[:place], range(start, stop)]
    return []
