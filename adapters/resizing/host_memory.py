"""The host's memory behind a tensor. The kernel gives a page when it is first written."""

import ctypes
import itertools
import mmap
import os
from collections.abc import Sequence
from typing import Any

from tidegate.adapters.protocol.holding import Shelf, Slab
from tidegate.adapters.resizing.spans import joined, without

_MAP_FIXED = 0x10


class HostMemory:
    overhead_bytes, granule_bytes = 0, 1

    def __init__(self, shelf: Shelf | None = None, file_name: str = "tidegate-kv-cache") -> None:
        self.shelf, self.file_name, self._numbers = shelf, file_name, itertools.count()

    def region(self, size_bytes: int, address: int | None = None) -> "HostRegion":
        return HostRegion(self, size_bytes, next(self._numbers))

    def tensor(self, address: int, size_bytes: int) -> Any:
        import torch

        return torch.frombuffer((ctypes.c_char * size_bytes).from_address(address), dtype=torch.uint8)

    def synchronize(self) -> None:
        """A step on a CPU is over when it returns."""

    def wipe_fillers(self) -> None:
        """There are none: until a region has its memfd, it has private pages, which that then replaces."""


class HostRegion:
    """With a shelf, its memory is one memfd, with holes where it has none."""

    def __init__(self, owner: HostMemory, size_bytes: int, number: int) -> None:
        self._owner = owner
        self._memory = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)
        self._slab, self._is_shared = Slab(number, 0, size_bytes), False
        self._gaps = {range(size_bytes)}
        self.size_bytes = 0

    def tensor(self) -> Any:
        import torch

        return torch.frombuffer(self._memory, dtype=torch.uint8)

    @property
    def byte_spans(self) -> list[range]:
        return list(without([range(len(self._memory))], joined(self._gaps)))

    def restore(self, slab: Slab, descriptor: int) -> None:
        """Map what an earlier process has put on the shelf."""
        if slab != self._slab:
            raise OSError(f"the kept {slab} does not fit this cache")
        self._map(descriptor)
        self._gaps = set()

    def finish_restoring(self) -> None:
        """Its one slab has left no address without memory."""

    def bare(self, byte_spans: Sequence[range]) -> None:
        """It has no fillers."""

    def keep(self, byte_spans: Sequence[range]) -> None:
        if self._owner.shelf and not self._is_shared:
            self._share(self._owner.shelf)
        gaps = set(without([range(len(self._memory))], byte_spans))
        advice = mmap.MADV_REMOVE if self._is_shared else mmap.MADV_DONTNEED
        for gap in gaps - self._gaps:  # whole, or pages that two blocks share would stay
            first = -(-gap.start // mmap.PAGESIZE)
            if (pages := gap.stop // mmap.PAGESIZE - first) > 0:
                self._memory.madvise(advice, first * mmap.PAGESIZE, pages * mmap.PAGESIZE)
        self._gaps, self.size_bytes = gaps, sum(map(len, byte_spans))
        if not byte_spans:  # a standby's scratch is on no shelf, so its next memory needs a memfd that is
            self._is_shared = False

    def _share(self, shelf: Shelf) -> None:
        with os.fdopen(os.memfd_create(self._owner.file_name), "wb") as file:
            file.truncate(len(self._memory))
            self._map(file.fileno())
            shelf.put(self._slab, file.fileno())

    def _map(self, descriptor: int) -> None:
        """Put the file behind the addresses that the tensors already have, which Python's `mmap` cannot do."""
        address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        call = ctypes.CDLL(None, use_errno=True).mmap
        call.restype = ctypes.c_void_p
        call.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
        if call(address, len(self._memory), access, flags, descriptor, 0) != address:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self._is_shared = True
