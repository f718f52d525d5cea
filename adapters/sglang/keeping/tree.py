"""SGLang's prefix cache and its allocators, as the kept cache reads and fills them.

Beside its pages the tree may have one *side*: the pages of a sliding window, or a hybrid's states.
"""

from array import array
from collections.abc import Iterator
from typing import Any, NamedTuple

from tidegate.adapters.resizing.spans import spans_of
from tidegate.adapters.sglang import targets

WINDOWS, STATES = "SWA", "MAMBA"  # as SGLang names these parts of its tree


def sides_of(tree: Any) -> list[Any]:
    kinds = (component.component_type for component in tree._components_tuple)
    return [kind for kind in kinds if kind != targets.TOKEN_COMPONENT.load()]


class Cached(NamedTuple):
    """Pages of some tokens, or blocks of the side."""

    blocks: Any  # on the device
    first_page: int  # the place in the prefix that the first of them has. The others follow it.


class Tree:
    def __init__(self, scheduler: Any) -> None:
        self._cache, self._table = scheduler.tree_cache, scheduler.req_to_token_pool
        self._whole_allocator = whole = scheduler.token_to_kv_pool_allocator
        self._allocator = getattr(whole, "full_attn_allocator", whole)
        self._side_kind = next(iter(sides_of(self._cache)), None)
        self.side: str = "" if self._side_kind is None else self._side_kind.name
        self.page_tokens: int = whole.page_size
        self.lookahead = int(self._cache.tree_core.is_eagle)  # its keys then go on for a token after their pages

    @property
    def pages(self) -> int:
        """Page 0 counts too, which is for padding."""
        return int(self._allocator.size) // self.page_tokens + 1

    @property
    def side_blocks(self) -> int:
        if self.side == STATES:
            return int(self._table.mamba_allocator.size) + 1
        return int(self._whole_allocator.size_swa) // self.page_tokens + 1

    @property
    def used_tokens(self) -> int:
        return int(self._allocator.size - self._allocator.available_size())

    def taken_by(self, insertion: Any, result: Any) -> Iterator[tuple[bool, int, int]]:
        """Yield where the tree has taken a request's own blocks: whether of the side, the first token, and the end.

        Where a window had been evicted, it takes the pages too in place of those that it had.
        """
        for kind, spans in (result.adopted_ranges or {}).items():
            if kind == targets.TOKEN_COMPONENT.load() or self.side == WINDOWS:
                yield from ((kind == self._side_kind, start, end) for start, end in spans)
        if self.side == STATES and not result.mamba_exist:
            yield True, len(insertion.key) - self.page_tokens, len(insertion.key)

    def look_up(self, tokens: "array[int]", start: int, of_side: bool) -> Cached | None:
        """Return what the tree still has from that token on. Of a window, that is its last stretch."""
        import torch

        match = self._cache.match_prefix(targets.LOOK_UP.load()(self._key(tokens)))
        size, core = self.page_tokens, self._cache.tree_core
        kind = self._side_kind if of_side else targets.TOKEN_COMPONENT.load()
        node, end, parts = match.last_visited_node_id, match.full_kv_hit_length, list[Any]()
        while end > start and (value := core.get_component_device_value(node, kind)) is not None:
            if of_side and self.side == STATES:
                return Cached(value.long(), start // size)
            parts.append(value[max(0, start - (end - len(value))) :: size])
            node, end = core.get_parent_node_id(node), end - len(value)
        return Cached(torch.cat(parts[::-1]).long() // size, max(start, end) // size) if parts else None

    def of_request(self, request: Any, start: int, end: int) -> Cached:
        """Return a running request's pages, which the tree gets only when it ends."""
        slots = self._table.req_to_token[request.kv.req_pool_idx, start : end : self.page_tokens]
        return Cached(slots.long() // self.page_tokens, start // self.page_tokens)

    def take(self, pages: Any, side_blocks: Any) -> None:
        """Take those from the allocators."""
        self._take_pages(self._allocator, pages)
        if self.side == WINDOWS:
            self._take_pages(self._whole_allocator.swa_attn_allocator, side_blocks)
        elif self.side == STATES:
            states = self._table.mamba_allocator
            states.free_slots = _without(states.free_slots, side_blocks)

    def insert(self, tokens: "array[int]", own_slots: Any, side_blocks: Any) -> None:
        """Add a prefix, of which the tree lacks only those last slots. A page with no block of the side has a 0."""
        import torch

        size = self.page_tokens
        own_start = shared_tokens = len(tokens) - self.lookahead - len(own_slots)
        slots = torch.constant_pad_nd(own_slots, (own_start, 0))  # it reads none of those that it has
        for pages in self._steps(side_blocks):
            start, end = own_start + pages.start * size, own_start + pages.stop * size
            insertion = targets.INSERTION.call(
                key=self._key(tokens[: end + self.lookahead]),
                value=slots[:end],
                prev_prefix_len=shared_tokens,
                inserted_len=shared_tokens,
            )
            if self.side == STATES:
                insertion.mamba_value = side_blocks[pages.start : pages.stop].to(slots.device, copy=True)
            elif self.side == WINDOWS:
                window_slots = self.slots_of(side_blocks[pages.start : pages.stop])
                self._whole_allocator.set_full_to_swa_mapping(slots[start:end], window_slots)
                insertion.set_evicted_seqlen(self._side_kind, start)
            self._cache.insert(insertion)
            shared_tokens = end

    def slots_of(self, pages: Any) -> Any:
        """Return their tokens' slots, on the device."""
        import torch

        slots = pages[:, None] * self.page_tokens + torch.arange(self.page_tokens, device="cpu")
        return slots.flatten().to(self._allocator.free_pages.device)

    def _steps(self, side_blocks: Any) -> list[range]:
        """An insertion takes one state, or one stretch of a window, at its end. Return the pages that each is for."""
        if not self.side:
            return [range(len(side_blocks))]
        places = side_blocks.nonzero().flatten().tolist()
        if self.side == STATES:
            return [range(place, place + 1) for place in places]
        return spans_of(0, places)

    def _key(self, tokens: "array[int]") -> Any:
        return targets.TREE_KEY.load()(tokens, is_bigram=bool(self.lookahead))

    def _take_pages(self, allocator: Any, pages: Any) -> None:
        allocator.merge_and_sort_free()
        allocator.free_pages = _without(allocator.free_pages, pages)


def _without(free: Any, taken: Any) -> Any:
    import torch

    blocks = 1 + int(torch.cat([free, taken.to(free), free.new_zeros(1)]).max())
    is_left = free.new_ones(blocks, dtype=torch.bool).index_fill_(0, taken.to(free.device), False)
    left = free[is_left[free]]
    if len(free) - len(left) != len(taken):
        raise RuntimeError("a block of the kept cache is in use before the first step")
    return left
