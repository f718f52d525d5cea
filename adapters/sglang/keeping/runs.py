"""What the index says of SGLang's pages, and how a new generation gets its prefixes back from that.

A *run* is the pages that one insertion has added to the prefix cache. Their ids follow each other. Each entry has its
page's tokens, and an *anchor*: a digest of all tokens before its run. The parent's id only says where to find those.
"""

import bisect
import dataclasses
import hashlib
from array import array
from collections.abc import Sequence
from typing import Any

from tidegate.adapters.keeping.index import ID, PARENT_ID

ANCHOR, FIRST_TOKEN = 2, 3  # the other words of an entry


def entry_words(page_tokens: int) -> int:
    return FIRST_TOKEN + page_tokens


def anchor_of(prefix: "array[int]") -> int:
    return int.from_bytes(hashlib.sha256(prefix).digest()[:8], signed=True)


def entries_of(tokens: "array[int]", start: int, page_tokens: int, first_id: int) -> Any:
    """Return an entry for each page from that token on, without its parent's id."""
    import torch

    pages = torch.frombuffer(tokens[start:], dtype=torch.int64).view(-1, page_tokens)
    entries = pages.new_zeros(len(pages), entry_words(page_tokens))
    entries[:, ID] = torch.arange(first_id, first_id + len(pages), device="cpu")
    entries[:, ANCHOR] = anchor_of(tokens[:start])
    entries[:, FIRST_TOKEN:] = pages
    return entries


@dataclasses.dataclass
class Run:
    first_id: int
    pages: list[int]
    tokens: "array[int]"
    parent: "Run | None" = None
    parent_tokens: int = 0  # how many of the parent's come before it
    warmth: int = 0

    def prefix(self) -> "array[int]":
        """Return the tokens before it."""
        parts, run = [], self
        while run.parent is not None:
            parts.append(run.parent.tokens[: run.parent_tokens])
            run = run.parent
        return array("q", b"".join(reversed(parts)))


def rooted_runs(pages: Any, entries: Any) -> list[Run]:
    """Return the runs, or their beginnings, whose whole prefix is there. A parent comes before its children."""
    page_tokens, runs = entries.shape[1] - FIRST_TOKEN, list[Run]()
    for run, parent_id, anchor in _pieces(pages, entries):
        if parent_id:
            place = bisect.bisect_right(runs, parent_id, key=lambda other: other.first_id) - 1
            if place < 0 or parent_id - runs[place].first_id >= len(runs[place].pages):
                continue
            run.parent = runs[place]
            run.parent_tokens = (parent_id - run.parent.first_id + 1) * page_tokens
        if anchor_of(run.prefix()) == anchor:
            runs.append(run)
    return runs


def warmest(runs: Sequence[Run], most_pages: int) -> list[Run]:
    """Keep so many pages, in the same order. A run is as warm as the newest one that follows it."""
    for run in reversed(runs):
        run.warmth = max(run.warmth, run.first_id)
        if run.parent is not None:
            run.parent.warmth = max(run.parent.warmth, run.warmth)
    for run in sorted(runs, key=lambda run: (-run.warmth, run.first_id)):
        page_tokens = len(run.tokens) // len(run.pages)
        run.pages, run.tokens = run.pages[:most_pages], run.tokens[: most_pages * page_tokens]
        most_pages -= len(run.pages)
    return [run for run in runs if run.pages]


def _pieces(pages: Any, entries: Any) -> list[tuple[Run, int, int]]:
    """Split the entries wherever an id is missing or a run ends. Each piece has its parent's id and its anchor."""
    import torch

    order = entries[:, ID].argsort(stable=True)
    is_distinct = entries[order, ID].diff(prepend=order.new_zeros(1)) > 0  # a move may have left a copy
    pages, entries = pages[order[is_distinct]], entries[order[is_distinct]]
    earlier = entries.roll(1, dims=0)
    follows = (entries[:, ID] == earlier[:, ID] + 1) & (entries[:, PARENT_ID] == earlier[:, ID])
    starts = torch.nonzero(~follows | (entries[:, ANCHOR] != earlier[:, ANCHOR])).flatten().tolist()
    pieces = []
    for start, stop in zip(starts, [*starts[1:], len(pages)], strict=False):
        first_id, parent_id, anchor = entries[start, :FIRST_TOKEN].tolist()
        tokens = array("q", entries[start:stop, FIRST_TOKEN:].flatten().tolist())
        pieces.append((Run(first_id, pages[start:stop].tolist(), tokens), parent_id, anchor))
    return pieces
