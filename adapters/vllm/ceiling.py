"""Leave the KV cache to vLLM, but keep it above the floor and under the limit."""

from collections.abc import Callable
from typing import Any

from tidegate.adapters.rank import Rank

PLACEHOLDER_BYTES = 1 << 20  # as the size of the cache, it gets a CPU's worker past its start-up check


def cache_bytes(rank: Rank, profile: Callable[..., int], worker: Any) -> int:
    its_bytes = profile(worker)
    rank.meter.clean_up()
    step_bytes = int(getattr(worker, "peak_activation_memory", 0))  # with its estimate for graphs, if it has one
    room_bytes = rank.room_bytes() - step_bytes
    wanted_bytes = rank.terms.kv_bytes or 0
    if room_bytes <= wanted_bytes:
        raise MemoryError(
            f"beside the weights, vLLM's own profile and memory.floor, {max(0, room_bytes) >> 20:,} MiB are left for "
            "the KV cache" + f", and memory.kv wants {wanted_bytes >> 20:,}" * bool(wanted_bytes)
        )
    return wanted_bytes or (room_bytes if its_bytes == PLACEHOLDER_BYTES else min(its_bytes, room_bytes))
