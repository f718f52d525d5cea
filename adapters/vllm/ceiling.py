"""Leave the KV cache to vLLM, but keep it above the floor, under the limit and within the fraction."""

from collections.abc import Callable
from typing import Any

from tidegate.adapters.domain.cache import FractionRule
from tidegate.adapters.rank import Rank

LIMIT_MARGIN = 0.2
MAX_MARGIN_BYTES = 3 << 30
PLACEHOLDER_BYTES = 1 << 20  # as the size of the cache, it gets a CPU's worker past its start-up check


def cache_bytes(rank: Rank, profile: Callable[..., int], worker: Any) -> int:
    its_bytes = profile(worker)
    fraction = rank.capabilities.fraction
    rule = fraction_rule(rank, worker, its_bytes) if fraction else None
    rank.meter.clean_up()
    # Only some builds count the graphs in the peak as well.
    step_bytes = sum(int(getattr(worker, name, 0)) for name in ("peak_activation_memory", "cudagraph_memory_estimate"))
    stated = getattr(worker.cache_config, "kv_cache_memory_bytes", None) not in (None, PLACEHOLDER_BYTES)
    wanted_bytes = rank.capabilities.kv_bytes or its_bytes * stated
    # Its own margin is a part of the device, and does not help under a limit. The profile misses graphs and prefixes.
    margin_bytes = min(MAX_MARGIN_BYTES, round((rank.settings.limit_bytes or 0) * LIMIT_MARGIN))
    free_bytes = rank.sizable_bytes(0 if wanted_bytes else margin_bytes) - step_bytes
    if free_bytes <= wanted_bytes:
        message = (
            f"beside the weights, vLLM's own profile and memory.floor, {max(0, free_bytes) >> 20:,} MiB are left for "
            "the KV cache"
        )
        if wanted_bytes:
            message += f", and its stated size is {wanted_bytes >> 20:,}"
        raise MemoryError(message)
    if fraction and rule and not stated:
        allowed_bytes = rule.cache_bytes(fraction)
        if allowed_bytes <= wanted_bytes:
            pinned = f", and memory.kv is {wanted_bytes >> 20:,}" if wanted_bytes else ""
            raise ValueError(f"memory.fraction leaves {max(0, allowed_bytes) >> 20:,} MiB for the KV cache{pinned}")
        free_bytes = min(free_bytes, allowed_bytes)
    return wanted_bytes or (free_bytes if its_bytes == PLACEHOLDER_BYTES else min(its_bytes, free_bytes))


def fraction_rule(rank: Rank, worker: Any, its_bytes: int) -> FractionRule | None:
    """Work out what vLLM's profile, which has just given `its_bytes`, would give for any fraction.

    It takes the fraction of a whole device or NUMA node. With a stated size it has measured nothing.
    """
    cache = worker.cache_config
    if rank.settings.device == "cpu":
        fraction = getattr(cache, "resolved_gpu_memory_utilization", cache.gpu_memory_utilization)
        whole_bytes = getattr(worker, "requested_cpu_memory", 0) / fraction or rank.meter.read().total_bytes
        return FractionRule(round(whole_bytes), rank.meter.read().reserved_bytes)
    if not hasattr(worker, "requested_memory") or getattr(cache, "kv_cache_memory_bytes", None):
        return None
    charged_bytes = int(worker.requested_memory) - its_bytes + rank.meter.shared_bytes
    return FractionRule(rank.meter.read().total_bytes, charged_bytes)
