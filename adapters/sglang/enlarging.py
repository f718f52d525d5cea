"""Have SGLang make its pools in a backing, with rows for the largest size."""

import functools
import math
from collections.abc import Callable
from typing import Any

from tidegate.adapters.keeping.kept_cache import KeptCache
from tidegate.adapters.patching.hooks import Hooks, Target
from tidegate.adapters.resizing.backing import Backing, Segment
from tidegate.adapters.sglang import targets
from tidegate.adapters.sglang.keeping.tree import STATES, WINDOWS
from tidegate.adapters.sglang.pool_shape import GIB


class Pools:
    """A pool of windows or states keeps its size. So it gets a side of the backing only with `kept`."""

    def __init__(self, kept: KeptCache | None, backing: Backing, kv_tokens: int, page_tokens: int) -> None:
        self._kept = kept
        self.backing, self.kv_tokens, self.page_tokens = backing, kv_tokens, page_tokens
        self.enlarged: list[Any] = []

    def hooks(self) -> Hooks:
        plain = [*targets.NEW_POOLS, *filter(Target.exists, [targets.SPARSE_POOL])]
        hooks: Hooks = {target: functools.partial(self._tokens, target) for target in plain}
        return hooks if self._kept is None else {**hooks, targets.STATE_POOL: self._states}

    def side(self, name: str, blocks: int) -> Backing | None:
        """A draft model's pool shares the side of the target's, if it has the same blocks."""
        if self._kept is None:
            return None
        if self.backing.side is None:
            self._kept.add_side(self.backing, name, blocks)
        side = self.backing.side
        return side.backing if side and (side.name, side.blocks) == (name, blocks) else None

    def _tokens(
        self, target: Target, init: Callable[..., None], pool: Any, size: int, *args: Any, **kwargs: Any
    ) -> None:
        backing = None
        if targets.is_own_class(target, pool) and kwargs.get("allocation_label") == "SWA":
            backing = self.side(WINDOWS, size // self.page_tokens + 1)
        elif targets.is_own_class(target, pool) and size == self.kv_tokens:
            backing = self.backing
        if backing is None:
            init(pool, size, *args, **kwargs)
            return
        pages, others_bytes = backing.most_blocks, backing.block_bytes

        def segments_of(tensor: Any) -> list[Segment]:
            # Three dimensions are by token or by request, and there may be as many requests as pages.
            lengths = [pages * self.page_tokens, *([] if tensor.ndim == 3 else [pages])]
            axes = [axis for axis, length in enumerate(tensor.shape) if length in lengths]
            return _segments(tensor, axes[0], pages) if axes else []

        most_tokens = (pages - 1) * self.page_tokens
        with backing.in_place_of_zeros(segments_of):
            init(pool, most_tokens, *args, **kwargs)
        if (backing.block_bytes - others_bytes) * pages < pool.mem_usage * GIB:
            raise NotImplementedError(f"this build does not allocate all of a {type(pool).__name__} as zeros by token")
        pool.mem_usage *= size / most_tokens
        self.enlarged.append(pool)

    def _states(self, init: Callable[..., None], pool: Any, *, size: int, **kwargs: Any) -> None:
        is_plain = targets.is_own_class(targets.STATE_POOL, pool) and not kwargs.get("envelope_layout")
        if not is_plain or (backing := self.side(STATES, size + 1)) is None:
            init(pool, size=size, **kwargs)
            return
        slots = backing.most_blocks
        with backing.in_place_of_zeros(lambda new: _segments(new, 1, slots) if new.shape[1:2] == (slots,) else []):
            init(pool, size=slots - 1, **kwargs)
        pool.size, pool.mem_usage = size, pool.mem_usage * size / slots
        addresses = {tensor.data_ptr() for tensor, _ in backing.tensors}
        states = [*pool.mamba_cache.conv, pool.mamba_cache.temporal]
        if all(state.data_ptr() in addresses for state in states if state.nbytes):
            self.enlarged.append(pool)


def _segments(tensor: Any, axis: int, blocks: int) -> list[Segment]:
    """Return a segment for each index of the axes before the one that has the blocks."""
    count = math.prod(tensor.shape[:axis]) if tensor.nbytes else 0
    return [Segment(n * tensor.nbytes // count, tensor.nbytes // count // blocks) for n in range(count)]
