"""The small Triton kernels around SGLang's scorer and top-k. They move and compare scores, and compute none.

Sizes and sliced tensors are not specialised on, so that no batch compiles a new variant while the engine serves.
"""

import functools

import torch
import triton
import triton.language as tl
from sglang.kernels.ops.quantization.fp4_to_fp8 import widen_fp4_to_fp8

VECTORS_PER_PROGRAM = 32
ENTRIES_PER_PROGRAM = 512
SHIFTS = 32  # a group this many binades below its vector's largest is all zeros in fp8

Vectors = tuple[torch.Tensor, torch.Tensor]  # values and scales


def _programs(entries: int, each: int = ENTRIES_PER_PROGRAM) -> int:
    return -(-entries // each)


def widen(payload: torch.Tensor, exponents: torch.Tensor) -> Vectors:
    """Compute what SGLang's `widen_fp4_to_fp8` returns, in one pass and without temporaries."""
    pairs = torch.empty(payload.shape, dtype=torch.int16, device=payload.device)
    scales = torch.empty(exponents.shape, dtype=torch.float32, device=payload.device)
    count = exponents.numel()
    _widen[(_programs(count, VECTORS_PER_PROGRAM),)](
        payload.contiguous(),
        exponents.contiguous(),
        *_widening_tables(payload.device),
        pairs,
        scales,
        count,
        SHIFTS,
        VECTORS_PER_PROGRAM,
    )
    return pairs.view(torch.float8_e4m3fn), scales


@functools.cache
def _widening_tables(device: torch.device) -> Vectors:
    """SGLang's own results for every byte at every shift, and for every exponent, so the two cannot round apart."""
    every_byte = torch.arange(256, device=device).to(torch.uint8).view(torch.int8)
    payload = every_byte.view(16, 16).repeat(SHIFTS, 4)
    shifts = torch.arange(SHIFTS, dtype=torch.int32, device=device).repeat_interleave(16)
    values, _ = widen_fp4_to_fp8(payload, 127 * 256 + 127 - shifts)  # the first group lies below the second
    _, scales = widen_fp4_to_fp8(payload[:256], torch.arange(256, dtype=torch.int32, device=device))
    return values.view(torch.int16)[:, :16].contiguous(), scales


@triton.jit(do_not_specialize=["exponents", "count"])
def _widen(
    payload: tl.tensor,
    exponents: tl.tensor,
    pair_table: tl.tensor,
    scale_table: tl.tensor,
    pairs: tl.tensor,
    scales: tl.tensor,
    count: tl.tensor,
    SHIFTS: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    vector = tl.program_id(0).to(tl.int64) * VECTORS + tl.arange(0, VECTORS)
    present = vector < count
    packed = tl.load(exponents + vector, present, 0)
    top = tl.maximum(
        tl.maximum(packed & 255, (packed >> 8) & 255), tl.maximum((packed >> 16) & 255, (packed >> 24) & 255)
    )
    byte = tl.arange(0, 64)[None, :]
    shift = tl.minimum(top[:, None] - ((packed[:, None] >> (byte // 16 * 8)) & 255), SHIFTS - 1)
    at = vector[:, None] * 64 + byte
    code = tl.load(payload + at, present[:, None], 0).to(tl.int32) & 255
    tl.store(pairs + at, tl.load(pair_table + shift * 256 + code), present[:, None])
    tl.store(scales + vector, tl.load(scale_table + top), present)


def append(
    scores: torch.Tensor, lens: torch.Tensor, picks: torch.Tensor, first: int, pile: Vectors, counts: torch.Tensor
) -> torch.Tensor:
    """Add each row's picks, as score and as `first` + column, behind its `counts` entries. Returns the new counts."""
    (rows, k) = picks.shape
    (values, ids) = pile
    grown = torch.empty_like(counts)
    _append[rows, _programs(k)](
        scores, lens, picks, values, ids, counts, grown, scores.stride(0), ids.stride(0), k, first, ENTRIES_PER_PROGRAM
    )
    return grown


@triton.jit(do_not_specialize=["score_stride", "pile_stride", "k", "first"])
def _append(
    scores: tl.tensor,
    lens: tl.tensor,
    picks: tl.tensor,
    values: tl.tensor,
    ids: tl.tensor,
    counts: tl.tensor,
    grown: tl.tensor,
    score_stride: tl.tensor,
    pile_stride: tl.tensor,
    k: tl.tensor,
    first: tl.tensor,
    ENTRIES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    entry = tl.program_id(1) * ENTRIES + tl.arange(0, ENTRIES)
    count = tl.load(counts + row)
    picked = tl.minimum(tl.load(lens + row), k)
    new = entry < picked
    column = tl.load(picks + row * k + entry, new, -1)
    value = tl.load(scores + row * score_stride + column, column >= 0, float("-inf"))
    at = row * pile_stride + count + entry
    tl.store(values + at, value, new)
    tl.store(ids + at, tl.where(column >= 0, first + column, -1), new)
    tl.store(grown + row, count + picked, tl.program_id(1) == 0)


def take(pile: Vectors, picks: torch.Tensor) -> Vectors:
    """Return the scores and ids of those entries, with -inf and -1 where a pick is -1."""
    (rows, k) = picks.shape
    (values, ids) = pile
    taken = torch.empty_like(picks, dtype=torch.float32), torch.empty_like(picks)
    _take[rows, _programs(k)](values, ids, picks, *taken, ids.stride(0), k, ENTRIES_PER_PROGRAM)
    return taken


@triton.jit(do_not_specialize=["pile_stride", "k"])
def _take(
    values: tl.tensor,
    ids: tl.tensor,
    picks: tl.tensor,
    taken_values: tl.tensor,
    taken_ids: tl.tensor,
    pile_stride: tl.tensor,
    k: tl.tensor,
    ENTRIES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    entry = tl.program_id(1) * ENTRIES + tl.arange(0, ENTRIES)
    pick = tl.load(picks + row * k + entry, entry < k, -1)
    at = row * pile_stride + pick
    tl.store(taken_values + row * k + entry, tl.load(values + at, pick >= 0, float("-inf")), entry < k)
    tl.store(taken_ids + row * k + entry, tl.load(ids + at, pick >= 0, -1), entry < k)


def block_maxima(logits: torch.Tensor, left: torch.Tensor, block_size: int) -> torch.Tensor:
    """Return each block's best logit, with +inf for a row's newest block, and nothing past it.

    `left` counts a row's positions from this window's first on, so its newest block may lie in another window.
    """
    rows = logits.shape[0]
    blocks = logits.shape[1] // block_size
    maxima = logits.new_empty((rows, blocks))
    _block_maxima[rows, _programs(blocks)](
        logits, left, maxima, logits.stride(0), blocks, block_size, ENTRIES_PER_PROGRAM
    )
    return maxima


@triton.jit(do_not_specialize=["blocks"])
def _block_maxima(
    logits: tl.tensor,
    left: tl.tensor,
    maxima: tl.tensor,
    stride: tl.tensor,
    blocks: tl.tensor,
    BLOCK: tl.constexpr,
    ENTRIES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    block = tl.program_id(1) * ENTRIES + tl.arange(0, ENTRIES)
    reach = (tl.maximum(tl.load(left + row), 0) + BLOCK - 1) // BLOCK
    seen = block < tl.minimum(reach, blocks)
    # Whole blocks are read, which keeps the loads wide. Only the newest can be partial, and its maximum is not used.
    scores = tl.load(logits + row * stride + block[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :], seen[:, None], 0.0)
    tl.store(maxima + row * blocks + block, tl.where(block == reach - 1, float("inf"), tl.max(scores, 1)), seen)


def copy_candidates(
    logits: torch.Tensor, lens: torch.Tensor, first: int, blocks: torch.Tensor, block_size: int, scores: torch.Tensor
) -> None:
    """Fill in those of `scores`, a row's candidate blocks side by side, that it sees in the window from `first` on."""
    rows, width = scores.shape
    _copy_candidates[rows, _programs(width)](
        logits, lens, blocks, scores, logits.stride(0), *blocks.stride(), width, first, block_size, ENTRIES_PER_PROGRAM
    )


@triton.jit(do_not_specialize=["blocks", "stride", "row_stride", "block_stride", "width", "first"])
def _copy_candidates(
    logits: tl.tensor,
    lens: tl.tensor,
    blocks: tl.tensor,
    scores: tl.tensor,
    stride: tl.tensor,
    row_stride: tl.tensor,
    block_stride: tl.tensor,
    width: tl.tensor,
    first: tl.tensor,
    BLOCK: tl.constexpr,
    ENTRIES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    entry = tl.program_id(1) * ENTRIES + tl.arange(0, ENTRIES)
    block = tl.load(blocks + row * row_stride + entry // BLOCK * block_stride, entry < width, -1)
    column = block * BLOCK + entry % BLOCK - first  # negative for the padding
    seen = (column >= 0) & (column < tl.load(lens + row))
    tl.store(scores + row * width + entry, tl.load(logits + row * stride + column, seen, 0.0), seen)
