"""Scan the keys of SGLang's pools, where its attention hides NaN."""

from typing import Any

from tidegate.adapters.nans.keys import Batch, KeyScan, Layout, scans_of
from tidegate.adapters.sglang.chunk_check import PREFILL_MODES

_BUFFERS = {"MHATokenToKVPool": "k_buffer", "MLATokenToKVPool": "kv_buffer"}  # others are packed, or sparse
# With others, and under DCP, the requests' table does not hold the pool's own slots.
_ALLOCATORS = (
    *("TokenToKVPoolAllocator", "PagedTokenToKVPoolAllocator"),
    *("SWATokenToKVPoolAllocator", "PureSWATokenToKVPoolAllocator"),
)


class KeyCheck:
    def __init__(self, scheduler: Any) -> None:
        import torch

        self._scheduler, runner = scheduler, scheduler.tp_worker.model_runner
        self._table = table = runner.req_to_token_pool.req_to_token
        self._scans = scans_for(runner)
        self._new_tokens: int = getattr(runner.server_args, "speculative_num_draft_tokens", None) or 1
        self._numbers = torch.arange(len(table), device=table.device)
        nothing = Batch(table, self._numbers[:1], self._numbers[:1], 0, 0, 0, ())
        for scan in self._scans:  # to compile it
            scan.mark(nothing, torch.zeros(1, device=table.device), self._numbers)

    def mark(self, logits: Any, step: Any, scheduled: Any) -> None:
        """Mark the first of each request's rows of logits, on every rank if any has a find."""
        import torch

        requests = len(step.seq_lens)
        if not (self._scans and requests) or len(logits) % requests:
            return
        starting = self._starting(scheduled) if step.forward_mode.name in PREFILL_MODES else ()
        total_tokens = sum(request.seqlen for request in scheduled.reqs)
        batch = Batch(self._table, step.req_pool_indices, step.seq_lens, 0, self._new_tokens, total_tokens, starting)
        first_logits = logits[:: len(logits) // requests, 0]
        group = self._scheduler.attn_tp_group
        marks = first_logits if group.world_size == 1 else torch.zeros(requests, device=logits.device)
        for scan in self._scans:
            scan.mark(batch, marks, self._numbers)
        if marks is not first_logits:
            first_logits += group.all_reduce(marks)

    def _starting(self, scheduled: Any) -> list[int]:
        others = {self._scheduler.chunked_req, *(scheduled.decoding_reqs or ())}
        return [number for number, request in enumerate(scheduled.reqs) if request not in others]


def scans_for(runner: Any) -> list[KeyScan]:
    is_sharded = runner.server_args.dcp_size > 1
    if is_sharded or type(runner.token_to_kv_pool_allocator).__name__ not in _ALLOCATORS:
        return []
    pool = runner.token_to_kv_pool
    scans = scans_of(_keys_of(getattr(pool, "full_kv_pool", pool)), Layout(entry_tokens=1))
    if window_keys := _keys_of(getattr(pool, "swa_kv_pool", None)):
        layout = Layout(entry_tokens=1, window_tokens=(runner.sliding_window_size or -1) + 1)
        scans += scans_of(window_keys, layout, pool.full_to_swa_index_mapping)
    return scans


def _keys_of(pool: Any) -> list[Any]:
    """Return each layer's as [slot, 1, head, number]."""
    layers = getattr(pool, _BUFFERS.get(type(pool).__name__, ""), ())
    return [keys.view(pool.dtype).unsqueeze(1) for keys in layers if keys.ndim == 3]
