"""Read a rank's memory, and give its cache back."""

import contextlib
import ctypes
import gc
import math
import os
import re
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from tidegate.adapters.domain.readings import Reading
from tidegate.adapters.memory.host import Pool, host_pool, kib_table, unified_pool

_NO_SPLITTING = re.compile("max_split_size_mb|cudaMallocAsync")


class Meter(ABC):
    knows_live_peak = False
    can_carve = expandable = False
    description = "cpu"  # all about the device and its allocator that bears on what a step takes
    mapped_bytes = 0  # a KV cache that is mapped past the allocator; it counts as reserved and allocated
    weights_bytes = 0  # kept weights, which count in the same way
    shared_bytes = 0  # and so do those in a weight cache of the engine's own, if the operator runs one

    _cap_bytes: int | None = None

    @abstractmethod
    def read(self) -> Reading: ...

    def host_memory(self) -> Pool | None:
        """Read the host's memory if the rank draws on it. This never calls CUDA, so it cannot spoil a graph capture."""
        return None

    @abstractmethod
    def usage(self) -> tuple[int, int]:
        """Return what is reserved and allocated now. This is quicker than `read`."""

    @abstractmethod
    def take_peaks(self) -> tuple[int, int]:
        """Return the most that was reserved and allocated since the last call."""

    def take_peaks_and_usage(self) -> tuple[tuple[int, int], tuple[int, int]]:
        return self.take_peaks(), self.usage()

    @abstractmethod
    def release(self) -> None:
        """Return cached, unused memory to the pool."""

    @abstractmethod
    def synchronize(self) -> None: ...

    def carve(self, size_bytes: int) -> int:
        """Leave one free block of that size in the cache. Returns its size, or 0 if there is none."""
        return 0

    def use_expandable_segments(self, wanted: bool) -> None:  # noqa: B027 (malloc has no such thing)
        """Choose for the allocations from now on, unless the operator has set the allocator's options."""

    def cap(self, size_bytes: int) -> None:  # noqa: B027 (nothing can stop malloc at a resident size)
        """Have the allocator raise an error rather than reserve more."""

    def count_mapped(self, size_bytes: int) -> None:
        """Count so much KV cache outside the allocator, and lower the allocator's cap by it."""
        self.mapped_bytes = size_bytes
        if self._cap_bytes is not None:
            self.cap(self._cap_bytes)

    def count_weights(self, size_bytes: int) -> None:
        self.weights_bytes = size_bytes
        if self._cap_bytes is not None:
            self.cap(self._cap_bytes)

    @property
    def _outside_bytes(self) -> int:
        return self.mapped_bytes + self.weights_bytes + self.shared_bytes

    def clean_up(self) -> None:
        """Drop all garbage, so that the next reading shows only what stays."""
        gc.collect()
        self.synchronize()
        self.release()


def open_meter(device: str, limit_bytes: int | None) -> Meter:
    """Call this once the engine has chosen the rank's device."""
    if device == "cpu":
        return CpuMeter(limit_bytes)
    import torch

    return CudaMeter(torch, limit_bytes)


def _host_id() -> str:
    return "host:" + Path("/proc/sys/kernel/random/boot_id").read_text().strip()


class _MallocInfo(ctypes.Structure):
    _names = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = tuple((name, ctypes.c_size_t) for name in _names.split())


class CpuMeter(Meter):
    """Reserved is the resident set; allocated is what glibc's malloc has handed out."""

    def __init__(self, limit_bytes: int | None, root: Path = Path("/")) -> None:
        self._limit_bytes, self._root = limit_bytes, root
        self._host = _host_id()
        self._libc = ctypes.CDLL(None)
        self._libc.mallinfo2.restype = _MallocInfo
        self._status = Path("/proc/self/status")

    def read(self) -> Reading:
        pool = self.host_memory()
        name = self._host if pool.cgroup is None else f"{self._host}/cgroup:{pool.cgroup}"
        sizes = (pool.total_bytes, pool.available_bytes, *self.usage(), self._limit_bytes)
        return Reading(pool.source, name, *sizes, host_available_bytes=pool.host_available_bytes)

    def host_memory(self) -> Pool:
        return host_pool(self._root)

    def usage(self) -> tuple[int, int]:
        resident = kib_table(self._status)["VmRSS"]
        return resident, self._allocated_bytes(resident)

    def take_peaks(self) -> tuple[int, int]:
        status = kib_table(self._status)
        peak = status["VmRSS"]
        with contextlib.suppress(OSError):  # some sandboxes cannot reset the high-water mark, which makes it useless
            Path("/proc/self/clear_refs").write_text("5")
            peak = status.get("VmHWM", peak)
        return peak, self._allocated_bytes(peak)  # malloc keeps no peak

    def release(self) -> None:
        self._libc.malloc_trim(0)

    def synchronize(self) -> None:
        """A step on a CPU is over when it returns."""

    def _allocated_bytes(self, resident_bytes: int) -> int:
        info = self._libc.mallinfo2()
        return min(int(info.uordblks + info.hblkhd) + self._outside_bytes, resident_bytes)  # untouched pages take none


