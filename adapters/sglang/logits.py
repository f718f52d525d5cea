"""The budget for a tile of logits, in each of SGLang's DeepSeek indexers."""

from collections.abc import Callable
from typing import Any

from tidegate.adapters.hooks import Hooks
from tidegate.adapters.sglang import targets


class LogitsBudget:
    def __init__(self) -> None:
        self._bytes: int | None = None

    def set(self, size_bytes: int) -> None:
        self._bytes = size_bytes

    def hooks(self) -> Hooks:
        return {
            targets.V41_LOGITS: self._v41,
            targets.DSA_LOGITS: lambda own, *args, **kwargs: self._bytes or own(*args, **kwargs),
            targets.SHARED_LOGITS: self._outside_graphs,
        }

    def _v41(self, own: Callable[..., int], default: int) -> int:
        """Its plain-torch path needs three times its tile, and so passes a smaller default."""
        return own(default) if self._bytes is None else self._bytes * own(default) // targets.V41_DEFAULT_BYTES

    def _outside_graphs(self, own: Callable[..., int], **kwargs: Any) -> int:
        """A captured graph is replayed with the tiles that it was captured with."""
        return self._bytes if self._bytes and kwargs.get("allow_sync") else own(**kwargs)
