"""The budget for a tile of logits, in each of SGLang's DeepSeek indexers."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from tidegate.adapters.patching.hooks import Hooks
from tidegate.adapters.sglang import targets

LOGIT_BYTES = 4


class LogitsBudget:
    def __init__(self) -> None:
        self._bytes: int | None = None
        self._filling = False

    @property
    def size_bytes(self) -> int | None:
        return self._bytes

    @property
    def filling(self) -> bool:
        return self._filling

    def set(self, size_bytes: int) -> None:
        self._bytes = size_bytes

    @contextlib.contextmanager
    def lowered(self, size_bytes: int) -> Iterator[None]:
        """For one call, whose other scratch takes the rest."""
        before, self._bytes = self._bytes, size_bytes
        try:
            yield
        finally:
            self._bytes = before

    @contextlib.contextmanager
    def filled(self) -> Iterator[None]:
        """For the probe. SGLang rounds a tile down to whole waves of the GPU, so its size is a sawtooth in the prefix,
        and any one shape may show only half of what its neighbour takes."""
        self._filling = True
        try:
            yield
        finally:
            self._filling = False

    def hooks(self) -> Hooks:
        return {
            targets.V41_LOGITS: self._v41,
            targets.V41_TILE_ROWS: self._tile_rows,
            targets.DSA_LOGITS: lambda own, *args, **kwargs: self._bytes or own(*args, **kwargs),
            targets.SHARED_LOGITS: self._outside_graphs,
        }

    def _v41(self, own: Callable[..., int], default: int) -> int:
        """Its plain-torch path needs three times its tile, and so passes a smaller default."""
        return own(default) if self._bytes is None else self._bytes * own(default) // targets.V41_DEFAULT_BYTES

    def _tile_rows(self, own: Callable[..., int], rows: int, width: int, *, heads: int, budget_bytes: int) -> int:
        rounded = own(rows, width, heads=heads, budget_bytes=budget_bytes)
        if not self._filling:
            return rounded
        step = own(rows + 128, width, heads=heads, budget_bytes=1)  # the kernel's alignment
        return max(rounded, min(rows, budget_bytes // (LOGIT_BYTES * width) // step * step))

    def _outside_graphs(self, own: Callable[..., int], **kwargs: Any) -> int:
        """A captured graph is replayed with the tiles that it was captured with."""
        return self._bytes if self._bytes and kwargs.get("allow_sync") else own(**kwargs)
