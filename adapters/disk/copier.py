"""Copy blocks between a KV cache and buffers on the host, beside the engine's steps."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tidegate.adapters.disk import block_file

LEAST_BUFFER_BYTES = 8 << 20
_WORD_BYTES = 8  # PyTorch indexes element by element, so wide elements are faster


class Group(NamedTuple):
    """The layers that share a table of blocks."""

    pages: Sequence[Any]  # tensors of bytes, each with a row for every block
    number_type: Any = None  # PyTorch's type, if all of a block's bytes are floats of one type


def buffer_bytes(block_bytes: int) -> int:
    return max(LEAST_BUFFER_BYTES, block_file.size_bytes(block_bytes))


class Copier:
    """A buffer has one slot of a file's size for each block. Only one thread may copy at a time."""

    def __init__(self, groups: Sequence[Group]) -> None:
        import torch

        self._groups = groups
        self.block_bytes = [sum(int(page.shape[1]) for page in group.pages) for group in groups]
        self.buffer_bytes = buffer_bytes(max(self.block_bytes))
        self._device = groups[0].pages[0].device
        self._stream = self._on_device = None
        if self._device.type == "cuda":
            self._stream = torch.cuda.Stream(self._device)
            self._on_device = torch.empty(self.buffer_bytes, dtype=torch.int8, device=self._device)
        pages = [page for group in groups for page in group.pages]
        sizes = (size for page in pages for size in (page.shape[1], page.stride(0), page.storage_offset()))
        self._word = torch.int8 if any(size % _WORD_BYTES for size in sizes) else torch.int64
        self._pages = [[page.view(self._word) for page in group.pages] for group in groups]

    def mark(self) -> Callable[[], None]:
        """Return a function that waits for the steps launched so far. Call this on the thread that launches them."""
        import torch

        if self._stream is None:
            return lambda: None
        event = torch.cuda.Event(blocking=True)
        event.record(torch.cuda.current_stream(self._device))
        wait: Callable[[], None] = event.synchronize
        return wait

    def copy_out(self, group: int, blocks: Sequence[int], buffer: memoryview) -> bool:
        """Copy those blocks into the buffer, and return whether they are free of NaN as far as that can be seen."""
        import torch

        with self._staged(group, blocks, buffer) as (on_host, slots, indices):
            for page, columns in self._columns(group, slots):
                torch.index_select(page, 0, indices, out=columns)
            on_host.copy_(slots)
            number_type = self._groups[group].number_type
            return number_type is None or not slots[:, : self.block_bytes[group]].view(number_type).amax().isnan()

    def copy_in(self, group: int, blocks: Sequence[int], buffer: memoryview) -> None:
        with self._staged(group, blocks, buffer) as (on_host, slots, indices):
            slots.copy_(on_host)
            for page, columns in self._columns(group, slots):
                page.index_copy_(0, indices, columns)

    @contextlib.contextmanager
    def _staged(self, group: int, blocks: Sequence[int], buffer: memoryview) -> Iterator[tuple[Any, Any, Any]]:
        """Yield the slots on the host, the slots on the cache's device, and the blocks. On a CPU, the slots are one."""
        import torch

        size_bytes = len(blocks) * block_file.size_bytes(self.block_bytes[group])
        on_stream = contextlib.nullcontext() if self._stream is None else torch.cuda.stream(self._stream)
        with torch.inference_mode(), on_stream:
            on_host = torch.frombuffer(buffer, dtype=torch.int8, count=size_bytes).view(len(blocks), -1)
            slots = on_host if self._on_device is None else self._on_device[:size_bytes].view(len(blocks), -1)
            try:
                yield on_host, slots, torch.tensor(blocks, dtype=torch.int64, device=self._device)
            finally:
                if self._stream is not None:
                    self._stream.synchronize()

    def _columns(self, group: int, slots: Any) -> Iterator[tuple[Any, Any]]:
        """Pair each of the group's tensors with its part of the slots."""
        words = slots.view(self._word)
        start = 0
        for page in self._pages[group]:
            yield page, words[:, start : start + page.shape[1]]
            start += page.shape[1]
