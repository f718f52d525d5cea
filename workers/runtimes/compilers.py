"""Tell which ranks are compiling kernels, in their own process or in a child such as nvcc."""

import contextlib
import re
import threading
import time
from collections.abc import Mapping

import psutil

from tidegate.adapters.protocol.messages import Sample

LOOK_EVERY_S = 1
LINGER_S = 3  # from one compiler's end to the next one's start, or to the rank's next reading
_COMPILER = re.compile(
    r"nvcc|cicc|ptxas.*|cudafe\+\+|fatbinary|nvlink|cc1|cc1plus|(.*-)?(gcc|g\+\+|cc|c\+\+|clang|clang\+\+|as|ld)(-[\d.]+)?"
)
_COMPILE_POOL = "torch/_inductor/compile_worker"


class CompileWatch:
    """Only a process that burns CPU time counts, so a compiler that hangs excuses nothing. Nor does a stopped rank."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._looked_at = -float(LOOK_EVERY_S)
        self._pulses: dict[int, int] = {}
        self._cpu_s: dict[int, float] = {}
        self._seen_at: dict[int, float] = {}

    def ranks(self, pids: Mapping[int, int], samples: Mapping[int, Sample]) -> tuple[int, ...]:
        """Return the ranks that are compiling. Both arguments are by rank, and a booting rank has no sample."""
        with self._lock:
            now = time.monotonic()
            if now - self._looked_at >= LOOK_EVERY_S:
                self._looked_at = now
                self._look(pids, samples, now)
            return tuple(rank for rank, seen_at in sorted(self._seen_at.items()) if now - seen_at < LINGER_S)

    def _look(self, pids: Mapping[int, int], samples: Mapping[int, Sample], now: float) -> None:
        before = self._cpu_s
        pulses = self._pulses
        self._cpu_s = {}
        self._pulses = {rank: sample.pulse for rank, sample in samples.items()}
        for rank, pid in pids.items():
            sample = samples.get(rank)
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                if (sample and sample.pulse != pulses.get(rank)) or process.status() == psutil.STATUS_STOPPED:
                    self._seen_at.pop(rank, None)
                    continue
                itself = [process] if sample and sample.compiling else []
                spent = _cpu_s(itself + _compilers(process))
                self._cpu_s |= spent
                if any(seconds > before.get(compiler, 0) + LOOK_EVERY_S / 50 for compiler, seconds in spent.items()):
                    self._seen_at[rank] = now


def _compilers(process: psutil.Process) -> list[psutil.Process]:
    compilers = []
    for child in process.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if _COMPILER.fullmatch(child.name()) or any(_COMPILE_POOL in word for word in child.cmdline()):
                compilers.append(child)
    return compilers


def _cpu_s(processes: list[psutil.Process]) -> dict[int, float]:
    spent = {}
    for process in processes:
        with contextlib.suppress(psutil.Error):
            spent[process.pid] = sum(process.cpu_times()[:4])  # with the children that it has waited for
    return spent
