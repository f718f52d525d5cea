"""Prove with one small slab that this node can keep memory, map it again, and give it back."""

import contextlib
import ctypes
import functools
import mmap
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from tidegate.adapters.memory.host import kib_table
from tidegate.adapters.memory.meter import Meter
from tidegate.adapters.protocol.holding import Shelf, Slab
from tidegate.adapters.resizing.backing import open_driver
from tidegate.adapters.resizing.cuda_driver import Driver

SLAB_BYTES = 64 << 20
MARK_BYTES = 4096
TRIES = 3  # another process may take memory just as the slab's comes back
RETURN_WAITS_S = (0, 0.02, 0.1, 0.5)


class Slabs(Protocol):
    def make(self, size_bytes: int, mark: bytes) -> int:
        """Return the only reference to new memory that ends with the mark, as a descriptor."""

    def read_mark(self, descriptor: int, size_bytes: int, mark_bytes: int) -> bytes:
        """Map the memory, read its end, and unmap it."""


class DeviceSlabs:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver

    def make(self, size_bytes: int, mark: bytes) -> int:
        handle = self._driver.create(size_bytes)
        try:
            self._at_end(handle, size_bytes, len(mark), functools.partial(self._driver.upload, content=mark))
            return self._driver.export(handle)
        finally:
            self._driver.release(handle)

    def read_mark(self, descriptor: int, size_bytes: int, mark_bytes: int) -> bytes:
        handle, mark = self._driver.take(descriptor), ctypes.create_string_buffer(mark_bytes)
        try:
            self._at_end(handle, size_bytes, mark_bytes, functools.partial(self._driver.download, into=mark))
        finally:
            self._driver.release(handle)
        return mark.raw

    def _at_end(self, handle: int, size_bytes: int, mark_bytes: int, copy: Callable[[int], None]) -> None:
        address = self._driver.reserve(size_bytes)
        self._driver.map(address, size_bytes, handle)
        try:
            self._driver.allow(address, size_bytes)
            copy(address + size_bytes - mark_bytes)
            self._driver.synchronize()
        finally:
            self._driver.unmap(address, size_bytes)


class HostSlabs:
    def make(self, size_bytes: int, mark: bytes) -> int:
        with os.fdopen(os.memfd_create("tidegate-slab-test"), "wb", buffering=0) as file:
            os.posix_fallocate(file.fileno(), 0, size_bytes)
            os.pwrite(file.fileno(), mark, size_bytes - len(mark))
            return os.dup(file.fileno())

    def read_mark(self, descriptor: int, size_bytes: int, mark_bytes: int) -> bytes:
        with mmap.mmap(descriptor, size_bytes) as memory:
            return memory[-mark_bytes:]


def node_problem(device: str, shelf: Shelf, meter: Meter) -> str:
    if device == "cpu":  # the kernel counts a memfd exactly, and free pages only with a delay
        return problem(HostSlabs(), shelf, lambda: -kib_table(Path("/proc/meminfo"))["Shmem"])
    try:
        slabs = DeviceSlabs(open_driver(exports=True))
    except OSError as error:
        return f"the CUDA driver cannot export memory: {error}"
    return problem(slabs, shelf, lambda: meter.read().available_bytes)


def problem(slabs: Slabs, shelf: Shelf, free_bytes: Callable[[], int], size_bytes: int = SLAB_BYTES) -> str:
    """Say what this node cannot do, or nothing. The shelf must be empty, and is so afterwards."""
    try:
        for _ in range(TRIES):
            if not _keeps(slabs, shelf, size_bytes):
                return "a slab that the agent held has come back with other content"
            if _gives_back(shelf, free_bytes, size_bytes):
                return ""
        return "the memory of a slab has not come back when the agent let go of it"
    except (OSError, MemoryError) as error:
        return f"a slab cannot be kept and mapped again: {error}"
    finally:
        shelf.clear()


def _keeps(slabs: Slabs, shelf: Shelf, size_bytes: int) -> bool:
    mark = os.urandom(min(MARK_BYTES, size_bytes))
    descriptor = slabs.make(size_bytes, mark)
    shelf.put(Slab(0, 0, size_bytes), descriptor)
    os.close(descriptor)
    with contextlib.closing(shelf.slabs()) as held:
        return [slabs.read_mark(descriptor, size_bytes, len(mark)) for _, descriptor in held] == [mark]


def _gives_back(shelf: Shelf, free_bytes: Callable[[], int], size_bytes: int) -> bool:
    before_bytes = free_bytes()
    shelf.clear()
    for wait_s in RETURN_WAITS_S:
        time.sleep(wait_s)
        if free_bytes() - before_bytes >= size_bytes // 2:
            return True
    return False
