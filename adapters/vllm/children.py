"""The processes that vLLM spawns on a node, and the variables that it sets for them."""

import contextlib
import os
from pathlib import Path

from tidegate.adapters.protocol.settings import Settings
from tidegate.adapters.spawning.messages import Child

_SPAWNS = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}


def expected(settings: Settings) -> list[Child]:
    data_parallel_groups, _, _ = settings.grid
    forks = os.environ.get("VLLM_WORKER_MULTIPROC_METHOD", "spawn") != "spawn"
    preloads_libraries = settings.device == "cpu"  # which only a new process can
    if data_parallel_groups > 1 or forks or preloads_libraries or not settings.local_ranks:
        return []
    env = dict(_SPAWNS)
    if "OMP_NUM_THREADS" not in os.environ:
        threads = max(1, _usable_cores() // len(settings.local_ranks))
        env |= {"OMP_NUM_THREADS": str(threads), "VLLM_OMP_NUM_THREADS_SET_BY_VLLM": "1"}
    workers = [Child(("vllm.v1.executor.multiproc_executor",), env) for _ in settings.local_ranks]
    if 0 not in settings.local_ranks:
        return workers
    return [Child(("vllm.v1.engine.core",), _SPAWNS, tuple(workers))]


def _usable_cores() -> int:
    """vLLM goes by a container's quota too."""
    cores = len(os.sched_getaffinity(0))
    with contextlib.suppress(OSError, ValueError):  # there is none
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return min(cores, quota // period)
    return cores
