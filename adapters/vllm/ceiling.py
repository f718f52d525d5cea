"""Leave the KV cache to vLLM, but keep it above the floor and under the limit."""

from collections.abc import Callable
from typing import Any

from tidegate.adapters.rank import Rank
from tidegate.adapters.vllm import builds

LIMIT_MARGIN = 0.2
PLACEHOLDER_BYTES = 1 << 20  # as the size of the cache, it gets a CPU's worker past its start-up check


def cache_bytes(rank: Rank, profile: Callable[..., int], worker: Any) -> int:
    its_bytes = profile(worker)
    builds.prepare_cpu_stage(worker)
    rank.meter.clean_up()
    step_bytes = int(getattr(worker, "peak_activation_memory", 0))  # with its estimate for graphs, if it has one
    wanted_bytes = rank.terms.kv_bytes or 0
    # Its own margin is a part of the device, and does not help under a limit. The profile misses graphs and prefixes.
    margin_bytes = 0 if wanted_bytes else round((rank.settings.limit_bytes or 0) * LIMIT_MARGIN)
    room_bytes = rank.room_bytes() - step_bytes - margin_bytes
    if room_bytes <= wanted_bytes:
        raise MemoryError(
            f"beside the weights, vLLM's own profile and memory.floor, {max(0, room_bytes) >> 20:,} MiB are left for "
            "the KV cache" + f", and memory.kv wants {wanted_bytes >> 20:,}" * bool(wanted_bytes)
        )
    return wanted_bytes or (room_bytes if its_bytes == PLACEHOLDER_BYTES else min(its_bytes, room_bytes))
