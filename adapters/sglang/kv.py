"""Size SGLang's KV cache by the controller's agreement instead of by a memory fraction."""

from collections.abc import Callable
from typing import Any

from tidegate.adapters.hooks import Hook
from tidegate.adapters.messages import KvCost
from tidegate.adapters.rank import Rank
from tidegate.adapters.sglang import targets
from tidegate.adapters.weights import weights_bytes

GIB = 1 << 30
# Fixed, so that a size pinned in bytes gives the same tokens at every boot.
SAMPLE_BUDGET_BYTES = 256 * GIB


class KvSizing:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._rows: int | None = None  # tokens that this rank stores; under DCP a share of the agreed ones

    def hooks(self) -> list[Hook]:
        called = (targets.CONFIG_FROM_BUDGET, targets.LOGICAL_CAPACITY, targets.FREE_MEMORY, targets.SCHEDULE)
        return [
            Hook("kv", targets.AVAILABLE_BYTES, self._agree),
            Hook("kv", targets.TOKEN_CONSTRAINTS, self._cap),
            *(Hook("kv", target) for target in called),
        ]

    def _agree(self, profile: Callable[..., int], configurator: Any, pre_model_load_memory: float) -> int:
        allowance = self._rank.loaded()
        side_pools_bytes = max(0, allowance.cache_bytes - _left_for_kv(profile, configurator, allowance.cache_bytes))

        half, whole = (configurator.config_from_budget(SAMPLE_BUDGET_BYTES // n).max_total_num_tokens for n in (2, 1))
        row_bytes = SAMPLE_BUDGET_BYTES / 2 / (whole - half)
        pool_fixed_bytes = max(0, round(SAMPLE_BUDGET_BYTES - whole * row_bytes))
        tokens_per_row = configurator.logical_token_capacity(max_total_num_tokens=whole) // whole
        agreement = self._rank.offer(
            weights_bytes(configurator.model),
            KvCost(
                row_bytes / tokens_per_row, side_pools_bytes + pool_fixed_bytes, configurator.page_size * tokens_per_row
            ),
            1 - targets.SCHEDULE.resolve()[1]().mem_fraction_static,
            configurator.model_config.context_len,
        )
        self._rows = agreement.kv_tokens // tokens_per_row
        # A little more than enough: `_cap` makes the size exact.
        return int(pool_fixed_bytes + (self._rows + 2 * configurator.page_size) * row_bytes * 1.001)

    def _cap(self, constrain: Callable[..., int], configurator: Any, token_capacity: int) -> int:
        return constrain(configurator, min(token_capacity, self._rows or token_capacity))


def _left_for_kv(profile: Callable[..., int], configurator: Any, cache_bytes: int) -> int:
    """Have SGLang take its state pools and multimodal reserve out of `cache_bytes`, alike on every rank."""
    module, read_free_gib = targets.FREE_MEMORY.resolve()
    module.get_available_gpu_memory = lambda *args, **kwargs: cache_bytes / GIB
    try:
        return profile(configurator, 0)  # its margin is a fraction of this argument
    finally:
        module.get_available_gpu_memory = read_free_gib
