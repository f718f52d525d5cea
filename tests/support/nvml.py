"""A stand-in for the driver's management library, with the calls and the statuses of NVML's header."""

from dataclasses import dataclass, field

SUCCESS, NOT_SUPPORTED, NOT_FOUND = 0, 3, 6


@dataclass
class Gpu:
    clock_mhz: int = 2400
    max_clock_mhz: int | None = 3003
    load_percent: int = 96
    throttle_reasons: int = 0
    process_bytes: dict[int, int] = field(default_factory=dict)  # by pid


class NvmlLibrary:
    def __init__(self, gpus):
        """`gpus` are by their ids, which start with `GPU-`."""
        self.gpus, self.is_open = gpus, False

    def nvmlInit_v2(self):
        self.is_open = True
        return SUCCESS

    def nvmlShutdown(self):
        self.is_open = False
        return SUCCESS

    def nvmlDeviceGetHandleByIndex_v2(self, index, device):
        return _give(device, index + 1)

    def nvmlDeviceGetHandleByUUID(self, uuid, device):
        if uuid.decode() not in self.gpus:
            return NOT_FOUND
        return _give(device, list(self.gpus).index(uuid.decode()) + 1)

    def nvmlDeviceGetClockInfo(self, device, kind, clock):
        return _give(clock, self._gpu(device).clock_mhz)

    def nvmlDeviceGetMaxClockInfo(self, device, kind, clock):
        return _give(clock, self._gpu(device).max_clock_mhz)

    def nvmlDeviceGetCurrentClocksThrottleReasons(self, device, reasons):
        return _give(reasons, self._gpu(device).throttle_reasons)

    def nvmlDeviceGetUtilizationRates(self, device, utilization):
        utilization.contents.gpu = self._gpu(device).load_percent
        return SUCCESS

    def nvmlDeviceGetComputeRunningProcesses_v3(self, device, count, processes):
        sizes = self._gpu(device).process_bytes
        for process, (pid, size_bytes) in zip(processes, sizes.items(), strict=False):
            process.pid, process.used_bytes = pid, size_bytes
        return _give(count, len(sizes))

    def _gpu(self, device):
        return list(self.gpus.values())[device.value - 1]


def _give(pointer, value):
    if value is None:
        return NOT_SUPPORTED
    pointer.contents.value = value
    return SUCCESS
