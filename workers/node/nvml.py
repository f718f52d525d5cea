"""A GPU's clock, load and processes, from the driver's management library. It makes no CUDA context."""

import ctypes
from typing import Any

from tidegate.workers.spec import GpuReading

LIBRARY = "libnvidia-ml.so.1"
MAX_PROCESSES = 256
_SM_CLOCK = 1
_UNKNOWN_BYTES = (1 << 64) - 1
_THROTTLE_REASONS = {
    0x02: "a clock setting",
    0x04: "the power cap",
    0x08: "a hardware slowdown",
    0x20: "its temperature",
    0x40: "a thermal slowdown",
    0x80: "the power supply's brake",
}


class _Utilization(ctypes.Structure):
    _fields_ = (("gpu", ctypes.c_uint), ("memory", ctypes.c_uint))


class _Process(ctypes.Structure):
    _fields_ = (
        ("pid", ctypes.c_uint),
        ("used_bytes", ctypes.c_ulonglong),
        ("gpu_instance", ctypes.c_uint),
        ("compute_instance", ctypes.c_uint),
    )


class Nvml:
    def __init__(self, library: Any = None) -> None:
        """Raise an `OSError` where there is no driver."""
        self._library = library or ctypes.CDLL(LIBRARY)
        if not self._call("nvmlInit_v2"):
            raise OSError("NVML does not start")

    def close(self) -> None:
        self._call("nvmlShutdown")

    def read(self, uuid: str | None, pid: int) -> GpuReading | None:
        """Read the GPU with that id, as PyTorch spells it, or the host's only one. `pid` is a process on it."""
        device = ctypes.c_void_p()
        if uuid is None:
            is_found = self._call("nvmlDeviceGetHandleByIndex_v2", 0, ctypes.pointer(device))
        else:
            is_found = self._call("nvmlDeviceGetHandleByUUID", f"GPU-{uuid}".encode(), ctypes.pointer(device))
        if not is_found:
            return None
        utilization = _Utilization()
        has_load = self._call("nvmlDeviceGetUtilizationRates", device, ctypes.pointer(utilization))
        reasons = ctypes.c_ulonglong()
        self._call("nvmlDeviceGetCurrentClocksThrottleReasons", device, ctypes.pointer(reasons))
        return GpuReading(
            clock_mhz=self._clock_mhz("nvmlDeviceGetClockInfo", device),
            max_clock_mhz=self._clock_mhz("nvmlDeviceGetMaxClockInfo", device),
            load_percent=utilization.gpu if has_load else None,
            throttled_by=tuple(reason for bit, reason in _THROTTLE_REASONS.items() if reasons.value & bit),
            process_bytes=self._process_bytes(device, pid),
        )

    def _clock_mhz(self, function: str, device: ctypes.c_void_p) -> int | None:
        clock = ctypes.c_uint()
        return clock.value if self._call(function, device, _SM_CLOCK, ctypes.pointer(clock)) else None

    def _process_bytes(self, device: ctypes.c_void_p, pid: int) -> int | None:
        count, processes = ctypes.c_uint(MAX_PROCESSES), (_Process * MAX_PROCESSES)()
        if not self._call("nvmlDeviceGetComputeRunningProcesses_v3", device, ctypes.pointer(count), processes):
            return None
        sizes = (process.used_bytes for process in processes[: count.value] if process.pid == pid)
        return next((size_bytes for size_bytes in sizes if size_bytes != _UNKNOWN_BYTES), None)

    def _call(self, name: str, *arguments: object) -> bool:
        """Return whether it has worked. Drivers and GPUs differ in what they support."""
        function = getattr(self._library, name, None)
        return function is not None and function(*arguments) == 0
