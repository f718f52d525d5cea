"""The traces that running out of memory leaves on a host, kept for the few seconds in which a large rank dies."""

import contextlib
import math
import time
from collections.abc import Iterable
from pathlib import Path

from tidegate.adapters.memory.host import driver_pool, oom_counter

RECENT_S = 10
STARVED_BYTES = 512 << 20  # or half of the floor; a watchdog such as earlyoom leaves no other trace


class OomWatch:
    def __init__(self, floor_bytes: int, root: Path = Path("/")) -> None:
        self._least_bytes = max(STARVED_BYTES, floor_bytes // 2)
        self._root = root
        self._pids: set[int] = set()
        self._kills: dict[Path, int] = {}  # by the file that counts them
        self._killed_at = self._starved_at = self._healthy_at = -math.inf
        self._starved_bytes = 0

    def look(self, pids: Iterable[int], healthy: bool) -> None:
        """Look at the cgroups of those processes. Once the engine is not healthy, no trace grows old."""
        now = time.monotonic()
        for pid in set(pids) - self._pids:
            self._pids.add(pid)
            path = oom_counter(pid, self._root)
            self._kills.setdefault(path, _kills(path))
        for path, known in list(self._kills.items()):
            count = _kills(path)
            if count > known:
                self._kills[path] = count
                self._killed_at = now
        available_bytes = driver_pool().available_bytes
        if available_bytes < self._least_bytes:
            self._starved_bytes = available_bytes
            self._starved_at = now
        if healthy:
            self._healthy_at = now

    @property
    def killed(self) -> bool:
        return self._killed_at > self._healthy_at - RECENT_S

    @property
    def starved_bytes(self) -> int | None:
        """Return what the host had available, if that was far under the floor."""
        return self._starved_bytes if self._starved_at > self._healthy_at - RECENT_S else None


def _kills(counter: Path) -> int:
    with contextlib.suppress(OSError, KeyError):
        return int(dict(line.split() for line in counter.read_text().splitlines())["oom_kill"])
    return 0
