"""Put the entries of an index together into prefixes. Pure.

A *row* is the number of an entry. A prefix is the rows of its pages, in their order.
"""

import collections
from collections.abc import Iterator
from typing import Any, NamedTuple

from tidegate.adapters.sglang.keeping.entries import ID, NO_PARENT, PARENT_ID, SERIAL


class Run(NamedTuple):
    """Pages that were published one after the other, each the parent of the next."""

    rows: Any
    parent: "Run | None"
    parent_pages: int  # how many of the parent's come before it

    def prefix(self) -> Any:
        import torch

        parts, run = [self.rows], self
        while run.parent is not None:
            parts.append(run.parent.rows[: run.parent_pages])
            run = run.parent
        return torch.cat(parts[::-1])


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


def last_runs(entries: Any) -> list[Run]:
    """Return the runs whose whole prefix is there and that nothing continues, the oldest first."""
    import torch

    newest = Newest(entries)
    ids, parent_ids = entries[newest.rows, ID], entries[newest.rows, PARENT_ID]
    starts = torch.nonzero(parent_ids != ids.roll(1)).flatten()
    places = newest.places_of(parent_ids[starts])
    parents = torch.searchsorted(starts, places, right=True) - 1
    children = collections.defaultdict[int | None, list[tuple[int, int]]](list)
    links = zip(parent_ids[starts].tolist(), parents.tolist(), (places - starts[parents] + 1).tolist(), strict=True)
    for number, (parent_id, parent, parent_pages) in enumerate(links):
        children[None if parent_id == NO_PARENT else parent].append((number, parent_pages))
    edges, last = [*starts.tolist(), len(ids)], dict[int, Run]()
    waiting: list[tuple[Run | None, int, int]] = [(None, *child) for child in children[None]]
    while waiting:
        parent_run, number, parent_pages = waiting.pop()
        run = Run(newest.rows[edges[number] : edges[number + 1]], parent_run, parent_pages)
        waiting += [(run, *child) for child in children[number]]
        if all(pages < len(run.rows) for _, pages in children[number]):
            last[number] = run
    return [last[number] for number in sorted(last)]


class Choice:
    """The prefixes that have grown last, up to so many pages. With a side, each ends on a page that has its block."""

    def __init__(self, entries: Any, most_pages: int, side_blocks: Any = None) -> None:
        import torch

        self.is_chosen = torch.zeros(len(entries), dtype=torch.bool, device="cpu")  # by row
        self._lengths: list[tuple[Run, int]] = []
        for run in reversed(last_runs(entries)):
            prefix = run.prefix()
            shared_pages = int(self.is_chosen[prefix].sum())
            pages = min(len(prefix), shared_pages + most_pages)
            if side_blocks is not None:
                pages = 1 + max(side_blocks[prefix[:pages]].nonzero().flatten()[-1:].tolist(), default=-1)
            if pages > shared_pages:
                self.is_chosen[prefix[shared_pages:pages]] = True
                self._lengths.append((run, pages))
                most_pages -= pages - shared_pages

    def coldest_first(self) -> Iterator[tuple[Any, int]]:
        """Yield each prefix, and how many of its pages an earlier one has."""
        import torch

        is_seen = torch.zeros_like(self.is_chosen)
        for run, pages in reversed(self._lengths):
            prefix = run.prefix()[:pages]
            shared_pages = int(is_seen[prefix].sum())
            is_seen[prefix[shared_pages:]] = True
            yield prefix, shared_pages
