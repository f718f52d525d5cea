"""The host's memory behind a tensor. The kernel gives a page when it is first written."""

import mmap
from collections.abc import Sequence
from typing import Any

from tidegate.adapters.resizing.spans import without


class HostMemory:
    overhead_bytes, granule_bytes = 0, 1

    def region(self, size_bytes: int, address: int | None = None) -> "HostRegion":
        return HostRegion(size_bytes)

    def synchronize(self) -> None:
        """A step on a CPU is over when it returns."""


class HostRegion:
    def __init__(self, size_bytes: int) -> None:
        self._memory = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)
        self._gaps = {range(size_bytes)}
        self.size_bytes = 0

    def tensor(self) -> Any:
        import torch

        return torch.frombuffer(self._memory, dtype=torch.uint8)

    def keep(self, byte_spans: Sequence[range]) -> None:
        gaps = set(without([range(len(self._memory))], byte_spans))
        for gap in gaps - self._gaps:  # whole, or pages that two blocks share would stay
            first = -(-gap.start // mmap.PAGESIZE)
            if (pages := gap.stop // mmap.PAGESIZE - first) > 0:
                self._memory.madvise(mmap.MADV_DONTNEED, first * mmap.PAGESIZE, pages * mmap.PAGESIZE)
        self._gaps, self.size_bytes = gaps, sum(map(len, byte_spans))
