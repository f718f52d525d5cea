"""Leave the KV cache to SGLang, but show it only the memory above the floor and under the limit."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from tidegate.adapters.rank import Rank
from tidegate.adapters.sglang import builds, targets

GIB = 1 << 30


def install(rank: Rank, server_args: Any) -> None:
    """Hook the reading of free memory in every module that imports it, since builds size the cache in unlike ones."""
    original = targets.OWN_FREE_MEMORY.load()
    name = targets.OWN_FREE_MEMORY.name
    hooked = functools.partial(_free_gib, rank, original)
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("sglang.") and getattr(module, "__dict__", {}).get(name) is original:
            setattr(module, name, hooked)
    if (limit_bytes := rank.settings.limit_bytes) and targets.ADD_PRELOADED.exists():
        targets.ADD_PRELOADED.wrap(functools.partial(_add_preloaded, limit_bytes - rank.capabilities.floor_bytes))
    if rank.capabilities.kv_tokens:
        builds.set_argument(server_args, max_total_tokens=rank.capabilities.kv_tokens)


def _add_preloaded(most_bytes: int, add: Callable[..., None], runner: Any, *args: Any, **kwargs: Any) -> None:
    """SGLang adds kept weights to what was free before the load. The room under a limit has them already."""
    add(runner, *args, **kwargs)
    runner.pre_model_load_memory = min(runner.pre_model_load_memory, most_bytes / GIB)


def _free_gib(
    rank: Rank, original: Callable[..., float], device: str, gpu_id: int, distributed: bool = False, **options: Any
) -> float:
    import torch

    free_gib = original(device, gpu_id, distributed, **options)
    if rank.governor is not None:
        return free_gib
    least = torch.tensor(min(free_gib, max(0, rank.sizable_bytes()) / GIB), dtype=torch.float32, device="cpu")
    if distributed:  # or the ranks would make caches of different sizes
        torch.distributed.all_reduce(least, torch.distributed.ReduceOp.MIN, options.get("cpu_group"))
    return float(least)
