"""The node's memory: when Ray would kill for it, and whether an ended engine's has come back."""

import contextlib
import os
import subprocess
import time
from collections.abc import Callable, Mapping

import psutil

from tidegate.adapters.memory.host import driver_pool

SETTLE_INTERVAL_S = 1
SETTLE_TIMEOUT_S = 60
SETTLED_BYTES = 64 << 20
_RAY_DEFAULTS = {"memory_monitor_refresh_ms": 250, "memory_usage_threshold": 0.95, "min_memory_free_bytes": -1}


def ray_kills_at_bytes(total_bytes: int) -> int | None:
    """Return the host's use at which Ray's memory monitor kills workers, or None if it is off."""
    env: Mapping[str, str] = os.environ
    with contextlib.suppress(psutil.Error, StopIteration):  # a job's own variables reach the worker, not the monitor
        env = next(parent for parent in psutil.Process().parents() if parent.name() == "raylet").environ()
    refresh_ms, fraction, least_free = (
        float(env.get(f"RAY_{name}") or default) for name, default in _RAY_DEFAULTS.items()
    )
    if not refresh_ms:
        return None
    return round(max(total_bytes * fraction, total_bytes - least_free if least_free >= 0 else 0))


def free_bytes() -> int:
    """Return the free memory of the host and all its GPUs together."""
    query = ["nvidia-smi", "--query-gpu=memory.free", "--format=csv,noheader,nounits"]
    try:
        mib = subprocess.run(query, capture_output=True, text=True, timeout=30).stdout.split()
    except (OSError, subprocess.TimeoutExpired):
        mib = []
    return driver_pool().available_bytes + sum(int(size) << 20 for size in mib if size.isdigit())


def await_memory(read: Callable[[], int] = free_bytes, sleep: Callable[[float], None] = time.sleep) -> None:
    """Wait until no more memory comes back, since a driver goes on freeing after a process has ended."""
    last = read()
    for _ in range(SETTLE_TIMEOUT_S // SETTLE_INTERVAL_S):
        sleep(SETTLE_INTERVAL_S)
        before = last
        last = read()
        if last - before < SETTLED_BYTES:
            return
