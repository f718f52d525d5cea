"""Score a band of rows against its keys, one window at a time, on SGLang's own kernel."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from sglang.kernels.ops.attention.dsv4 import index_logits

from tidegate.adapters.sglang.indexer import kernels
from tidegate.adapters.sglang.indexer.kernels import Vectors
from tidegate.adapters.sglang.indexer.tiling import COLUMN_STEP, Band, Gpu, round_up

UNBOUNDED_BYTES = 1 << 62


@dataclass(frozen=True)
class Window:
    first: int  # the position, within each row's request, of column 0
    left: torch.Tensor  # [rows] how many positions a row sees from there on; negative if it ends earlier
    lens: torch.Tensor  # [rows] how many of them lie in this window
    logits: torch.Tensor  # [rows, columns] unwritten past `lens`


def local_gpu(heads: int) -> Gpu:
    return Gpu(
        index_logits.flat_index_logits_row_alignment(heads),
        index_logits.current_arch().num_sms,
        index_logits.flat_index_logits_widen_to_fp8(),
    )


def scores_in_fp32() -> bool:
    return bool(index_logits.index_logits_dtype() == torch.float32)


def scan(data: Any, kv: Vectors, band: Band, columns: int, visit: Callable[[Window], None]) -> None:
    """`visit` must keep no window, so that each takes the memory of the one before."""
    q = (data.q_fp4[band.rows], data.q_sf[band.rows])
    weights = data.weights[band.rows]
    if index_logits.flat_index_logits_widen_to_fp8():
        values, scales = kernels.widen(*q)
        score = functools.partial(_score_fp8, values, weights * scales)
    else:
        score = functools.partial(_score_fp4, q, weights)
    starts = data.request_starts[band.rows] - band.keys.start
    visible = data.compress_lens[band.rows]
    for start in range(band.keys.start, band.keys.stop, columns):
        first = start - band.keys.start
        count = min(columns, band.keys.stop - start)
        left = visible - first
        lens = left.clamp(0, count)
        keys = kv[0][start : start + count], kv[1][start : start + count]
        visit(Window(first, left, lens, score(keys, starts, lens, round_up(count, COLUMN_STEP))))


def _score_fp8(
    q: torch.Tensor, weights: torch.Tensor, keys: Vectors, starts: torch.Tensor, lens: torch.Tensor, width: int
) -> torch.Tensor:
    from deep_gemm import fp8_mqa_logits

    ends = starts + lens
    return fp8_mqa_logits(q, kernels.widen(*keys), weights, starts, ends, clean_logits=False, max_seqlen_k=width)


def _score_fp4(
    q: Vectors, weights: torch.Tensor, keys: Vectors, starts: torch.Tensor, lens: torch.Tensor, width: int
) -> torch.Tensor:
    ((_, logits),) = index_logits.flat_index_logits_tiles(
        q=q,
        kv=(keys[0], keys[1].clone()),  # the kernel wants its scales on a 16-byte boundary
        weights=weights,
        starts=starts,
        lengths=lens,
        context_lengths=[width],
        budget_bytes=UNBOUNDED_BYTES,
    )
    return logits
