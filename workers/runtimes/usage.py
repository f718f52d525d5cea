"""What an engine uses of its node: the host's memory, and its ranks' GPUs."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import psutil

from tidegate.adapters.domain.readings import Reading
from tidegate.adapters.memory.host import kib_table
from tidegate.workers.node.nvml import Nvml
from tidegate.workers.spec import GpuReading

LOOK_EVERY_S = 2
STALE_S = 10


class HostUsage:
    def __init__(self) -> None:
        self._looked_at = -math.inf
        self._size_bytes: int | None = None

    def size_bytes(self, launcher_pid: int | None) -> int | None:
        """Return the memory of the launcher and its descendants that the kernel cannot drop, if it is known."""
        if time.monotonic() - self._looked_at >= LOOK_EVERY_S:
            self._looked_at = time.monotonic()
            self._size_bytes = tree_bytes(launcher_pid)
        return self._size_bytes


class GpuWatch:
    """It reads in a thread of its own, since a call to a broken driver may never return."""

    def __init__(self, open_nvml: Callable[[], Nvml] = Nvml) -> None:
        self._open_nvml = open_nvml
        self._ranks: dict[int, tuple[str | None, int]] = {}  # each with its GPU's id and its pid
        self._latest: tuple[dict[int, GpuReading], float] = ({}, -math.inf)
        self._closed = threading.Event()
        self._starting = threading.Lock()  # never released

    def readings(self, pids: Mapping[int, int], memory: Mapping[int, Reading]) -> dict[int, GpuReading]:
        """Return the fresh readings. All three are by rank, and a rank's memory shows which GPU it has."""
        ranks: dict[int, tuple[str | None, int]] = {}
        for rank in memory.keys() & pids.keys():
            if memory[rank].source == "cuda":
                ranks[rank] = (memory[rank].pool.removeprefix("gpu:"), pids[rank])
            elif memory[rank].free_bytes is not None:  # an integrated GPU
                ranks[rank] = (None, pids[rank])
        self._ranks = ranks
        if ranks and self._starting.acquire(blocking=False):
            threading.Thread(target=self._watch, name="gpus", daemon=True).start()
        readings, read_at = self._latest
        return readings if time.monotonic() - read_at < STALE_S else {}

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        with contextlib.suppress(OSError), contextlib.closing(self._open_nvml()) as nvml:
            while not self._closed.is_set():
                readings = {rank: nvml.read(uuid, pid) for rank, (uuid, pid) in self._ranks.items()}
                self._latest = ({rank: reading for rank, reading in readings.items() if reading}, time.monotonic())
                self._closed.wait(LOOK_EVERY_S)


def tree_bytes(pid: int | None, with_shared: bool = True) -> int | None:
    if pid is None:
        return None
    try:
        launcher = psutil.Process(pid)
        processes = [launcher, *launcher.children(recursive=True)]
    except psutil.Error:
        return None
    private_bytes = shared_bytes = 0
    for process in processes:
        with contextlib.suppress(OSError):  # it has ended meanwhile
            status = kib_table(Path(f"/proc/{process.pid}/status"))
            private_bytes += status.get("RssAnon", 0)
            shared_bytes = max(shared_bytes, status.get("RssShmem", 0))  # they map the same segments
    return private_bytes + shared_bytes if with_shared else private_bytes
