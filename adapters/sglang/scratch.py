"""DeepSeek-V4's attention keeps its scratch for good, and replaces it when a step needs more. The new one then lies in
the workspace, which no release could return any more."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from tidegate.adapters.memory import pools
from tidegate.adapters.patching.hooks import Hooks
from tidegate.adapters.sglang import targets


class Scratch:
    def __init__(self) -> None:
        self._streams: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # to enter each owner's

    def hooks(self) -> Hooks:
        return {targets.V4_SCRATCH: self._reserve}

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """Free the scratch between two prefill steps. It comes back at the same size, which the budget counts."""
        import torch

        owners = [owner for owner in self._streams if getattr(owner, "_buffer", None) is not None]
        sizes = [(len(owner._buffer), owner._buffer.dtype) for owner in owners]
        for owner in owners:
            owner._buffer = None
        yield
        for owner, size in zip(owners, sizes, strict=True):
            with self._streams[owner](), contextlib.suppress(torch.OutOfMemoryError):  # then the next step makes one
                owner.get(*size)

    def _reserve(self, reserve: Callable[..., Any], owner: Any, *args: Any, **kwargs: Any) -> Any:
        import torch

        with pools.lock:
            rows = reserve(owner, *args, **kwargs)
            stream = torch.get_device_module(rows.device).current_stream()
            self._streams[owner] = functools.partial(_on_stream, rows.device, stream)
            return rows


@contextlib.contextmanager
def _on_stream(device: Any, stream: Any) -> Iterator[None]:
    """The sampler's thread has chosen no device, and going back to its stream would open a context on the first GPU."""
    import torch

    with torch.accelerator.device_index(device.index), torch.get_device_module(device).stream(stream):
        yield
