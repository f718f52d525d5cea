"""SGLang's allocator as a pool that can be resized. Pages beyond the new size are moved, even those in use."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator
from typing import Any, Protocol

from tidegate.adapters.protocol.messages import Knobs
from tidegate.adapters.rank import Rank
from tidegate.adapters.resizing.resizer import HEADWAY_TOKENS, Confined, Resizer
from tidegate.adapters.sglang import builds, targets

BATCH_SLOTS = 1 << 18  # each takes about 40 bytes while it is renumbered


class Disk(Protocol):
    def paused(self) -> contextlib.AbstractContextManager[object]: ...

    def let_go_of_stores(self) -> None: ...


def resizer(rank: Rank, scheduler: Any, knobs: Knobs, disk: Disk | None = None) -> Resizer:
    def on_ranks(method: str, *arguments: object) -> list[Any]:
        with disk.paused() if disk else contextlib.nullcontext():  # no copy runs while memory is mapped
            answer = getattr(rank.cache, method)(*arguments)
        return builds.on_all_ranks(scheduler, answer)

    def before_shrink() -> None:
        if disk:
            disk.let_go_of_stores()
        rank.meter.synchronize()

    page_tokens = scheduler.token_to_kv_pool_allocator.page_size
    pages = Pages(scheduler, before_shrink)
    pages.warm_up()
    return Resizer(pages, on_ranks, lambda tokens: tokens // page_tokens + 1, knobs)


class Pages:
    """A block is a page. Page 0 is for padding, and is never handed out."""

    def __init__(self, scheduler: Any, synchronize: Callable[[], None]) -> None:
        self._scheduler = scheduler
        self._tree = scheduler.tree_cache
        self._synchronize = synchronize
        whole = scheduler.token_to_kv_pool_allocator
        self._allocator = getattr(whole, "full_attn_allocator", whole)
        self._windowed = whole if whole is not self._allocator else None
        self._page_tokens: int = self._allocator.page_size

    def warm_up(self) -> None:
        """Renumber page 0 as 0. A GPU loads a kernel on its first use, which would double the first pause."""
        import torch

        padding = self._allocator.free_pages.new_zeros(1)
        self._renumber(padding, padding, [padding.repeat(2), padding.to(torch.int32)])

    def needed_blocks(self) -> int:
        if not (running := self._running()):
            return 0
        tokens: int = self._allocator.size - self._allocator.available_size() - self._tree.full_evictable_size()
        for request in running:
            output_tokens = request.sampling_params.max_new_tokens
            if request.resumable_by_reprefill:  # or SGLang would abort it when the cache is full
                output_tokens = min(output_tokens, len(request.output_ids) + HEADWAY_TOKENS)
            tokens += max(0, len(request.origin_input_ids) + output_tokens - request.kv.kv_allocated_len)
        return tokens // self._page_tokens + 2 * len(running) + 1

    def confine(self, blocks: int) -> Confined:
        import torch

        allocator = self._allocator
        before = self.blocks
        if blocks == before:
            return Confined(before)
        if any(request.beam_group is not None for request in self._running()):  # beams note slots elsewhere
            return Confined(before)
        self._synchronize()  # the last step may still read the tables
        if (short_tokens := (before - blocks) * self._page_tokens - allocator.available_size()) > 0:
            self._tree.evict(targets.EVICTION.call(num_tokens=short_tokens))
        allocator.merge_and_sort_free()
        free = allocator.free_pages
        cached = list(self._cached_slots())
        known_tokens = self._tree.full_evictable_size() + self._tree.full_protected_size()
        locked_elsewhere = sum(slots.numel() for slots in cached) < known_tokens
        if locked_elsewhere or len(free) < before - blocks:
            return Confined(before)
        in_use = torch.ones(before, dtype=torch.bool, device=free.device).index_fill_(0, free, False)
        sources = in_use[blocks:].nonzero().flatten() + blocks
        kept = free[free < blocks]
        holes = kept[: len(sources)]
        if len(sources) and not self._renumber(sources, holes, [*cached, *self._running_slots()]):
            return Confined(before)
        allocator.free_pages = kept[len(sources) :]
        self._set_size(blocks)
        return Confined(blocks, (), sources.tolist(), holes.tolist())

    def extend(self, blocks: int) -> Confined:
        import torch

        free = self._allocator.free_pages
        self._allocator.free_pages = torch.cat((free, torch.arange(self.blocks, blocks, device=free.device)))
        self._set_size(blocks)
        return Confined(blocks)

    def free_blocks(self) -> list[int]:
        self._allocator.merge_and_sort_free()
        return list(self._allocator.free_pages.tolist())

    def branch_of(self, node: Any) -> Any:
        """Return the prefix cache's node below the root that leads to this one, or None for the root itself."""
        core, branch = self._tree.tree_core, None
        while node is not None and not core.is_root(node):
            branch, node = node, core.get_parent_node_id(node)
        return branch

    def evict_branches(self, branches: Collection[Any]) -> None:
        """Evict all that begins with those nodes. The walk comes to a parent once its last child is gone."""
        tree, component, evicted = self._tree, targets.TOKEN_COMPONENT.load(), collections.defaultdict[Any, int](int)
        if tree.disable:
            return
        tree.tree_core.evict_device_start(component, self._allocator.size)
        while (leaf := tree._evict_device_next_node(component, evicted)[0]) is not None:
            if self.branch_of(leaf) in branches:
                tree._evict_device_leaf(leaf, evicted)
        tree.tree_core.evict_device_end(component)

    @property
    def blocks(self) -> int:
        return int(self._allocator.size) // self._page_tokens + 1

    def _renumber(self, sources: Any, holes: Any, tables: list[Any]) -> bool:
        """Changes nothing, and returns false, if a page is in use and in none of the tables."""
        import torch

        size = self._page_tokens
        places = torch.arange(self.blocks, device=sources.device)
        listed = torch.zeros_like(places, dtype=torch.bool)
        for batch in (batches := _in_batches(tables)):
            listed[torch.cat(batch) // size] = True
        if not listed[sources].all():
            return False
        places[sources] = holes
        for batch in batches:
            slots = torch.cat(batch)
            moved = (places[slots // size] * size + slots % size).to(slots.dtype)
            torch.split_with_sizes_copy(moved, [table.numel() for table in batch], out=batch)
        if self._windowed is not None:
            window_slots = self._windowed.full_to_swa_index_mapping[:-1].view(-1, size)
            moved = window_slots[sources]
            window_slots[sources] = 0
            window_slots[holes] = moved
        return True

    def _set_size(self, blocks: int) -> None:
        """Tell SGLang the size, which it also uses for a flush, its metrics and its check for leaks."""
        tokens = (blocks - 1) * self._page_tokens
        storage = self._scheduler.pool_stats_observer.storage
        self._allocator.size = tokens
        self._allocator.num_pages = blocks - 1
        self._scheduler.max_total_num_tokens = tokens
        sizes = {"token_capacity": tokens}
        if self._windowed is not None:
            self._windowed._size_full = self._scheduler.full_tokens_per_layer = sizes["full_tokens_per_layer"] = tokens
        shape = storage._shape
        storage.bind_shape(type(shape)(has_window=shape.has_window, has_state=shape.has_state, **sizes))

    def _requests(self) -> Iterator[Any]:
        return (request for requests in self._scheduler.request_lists().values() for request in requests)

    def _running(self) -> list[Any]:
        return [request for request in self._requests() if request.kv.holds_kv]

    def _running_slots(self) -> Iterator[Any]:
        """Views of the table's rows. What a row has beyond its request's end is left from earlier ones."""
        table = self._scheduler.req_to_token_pool
        most_slots = self.blocks * self._page_tokens
        for row in set(range(1, table.size + 1)).difference(table.free_slots):
            yield table.req_to_token[row].clamp_(max=most_slots - 1)

    def _cached_slots(self) -> Iterator[Any]:
        """Yield the tree's tensors. It lists no nodes, but each is above a leaf that it would evict, or a request's."""
        core = self._tree.tree_core
        component = targets.TOKEN_COMPONENT.load()
        nodes = [request.last_node for request in self._running()]
        core.evict_device_start(component, self._allocator.size)
        while (leaf := core.evict_device_next_node(component, collections.defaultdict(int)).node_id) is not None:
            nodes.append(leaf)
        core.evict_device_end(component)
        seen = {None}
        for node in nodes:
            while node not in seen and not core.is_root(node):
                seen.add(node)
                yield core.get_component_device_value(node, component)
                node = core.get_parent_node_id(node)


def _in_batches(tables: list[Any]) -> list[list[Any]]:
    """Batch the tables. A prefix cache has thousands, and a few calls for each would stop decoding for long."""
    batches = collections.defaultdict(list)
    ends = itertools.accumulate(table.numel() for table in tables)
    for table, end in zip(tables, ends, strict=True):
        batches[table.dtype, end // BATCH_SLOTS].append(table)
    return [*batches.values()]
