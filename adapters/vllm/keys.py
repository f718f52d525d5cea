"""Scan the keys of those layers of vLLM whose attention hides NaN. Make a check once the runner has its final cache."""

from collections.abc import Sequence
from typing import Any

from tidegate.adapters.nans.keys import Batch, KeyScan, Layout, scans_of


class KeyCheck:
    """For the second model runner."""

    def __init__(self, runner: Any) -> None:
        import torch

        self._tables = runner.block_tables
        self._draft_tokens: int = runner.num_speculative_steps
        self._scans = _scans_by_group(runner, self._tables.block_sizes, runner.dcp_size)
        hidden_states = torch.zeros(1, 1, dtype=runner.dtype, device=runner.device)
        for number, scan in self._scans:
            _compile(scan, self._tables.input_block_tables[number], hidden_states)

    def mark(self, hidden_states: Any, step: Any) -> None:
        """Mark the state that gives a request's first logits. Those are gathered, so one rank's find reaches all."""
        if not (self._scans and (requests := step.num_reqs)):
            return
        first_rows = step.logits_indices
        if len(first_rows) != requests:
            first_rows = first_rows[step.cu_num_logits[:requests]]
        ends = step.num_computed_prefill_tokens_np + step.num_scheduled_tokens
        (starting,) = (step.is_prefilling_np & (ends >= step.prefill_len_np)).nonzero()
        total_tokens, drafts = int(step.num_computed_tokens_np.sum()), self._draft_tokens
        for number, scan in self._scans:
            table, lengths = self._tables.input_block_tables[number], step.seq_lens[:requests]
            batch = Batch(table, None, lengths, drafts, drafts + 1, total_tokens, starting.tolist())
            scan.mark(batch, hidden_states, first_rows)


class FirstRunnerKeyCheck:
    """That runner has gathered its logits by the time it samples, so the ranks add up their finds themselves."""

    def __init__(self, runner: Any, tp_group: Any) -> None:
        import torch

        self._runner, self._tp_group = runner, tp_group
        tables = runner.input_batch.block_table.block_tables
        self._scans = _scans_by_group(runner, [table.block_size for table in tables], runner.dcp_world_size)
        self._numbers = torch.arange(len(runner.seq_lens), device=runner.device)
        for number, scan in self._scans:
            _compile(scan, tables[number].get_device_tensor(1), torch.zeros(1, device=runner.device))

    def find(self) -> Any:
        """Return a flag for each request of the step, or None. Call this before a draft model changes the lengths."""
        import torch

        runner, inputs = self._runner, self._runner.input_batch
        if not (self._scans and (requests := inputs.num_reqs)):
            return None
        lengths, drafts = runner.seq_lens[:requests], runner.num_spec_tokens
        total_tokens, starting = int(inputs.num_computed_tokens_cpu[:requests].sum()), self._starting(requests)
        marks = torch.zeros(requests, device=runner.device)
        for number, scan in self._scans:
            table = inputs.block_table.block_tables[number].get_device_tensor(requests)
            scan.mark(Batch(table, None, lengths, drafts, drafts + 1, total_tokens, starting), marks, self._numbers)
        return self._tp_group.all_reduce(marks).isnan()

    def _starting(self, requests: int) -> list[int]:
        """A request that was preempted computes its output again too, and is then known only by its chunk's size."""
        runner, inputs = self._runner, self._runner.input_batch
        bounds = runner.query_start_loc.np[: requests + 1]
        is_in_prompt = inputs.num_computed_tokens_cpu[:requests] < inputs.num_prompt_tokens[:requests]
        is_prefill = is_in_prompt | (bounds[1:] - bounds[:-1] > runner.num_spec_tokens + 1)
        gets_token = ~runner.discard_request_mask.np[:requests]
        (starting,) = (is_prefill & gets_token).nonzero()
        return list(starting.tolist())


def _scans_by_group(runner: Any, block_sizes: Sequence[int], shards: int) -> list[tuple[int, KeyScan]]:
    """NaN in a draft model's keys only lowers the acceptance. The last groups may be an encoder's, with no table."""
    layers = {layer.layer_name: layer for layer in runner.model.modules() if hides_nan(layer)}
    groups = zip(runner.kv_cache_config.kv_cache_groups, block_sizes, strict=False)
    scans = []
    for number, (group, block_tokens) in enumerate(groups):
        by_window: dict[int, list[Any]] = {}
        for layer in (layers[name] for name in group.layer_names if name in layers):
            if (keys := _keys_of(layer)) is not None and keys.shape[1] == block_tokens:
                by_window.setdefault(getattr(layer, "sliding_window", None) or 0, []).append(keys)
        for window_tokens, alike in by_window.items():
            scans += [(number, scan) for scan in scans_of(alike, Layout(block_tokens, window_tokens, shards))]
    return scans


def _compile(scan: KeyScan, table: Any, marks: Any) -> None:
    import torch

    lengths = torch.zeros(1, dtype=torch.int32, device=marks.device)
    scan.mark(Batch(table, None, lengths, 0, 0, 0, ()), marks, lengths.long())


def hides_nan(layer: Any) -> bool:
    """Subclasses of the two layers have tables of other kinds."""
    if type(layer).__name__ not in ("Attention", "MLAAttention"):
        return False
    implementation = type(layer.impl).__name__
    is_third_or_later = (getattr(layer.impl, "vllm_flash_attn_version", None) or 0) >= 3
    return implementation == "FlashAttnMLAImpl" or (implementation == "FlashAttentionImpl" and is_third_or_later)


def _keys_of(layer: Any) -> Any:
    """Return them as [block, token, head, number], or None for a cache that is packed in another way."""
    import torch

    cache = layer.kv_cache
    if layer.kv_cache_dtype in ("fp8", "fp8_e4m3"):
        cache = cache.view(torch.float8_e4m3fn)
    if not cache.is_floating_point():
        return None
    if type(layer).__name__ == "MLAAttention":
        return cache.unsqueeze(2) if cache.ndim == 3 else None
    has_keys_beside_values = cache.ndim == 4 and cache.shape[1::2] == (layer.num_kv_heads, 2 * layer.head_size)
    return cache.transpose(1, 2)[..., : layer.head_size] if has_keys_beside_values else None
