"""The budget for a tile of logits, in each of SGLang's DeepSeek indexers."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

from tidegate.adapters.patching.hooks import Hooks
from tidegate.adapters.sglang import targets

LOGIT_BYTES = 4
# For each logit, V4's plain-torch path holds a key as gathered, in fp8 and in bf16, and a few scores for each head.
TORCH_KEY_BYTES = 524
TORCH_HEAD_BYTES = 10


class LogitsBudget:
    def __init__(self) -> None:
        self._bytes: int | None = None
        self._filling = False

    @property
    def size_bytes(self) -> int | None:
        return self._bytes

    @property
    def filling(self) -> bool:
        return self._filling

    def set(self, size_bytes: int) -> None:
        self._bytes = size_bytes

    @contextlib.contextmanager
    def lowered(self, size_bytes: int) -> Iterator[None]:
        """Lower the budget for one call, whose other scratch takes the rest."""
        before = self._bytes
        self._bytes = size_bytes
        try:
            yield
        finally:
            self._bytes = before

    @contextlib.contextmanager
    def filled(self) -> Iterator[None]:
        """Have tiles fill the budget, for the probe.

        SGLang rounds a tile down to whole waves of the GPU, so its size is a sawtooth in the prefix, and any one shape
        may show only half of what its neighbour takes.
        """
        self._filling = True
        try:
            yield
        finally:
            self._filling = False

    def hooks(self) -> Hooks:
        return {
            targets.V41_LOGITS: self._v41,
            targets.V41_TILE_ROWS: self._tile_rows,
            targets.DSA_LOGITS: lambda original, *args, **kwargs: self._bytes or original(*args, **kwargs),
            targets.SHARED_LOGITS: self._outside_graphs,
            targets.V4_INDEXER: self._v4,
        }

    def _v41(self, original: Callable[..., int], default: int) -> int:
        """Scale the budget by the default, since the plain-torch path needs three times its tile and passes less."""
        return (
            original(default) if self._bytes is None else self._bytes * original(default) // targets.V41_DEFAULT_BYTES
        )

    def _tile_rows(self, original: Callable[..., int], rows: int, width: int, *, heads: int, budget_bytes: int) -> int:
        rounded = original(rows, width, heads=heads, budget_bytes=budget_bytes)
        if not self._filling:
            return rounded
        step = original(rows + 128, width, heads=heads, budget_bytes=1)  # the kernel's alignment
        return max(rounded, min(rows, budget_bytes // (LOGIT_BYTES * width) // step * step))

    def _outside_graphs(self, original: Callable[..., int], **kwargs: Any) -> int:
        """Apply the budget only outside graphs, each of which is replayed with the tiles that it was captured with."""
        return self._bytes if self._bytes and kwargs.get("allow_sync") else original(**kwargs)

    def _v4(
        self,
        forward: Callable[..., None],
        backend: Any,
        x: Any,
        q_lora: Any,
        c4_indexer: Any,
        forward_batch: Any,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """Without DeepGEMM, as on sm_12x, SGLang plans no tiles for V4. Its loop over them takes any kernel, though."""
        with contextlib.ExitStack() as undo:
            if self._bytes and not forward_batch.forward_mode.is_idle():
                metadata = backend.forward_metadata.indexer_metadata
                rows = min(len(x), len(q_lora), len(backend.forward_metadata.core_metadata.positions))
                if (tile_rows := self._v4_tile_rows(metadata, rows, c4_indexer.n_heads)) < rows:
                    undo.callback(vars(metadata).update, deep_gemm_metadata=None, rows_per_chunk=None)
                    metadata.deep_gemm_metadata = [None] * math.ceil(rows / tile_rows)
                    metadata.rows_per_chunk = tile_rows
            forward(backend, x, q_lora, c4_indexer, forward_batch, *args, **kwargs)

    def _v4_tile_rows(self, metadata: Any, rows: int, heads: int) -> int:
        from sglang.srt.environ import envs

        is_padded = rows != len(metadata.compressed_seq_lens)  # SGLang's loop does not take that
        if metadata.deep_gemm_metadata is not None or is_padded:
            return rows
        logit_bytes = LOGIT_BYTES
        if envs.SGLANG_FP8_PAGED_MQA_LOGITS_TORCH.get() and not envs.SGLANG_OPT_USE_TILELANG_INDEXER.get():
            logit_bytes = TORCH_KEY_BYTES + heads * TORCH_HEAD_BYTES
        # It gives no budget in a graph, or for so few rows of plain logits that none is needed.
        budget_bytes = metadata._mqa_logits_budget(num_rows=rows * logit_bytes // LOGIT_BYTES)
        if budget_bytes is None:
            return rows
        most_rows = max(1, int(budget_bytes // (logit_bytes * metadata.max_compressed_seq_len)))
        if self._filling:
            return most_rows
        return math.ceil(rows / math.ceil(rows / most_rows))  # TileLang would compile a kernel for a small last tile