class CudaMeter(Meter):
    """Reserved and allocated are those of PyTorch's caching allocator."""

    knows_live_peak = True

    def __init__(self, torch: Any, limit_bytes: int | None, root: Path = Path("/")) -> None:
        self._torch, self._cuda = torch, torch.cuda
        self._limit_bytes, self._root = limit_bytes, root
        self._device = torch.cuda.current_device()
        properties = torch.cuda.get_device_properties(self._device)
        self._integrated, self._device_bytes = bool(properties.is_integrated), int(properties.total_memory)
        self._our_fraction = self._its_fraction = 1.0
        self._pool = _host_id() if self._integrated else f"gpu:{properties.uuid}"
        options = ",".join(os.environ.get(name, "") for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"))
        options = self._options = options.replace(" ", "").strip(",")
        self.description = f"{getattr(properties, 'name', '')} {self._device_bytes} {options}"
        self.expandable = "expandable_segments:True" in options
        self.can_carve = not _NO_SPLITTING.search(options)

    def read(self) -> Reading:
        if pool := self.host_memory():  # the driver counts the page cache as used, and NVML may refuse to say
            figures = (pool.total_bytes, pool.available_bytes, *self.usage(), self._limit_bytes, pool.free_bytes)
            return Reading(pool.source, self._pool, *figures)
        available, total = self._cuda.mem_get_info(self._device)
        return Reading("cuda", self._pool, total, available, *self.usage(), self._limit_bytes)

    def host_memory(self) -> Pool | None:
        return unified_pool(self._root) if self._integrated else None

    def usage(self) -> tuple[int, int]:
        return self._figures(self._cuda.memory_stats_as_nested_dict(self._device), "current")

    def carve(self, size_bytes: int) -> int:
        try:
            self._torch.empty(size_bytes, dtype=self._torch.uint8, device=self._device)
        except self._torch.OutOfMemoryError:  # a cap of the engine's, or someone was quicker
            return 0
        return size_bytes

    def use_expandable_segments(self, wanted: bool) -> None:
        if not self._options and not self._integrated and hasattr(self._torch._C, "_accelerator_setAllocatorSettings"):
            self._torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{wanted}")
            self.expandable = wanted

    def cap(self, size_bytes: int) -> None:
        self._cap_bytes = size_bytes
        fraction = max(0, size_bytes - self._outside_bytes) / self._device_bytes
        current = self._cuda.get_per_process_memory_fraction(self._device)
        if not math.isclose(current, self._our_fraction, rel_tol=1e-6):
            self._its_fraction = current
        self._our_fraction = min(fraction, self._its_fraction)  # never raise the engine's own
        self._cuda.set_per_process_memory_fraction(self._our_fraction, self._device)

    def take_peaks(self) -> tuple[int, int]:
        return self.take_peaks_and_usage()[0]

    def take_peaks_and_usage(self) -> tuple[tuple[int, int], tuple[int, int]]:
        stats = self._cuda.memory_stats_as_nested_dict(self._device)  # the dearest call in a step's hooks
        self._cuda.reset_peak_memory_stats(self._device)
        return self._figures(stats, "peak"), self._figures(stats, "current")

    def release(self) -> None:
        with self._cuda.device(self._device):  # the sampler's thread has chosen none
            self._cuda.empty_cache()

    def synchronize(self) -> None:
        self._cuda.synchronize(self._device)

    def _figures(self, stats: Any, figure: str) -> tuple[int, int]:
        reserved, allocated = (stats[name]["all"][figure] for name in ("reserved_bytes", "allocated_bytes"))
        return reserved + self._outside_bytes, allocated + self._outside_bytes
