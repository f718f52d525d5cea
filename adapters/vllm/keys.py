"""Scan the keys of those layers of vLLM whose attention hides NaN."""

from typing import Any

from tidegate.adapters.nans.keys import Batch, KeyScan, Layout, scans_of


class KeyCheck:
    """Make it once the runner has its final KV cache."""

    def __init__(self, runner: Any) -> None:
        self._tables = runner.block_tables
        self._draft_tokens: int = runner.num_speculative_steps
        self._scans: list[tuple[int, KeyScan]] = []
        # NaN in a draft model's keys only lowers the acceptance.
        layers = {layer.layer_name: layer for layer in runner.model.modules() if hides_nan(layer)}
        for number, group in enumerate(runner.kv_cache_config.kv_cache_groups):
            block_tokens = self._tables.block_sizes[number]
            by_window: dict[int, list[Any]] = {}
            for layer in (layers[name] for name in group.layer_names if name in layers):
                if (keys := _keys_of(layer)) is not None and keys.shape[1] == block_tokens:
                    by_window.setdefault(getattr(layer, "sliding_window", None) or 0, []).append(keys)
            for window_tokens, alike in by_window.items():
                layout = Layout(block_tokens, window_tokens, runner.dcp_size)
                self._scans += [(number, scan) for scan in scans_of(alike, layout)]
        self._compile(runner)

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

    def _compile(self, runner: Any) -> None:
        import torch

        lengths = torch.zeros(1, dtype=torch.int32, device=runner.device)
        hidden_states = torch.zeros(1, 1, dtype=runner.dtype, device=runner.device)
        for number, scan in self._scans:
            batch = Batch(self._tables.input_block_tables[number], None, lengths, 0, 0, 0, ())
            scan.mark(batch, hidden_states, lengths.long())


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
