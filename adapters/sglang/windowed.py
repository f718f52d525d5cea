"""Pools for the largest size, for models with sliding windows. The window's own pool keeps its size."""

import functools
from collections.abc import Callable
from typing import Any

from tidegate.adapters.patching.hooks import Hooks, hooked
from tidegate.adapters.resizing.backing import Segment
from tidegate.adapters.sglang import targets
from tidegate.adapters.sglang.enlarging import Pools
from tidegate.adapters.sglang.keeping.tree import WINDOWS

MOST_GROWTH = 2  # the map from slots to the window's has an entry for each token of the largest size


class WindowedPools:
    def __init__(self, pools: Pools) -> None:
        self._pools, self._backing = pools, pools.backing
        self._kv_tokens, self._page_tokens = pools.kv_tokens, pools.page_tokens
        self._most_tokens = (pools.backing.most_blocks - 1) * pools.page_tokens
        self._is_compressed = False  # the part that is being made

    def hooks(self) -> Hooks:
        hooks: Hooks = {targets.WINDOW_ALLOCATOR: self._allocator, targets.V4_POOL: self._v4_pool}
        return {target: hook for target, hook in hooks.items() if target.exists()}

    def _allocator(self, init: Callable[..., None], allocator: Any, size: int, *args: Any, **kwargs: Any) -> None:
        init(allocator, self._most_tokens, *args, **kwargs)
        full = allocator.full_attn_allocator
        allocator._size_full = size
        full.size = size
        full.num_pages = size // self._page_tokens
        full.clear()

    def _v4_pool(self, init: Callable[..., None], pool: Any, **sizes: Any) -> None:
        """Each compressed pool has a slot for every so many tokens, and its pages line up with the allocator's."""
        known = targets.is_own_class(targets.V4_POOL, pool)
        if not known or (sizes["full_size"], sizes["page_size"]) != (self._kv_tokens, self._page_tokens):
            init(pool, **sizes)
            return
        sizes |= {name: sizes[name] * self._most_tokens // self._kv_tokens for name in targets.V4_SIZES}
        parts = dict.fromkeys(targets.V4_PARTS, functools.partial(self._part, sizes["swa_size"]))
        with hooked({targets.V4_COMPRESSED: self._compressed_pools, **parts}):
            init(pool, **sizes)
        if not pool._unified_kv:
            self._pools.enlarged.append(pool)

    def _compressed_pools(self, init: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._is_compressed = True
        init(*args, **kwargs)
        self._is_compressed = False

    def _part(
        self, window_tokens: int, init: Callable[..., None], part: Any, size: int, *args: Any, **kwargs: Any
    ) -> None:
        if self._is_compressed:
            self._compressed(init, part, size, *args, **kwargs)
        elif size == window_tokens and (side := self._pools.side(WINDOWS, size // self._page_tokens + 1)):
            pages, others = side.most_blocks, len(side.tensors)
            with side.in_place_of_zeros(lambda new: () if len(new) % pages else [Segment(0, new.nbytes // pages)]):
                init(part, (pages - 1) * self._page_tokens, *args, **kwargs)
            if len(side.tensors) - others == len(part.kv_buffer):
                self._pools.enlarged.append(part)
        else:
            init(part, size, *args, **kwargs)

    def _compressed(
        self, init: Callable[..., None], part: Any, size: int, page_size: int, *args: Any, **kwargs: Any
    ) -> None:
        def segments_of(tensor: Any) -> list[Segment]:
            rows, rest = divmod(self._page_tokens // round(self._most_tokens / size), page_size)
            if rest:
                raise NotImplementedError(f"a page of {type(part).__name__} has slots of two pages of tokens")
            return [Segment(0, rows * tensor.nbytes // len(tensor))]

        with self._backing.in_place_of_zeros(lambda tensor: segments_of(tensor) if size and tensor.nbytes else ()):
            init(part, size, page_size, *args, **kwargs)
