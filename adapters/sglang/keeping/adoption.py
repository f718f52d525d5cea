"""Find the last generation's pages on all ranks, and put them into the prefix cache. Every rank does the same."""

import itertools
from collections.abc import Sequence
from typing import Any

from tidegate.adapters.keeping.index import ID, PARENT_ID, Listing
from tidegate.adapters.keeping.kept_cache import KeptCache
from tidegate.adapters.protocol.keeping import Adoption
from tidegate.adapters.sglang import targets
from tidegate.adapters.sglang.keeping import limits, runs
from tidegate.adapters.sglang.keeping.publisher import Publisher
from tidegate.adapters.sglang.keeping.runs import Run


def adopt(kept: KeptCache, scheduler: Any, publisher: Publisher | None = None) -> Publisher | None:
    """Call this before the first step. Return what is to publish this generation's pages, unless none are kept.

    A standby calls it again when it takes over, with the publisher that the first call has returned.
    """
    listing = kept.find()
    answers = _on_all_ranks(scheduler, (kept.why_not, listing is not None))
    problem = next((why_not for why_not, _ in answers if why_not), limits.tree_problem(scheduler.tree_cache))
    allocator = scheduler.token_to_kv_pool_allocator
    pages, found, changed_pages = allocator.size // allocator.page_size + 1, list[Run](), 0
    if listing is not None and all(has_listing for _, has_listing in answers) and not problem:
        listing = _common(scheduler, listing)
        found, changed_pages = (
            runs.warmest(runs.rooted_runs(listing.blocks, listing.entries), pages - 1),
            len(listing.changed),
        )
    moves = _move_within(found, pages)
    kept_pages = [page for run in found for page in run.pages]
    if found:
        _insert(scheduler, found, kept_pages)
    outcome = Adoption(scheduler.tree_cache.full_evictable_size(), changed_pages)
    kept.adopt(kept_pages, list(moves), list(moves.values()), outcome)
    if problem:
        kept.give_up(problem)
        return None
    publisher = publisher or Publisher(kept, scheduler)
    publisher.next_id = max((run.first_id + len(run.pages) for run in found), default=1)
    return publisher


def _on_all_ranks(scheduler: Any, answer: Any) -> list[Any]:
    import torch

    answers = [answer] * scheduler.tp_group.world_size
    if len(answers) > 1:
        torch.distributed.all_gather_object(answers, answer, group=scheduler.tp_cpu_group)
    return answers


def _common(scheduler: Any, listing: Listing) -> Listing:
    """Keep the pages that have the same ids on every rank. An id stands for one entry."""
    import torch

    links = listing.entries[:, [ID, PARENT_ID]]
    is_common, changed = torch.ones(len(links), dtype=torch.bool, device="cpu"), [listing.changed]
    for pages, their_links, their_changed in _on_all_ranks(scheduler, (listing.blocks, links, listing.changed)):
        by_page = links.new_zeros(1 + max([0, *pages[-1:].tolist(), *listing.blocks[-1:].tolist()]), 2)
        by_page[pages] = their_links
        is_common &= (by_page[listing.blocks] == links).all(dim=1)
        changed.append(their_changed)
    return Listing(listing.blocks[is_common], listing.entries[is_common], torch.cat(changed).unique())


def _move_within(found: Sequence[Run], pages: int) -> dict[int, int]:
    """Renumber the pages beyond so many, and return where each goes. Page 0 is for padding."""
    taken = {page for run in found for page in run.pages}
    holes = itertools.filterfalse(taken.__contains__, range(1, pages))
    moves = dict(zip(sorted(page for page in taken if page >= pages), holes, strict=False))
    for run in found:
        run.pages = [moves.get(page, page) for page in run.pages]
    return moves


def _insert(scheduler: Any, found: Sequence[Run], kept_pages: Sequence[int]) -> None:
    """The oldest go in first, and so are the coldest. Where two have the same tokens, SGLang frees the second's."""
    import torch

    allocator = scheduler.token_to_kv_pool_allocator
    allocator.merge_and_sort_free()
    free = allocator.free_pages
    allocator.free_pages = free[~torch.isin(free, free.new_tensor(kept_pages))]
    if len(free) - len(allocator.free_pages) != len(kept_pages):
        raise RuntimeError("a page of the kept cache is in use before the first step")
    offsets = torch.arange(allocator.page_size, device=free.device)
    for run in found:
        prefix = run.prefix()
        slots = (offsets.new_tensor(run.pages)[:, None] * allocator.page_size + offsets).flatten()
        insertion = targets.INSERTION.call(
            key=targets.TREE_KEY.load()(prefix + run.tokens),
            value=torch.cat([slots.new_zeros(len(prefix)), slots]),  # it reads none of those that it has already
            prev_prefix_len=len(prefix),
            inserted_len=len(prefix),
        )
        scheduler.tree_cache.insert(insertion)
