"""Find the last generation's pages on all ranks, and put them into the prefix cache. Every rank does the same."""

from typing import Any

from tidegate.adapters.keeping.index import Listing
from tidegate.adapters.keeping.kept_cache import KeptCache
from tidegate.adapters.protocol.keeping import Adoption
from tidegate.adapters.sglang import builds
from tidegate.adapters.sglang.keeping import limits, prefixes
from tidegate.adapters.sglang.keeping.entries import ID, SERIAL, Texts
from tidegate.adapters.sglang.keeping.publisher import Publisher
from tidegate.adapters.sglang.keeping.tree import Tree


def adopt(kept: KeptCache, scheduler: Any, publisher: Publisher | None = None) -> Publisher | None:
    """Call this before the first step. Return what is to publish this generation's pages, unless none are kept.

    A standby calls it again when it takes over, with the publisher that the first call has returned.
    """
    listing = kept.find()
    answers = builds.on_all_ranks(scheduler, (kept.why_not, listing is not None))
    problem = next((why_not for why_not, _ in answers if why_not), "")
    problem = problem or limits.tree_problem(scheduler.tree_cache, kept.side)
    if listing is not None and all(has_listing for _, has_listing in answers) and not problem:
        last_serial = _adopt_pages(kept, scheduler, _common(scheduler, listing))
    else:
        last_serial = 0
        kept.adopt_side([])
        kept.adopt([], [], [], Adoption())
    if problem:
        kept.give_up(problem)
        return None
    publisher = publisher or Publisher(kept, scheduler)
    publisher.next_serial = last_serial + 1
    return publisher


def _adopt_pages(kept: KeptCache, scheduler: Any, listing: Listing) -> int:
    """Return the highest serial."""
    tree, newest = Tree(scheduler), prefixes.Newest(listing.entries)
    entries, blocks = listing.entries.index_select(0, newest.rows), listing.blocks[newest.rows]
    side_blocks, changed_blocks = blocks.new_zeros(len(entries)), len(listing.changed)
    last_serial = _last_serial(listing)
    if tree.side:
        side = _common(scheduler, kept.find_side())
        fits = side.blocks < tree.side_blocks
        side_blocks = prefixes.side_blocks_of(entries, side.blocks[fits], side.entries[fits])
        changed_blocks, last_serial = changed_blocks + len(side.changed), max(last_serial, _last_serial(side))
    chosen = prefixes.choose(prefixes.last_runs(entries, newest), tree.pages - 1, side_blocks if tree.side else None)
    rows = prefixes.own_rows(chosen)
    pages, sources, holes = _move_within(blocks[rows], tree.pages)
    side_blocks = side_blocks[rows]
    kept_of_side = side_blocks[side_blocks > 0]
    tree.take(pages, kept_of_side)
    _insert(tree, chosen, Texts(entries, tree.lookahead), pages, side_blocks)
    kept.adopt_side(kept_of_side)
    kept.adopt(pages, sources, holes, Adoption(tree.used_tokens, changed_blocks))
    return last_serial


def _insert(tree: Tree, chosen: list[prefixes.Prefix], texts: Texts, pages: Any, side_blocks: Any) -> None:
    """The slots go to the device at once, since each upload would wait for it."""
    slots, start, size = tree.slots_of(pages), 0, tree.page_tokens
    for prefix in chosen:
        stop = start + prefixes.pages_in(prefix.own_spans)
        tree.insert(texts.of(prefix.spans), slots[start * size : stop * size], side_blocks[start:stop])
        start = stop


def _last_serial(listing: Listing) -> int:
    return int(listing.entries[:, SERIAL].max()) if len(listing.entries) else 0


def _common(scheduler: Any, listing: Listing) -> Listing:
    """Keep the blocks that have the same entry on every rank. An id and a serial stand for one."""
    import torch

    if scheduler.tp_group.world_size == 1 and 0 not in listing.blocks[:1]:
        return listing
    names = listing.entries[:, [ID, SERIAL]]
    is_common, changed = listing.blocks > 0, [listing.changed]
    for blocks, their_names, their_changed in builds.on_all_ranks(scheduler, (listing.blocks, names, listing.changed)):
        by_block = names.new_zeros(1 + max([0, *blocks[-1:].tolist(), *listing.blocks[-1:].tolist()]), 2)
        by_block[blocks] = their_names
        is_common &= (by_block[listing.blocks] == names).all(dim=1)
        changed.append(their_changed)
    return Listing(listing.blocks[is_common], listing.entries[is_common], torch.cat(changed).unique())


def _move_within(pages: Any, count: int) -> tuple[Any, list[int], list[int]]:
    """Renumber the pages beyond so many. Return all pages, and where from and where to those are moved."""
    import torch

    is_beyond = pages >= count
    is_hole = torch.ones(count, dtype=torch.bool, device="cpu").index_fill_(0, pages[~is_beyond], False)
    is_hole[0] = False  # it is for padding
    sources = pages[is_beyond]
    holes = is_hole.nonzero().flatten()[: len(sources)]
    return pages.masked_scatter(is_beyond, holes), sources.tolist(), holes.tolist()
