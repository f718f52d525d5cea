"""Read a rank's memory, and give its cache back."""

import contextlib
import ctypes
import gc
from abc import ABC, abstractmethod
from pathlib import Path

from tidegate.adapters.host_memory import host_pool, kib_table
from tidegate.adapters.messages import Reading


class Meter(ABC):
    knows_live_peak = False
    mapped_bytes = 0  # a KV cache that the engine maps past the allocator; it counts as reserved and allocated

    @abstractmethod
    def read(self) -> Reading: ...

    @abstractmethod
    def take_peaks(self) -> tuple[int, int]:
        """The most that was reserved and allocated since the last call."""

    @abstractmethod
    def release(self) -> None:
        """Return cached, unused memory to the pool."""

    @abstractmethod
    def synchronize(self) -> None: ...

    def clean_up(self) -> None:
        """Drop all garbage, so that the next reading shows only what stays."""
        gc.collect()
        self.synchronize()
        self.release()


def open_meter(device: str, limit_bytes: int | None) -> Meter:
    """Call this once the engine has chosen the rank's device."""
    return CudaMeter(limit_bytes) if device == "cuda" else CpuMeter(limit_bytes)


def _host_id() -> str:
    return "host:" + Path("/proc/sys/kernel/random/boot_id").read_text().strip()


class _MallocInfo(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in (
            "arena",
            "ordblks",
            "smblks",
            "hblks",
            "hblkhd",
            "usmblks",
            "fsmblks",
            "uordblks",
            "fordblks",
            "keep",
        )
    )


class CpuMeter(Meter):
    """Reserved is the resident set; allocated is what glibc's malloc has handed out."""

    def __init__(self, limit_bytes: int | None) -> None:
        self._limit_bytes = limit_bytes
        self._pool = _host_id()
        self._libc = ctypes.CDLL(None)
        self._libc.mallinfo2.restype = _MallocInfo
        self._status = Path("/proc/self/status")

    def read(self) -> Reading:
        pool, resident = host_pool(), kib_table(self._status)["VmRSS"]
        return Reading(
            pool.source,
            self._pool,
            pool.total_bytes,
            pool.available_bytes,
            resident,
            self._allocated_bytes(resident),
            self._limit_bytes,
        )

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
        return min(int(info.uordblks + info.hblkhd), resident_bytes)  # pages never touched take no memory


class CudaMeter(Meter):
    """Reserved and allocated are those of PyTorch's caching allocator."""

    knows_live_peak = True

    def __init__(self, limit_bytes: int | None) -> None:
        import torch

        self._cuda = torch.cuda
        self._limit_bytes = limit_bytes
        self._device = torch.cuda.current_device()
        properties = torch.cuda.get_device_properties(self._device)
        self._integrated = bool(properties.is_integrated)
        self._pool = _host_id() if self._integrated else f"gpu:{properties.uuid}"

    def read(self) -> Reading:
        if self._integrated:  # the driver counts the page cache as used
            pool = host_pool()
            source, total, available = pool.source, pool.total_bytes, pool.available_bytes
        else:
            source, (available, total) = "cuda", self._cuda.mem_get_info(self._device)
        return Reading(source, self._pool, total, available, *self._allocator("current"), self._limit_bytes)

    def take_peaks(self) -> tuple[int, int]:
        peaks = self._allocator("peak")
        self._cuda.reset_peak_memory_stats(self._device)
        return peaks

    def release(self) -> None:
        self._cuda.empty_cache()

    def synchronize(self) -> None:
        self._cuda.synchronize(self._device)

    def _allocator(self, figure: str) -> tuple[int, int]:
        stats = self._cuda.memory_stats_as_nested_dict(self._device)
        reserved, allocated = (stats[name]["all"][figure] for name in ("reserved_bytes", "allocated_bytes"))
        return reserved + self.mapped_bytes, allocated + self.mapped_bytes
