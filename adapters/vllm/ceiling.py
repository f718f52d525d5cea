"""Leave the KV cache to vLLM, but keep it above the floor and under the limit."""

from collections.abc import Callable
from typing import Any

from tidegate.adapters.rank import Rank

LIMIT_MARGIN, MAX_MARGIN_BYTES = 0.2, 3 << 30
PLACEHOLDER_BYTES = 1 << 20  # as the size of the cache, it gets a CPU's worker past its start-up check


def cache_bytes(rank: Rank, profile: Callable[..., int], worker: Any) -> int:
    its_bytes = profile(worker)
    rank.meter.clean_up()
    # Only some builds count the graphs in the peak as well.
    step_bytes = sum(int(getattr(worker, name, 0)) for name in ("peak_activation_memory", "cudagraph_memory_estimate"))
    stated = getattr(worker.cache_config, "kv_cache_memory_bytes", None) not in (None, PLACEHOLDER_BYTES)
    wanted_bytes = rank.terms.kv_bytes or its_bytes * stated
    # Its own margin is a part of the device, and does not help under a limit. The profile misses graphs and prefixes.
    margin_bytes = min(MAX_MARGIN_BYTES, round((rank.settings.limit_bytes or 0) * LIMIT_MARGIN))
    room_bytes = rank.room_bytes(0 if wanted_bytes else margin_bytes) - step_bytes
    if room_bytes <= wanted_bytes:
        raise MemoryError(
            f"beside the weights, vLLM's own profile and memory.floor, {max(0, room_bytes) >> 20:,} MiB are left for "
            "the KV cache" + f", and its stated size is {wanted_bytes >> 20:,}" * bool(wanted_bytes)
        )
    return wanted_bytes or (room_bytes if its_bytes == PLACEHOLDER_BYTES else min(its_bytes, room_bytes))
