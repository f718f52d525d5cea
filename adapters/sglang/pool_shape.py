"""What a model's pools cost under the settings in force, from SGLang's own arithmetic. It allocates nothing."""

import contextlib
import math
from typing import Any

from tidegate.adapters.domain.cache import StateCost
from tidegate.adapters.sglang import targets

GIB = 1 << 30
# Fixed, so that a size pinned in bytes gives the same tokens at every boot.
SAMPLE_BUDGET_BYTES = 256 * GIB
SAMPLE_SLOTS = 256
PAGE_TABLE_ENTRY_BYTES = 4
UNSTATED_REQUESTS = 32  # a hybrid keeps states for so many before its KV cache gets more than one context


def settings(**values: object) -> contextlib.AbstractContextManager[object]:
    """Override those settings for a while. This also undoes what SGLang sets them to meanwhile."""
    schedule = targets.SCHEDULE.load()()
    changed: contextlib.AbstractContextManager[object] = schedule.override(
        **{name: value for name, value in values.items() if hasattr(schedule, name)}
    )
    return changed


class PoolShape:
    """A row is one token's KV on one rank. Under DCP a rank stores only its share of the tokens."""

    def __init__(self, configurator: Any, cache_bytes: int) -> None:
        self._configurator = configurator
        schedule = targets.SCHEDULE.load()()
        slots = schedule.max_mamba_cache_size
        self.states = self._state_cost() if configurator.mambaish_config is not None and slots is None else None
        if states := self.states:  # at most
            share = states.kv_ratio / (1 + states.kv_ratio)
            slots = max(states.requests * states.slots_per_request, int(cache_bytes * share / states.slot_bytes))
        self._side_bytes = self._side_pools_bytes(slots) - (states.bytes_for(slots) if states else 0)
        with settings(max_mamba_cache_size=slots):
            half, whole = (self._config(SAMPLE_BUDGET_BYTES // n).max_total_num_tokens for n in (2, 1))
            self.row_bytes: float = SAMPLE_BUDGET_BYTES / 2 / (whole - half)
            most_rows = max(2, int(cache_bytes / self.row_bytes))
            self.max_requests: int = configurator.resolve_max_num_reqs(most_rows)
        self._pool_fixed_bytes: int = max(0, round(SAMPLE_BUDGET_BYTES - whole * self.row_bytes))
        self.tokens_per_row: int = configurator.logical_token_capacity(max_total_num_tokens=whole) // whole
        self.page_tokens: int = configurator.page_size * self.tokens_per_row
        self.context_tokens: int = configurator.model_config.context_len
        self.most_tokens = most_rows * self.tokens_per_row

    @property
    def side_pools_bytes(self) -> int:
        """Return the size of the pools that do not grow with the KV cache, without the states that are agreed on."""
        return max(0, self._side_bytes) + self._pool_fixed_bytes

    @property
    def fixed_bytes(self) -> int:
        """Return the size of the side pools and the page table, without the states that the agreement sizes."""
        page_table_bytes = (self.max_requests + 1) * self.context_tokens * PAGE_TABLE_ENTRY_BYTES
        return self.side_pools_bytes + page_table_bytes

    def bytes_for(self, tokens: int) -> int:
        return self.fixed_bytes + round(tokens / self.tokens_per_row * self.row_bytes)

    def pool(self, tokens: int) -> tuple[int, int]:
        """Return a budget that is a little more than enough, and the rows that make the size exact."""
        rows = tokens // self.tokens_per_row
        return int(self._pool_fixed_bytes + (rows + 2 * self._configurator.page_size) * self.row_bytes * 1.001), rows

    def smallest_pool_tokens(self, chunk_tokens: int) -> int:
        """Return enough for one chunk, a page of prefix and a page for each request, in every cache group."""
        needed = tokens = (math.ceil(chunk_tokens / self.page_tokens) + self.max_requests + 4) * self.page_tokens
        while tokens < self.most_tokens and self._window_tokens(tokens, needed) < needed:
            tokens *= 2
        return tokens

    def _window_tokens(self, tokens: int, without_one: int) -> int:
        """A sliding-window pool may be a fraction of the full one, and SGLang refuses one that is under its window."""
        try:
            return int(self._config(self.pool(tokens)[0]).swa_max_total_num_tokens or without_one)
        except ValueError:
            return 0

    def _config(self, budget_bytes: int) -> Any:
        return self._configurator.config_from_budget(budget_bytes)

    def _state_cost(self) -> StateCost:
        schedule = targets.SCHEDULE.load()()
        per_request = self._configurator._calculate_mamba_ratio()
        requests = schedule.max_running_requests or UNSTATED_REQUESTS
        full = requests * per_request
        one, all_running, more = map(self._side_pools_bytes, (per_request, full, full + SAMPLE_SLOTS))
        slot_bytes = math.ceil((more - all_running) / SAMPLE_SLOTS)
        request_bytes = max(0, (all_running - one) // max(1, requests - 1) - per_request * slot_bytes)
        keeps_prefixes = per_request > 1 or schedule.max_running_requests is None
        return StateCost(
            slot_bytes, per_request, request_bytes, requests, schedule.mamba_full_memory_ratio * keeps_prefixes
        )

    def _side_pools_bytes(self, state_slots: int | None) -> int:
        """Return what SGLang takes off before it sizes the KV cache: states, a draft's ring, the multimodal reserve."""
        undo = targets.FREE_MEMORY.wrap(lambda *args, **kwargs: SAMPLE_BUDGET_BYTES / GIB)
        try:
            with settings(max_mamba_cache_size=state_slots):  # its margin is a fraction of the argument
                return SAMPLE_BUDGET_BYTES - int(self._configurator._profile_available_bytes(0))
        finally:
            undo()
