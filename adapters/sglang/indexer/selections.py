"""SGLang's three selections over a whole prefix. Each class has the parameters of the function that it replaces."""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from sglang.kernels.ops.attention.dsv4.candidate_blocks import candidate_topk
from sglang.kernels.ops.attention.dsv4.candidate_table import CANDIDATE_BLOCK_SIZE
from sglang.srt.environ import envs

from tidegate.adapters.sglang.indexer import kernels
from tidegate.adapters.sglang.indexer.kernels import Vectors
from tidegate.adapters.sglang.indexer.shortlist import MERGE_BYTES, SLOT_BYTES, Shortlist
from tidegate.adapters.sglang.indexer.tiling import Band, Batch, StockCost, StreamCost, Tiling, bands
from tidegate.adapters.sglang.indexer.windows import Window, scan

MOST_PICKS = 2048  # of SGLang's top-k kernel
BLOCK_SIZES = (1, 2, 4, 8, 16, 32, 64)
EXACT_WITH_FREE_TIES = 1  # a merge cannot keep what the kernel's other modes do about ties


@dataclass
class Selection(abc.ABC):
    data: Any  # SGLang's DeepGEMMPrefillData
    kv: Vectors

    @property
    def batch(self) -> Batch:
        return Batch(self.data.rows_per_request, self.data.lens_per_request, self.data.q_fp4.shape[1])

    @abc.abstractmethod
    def can_stream(self) -> bool: ...

    @abc.abstractmethod
    def costs(self) -> tuple[StockCost, StreamCost]: ...

    @abc.abstractmethod
    def result_bytes(self) -> int:
        """Return the size of the result. That is no scratch, and the same on both paths."""

    @abc.abstractmethod
    def stream(self, tiling: Tiling) -> Any:
        """Returns what SGLang's function does."""

    def _as_columns(self, positions: torch.Tensor, band: Band) -> torch.Tensor:
        return torch.where(positions < 0, -1, positions + self.data.request_starts[band.rows, None])


@dataclass
class Full(Selection):
    """Each row's best positions, into `out`."""

    out: torch.Tensor
    selector: Any

    def can_stream(self) -> bool:
        return _can_merge(self.selector)

    def costs(self) -> tuple[StockCost, StreamCost]:
        k = self.out.shape[1]
        return StockCost(4), StreamCost(4, k * MERGE_BYTES, k * SLOT_BYTES, 4 * k)

    def result_bytes(self) -> int:
        return 0

    def stream(self, tiling: Tiling) -> None:
        for band in bands(self.batch, tiling):
            self._stream_band(band, tiling)

    def _stream_band(self, band: Band, tiling: Tiling) -> None:
        out = self.out[band.rows]
        positions = Shortlist(self.selector, out.shape[0], out.shape[1], tiling.slots, out.device)
        scan(self.data, self.kv, band, tiling.columns, lambda at: positions.add(at.logits, at.lens, at.first))
        out.copy_(positions.best()[1])


@dataclass
class Publish(Selection):
    """Each row's best positions, as columns of `kv`, and its best blocks for the layers that follow."""

    topk: int
    topk_blocks: int
    block_size: int
    selector: Any
    fast_block_topk: bool = False

    @property
    def kept_blocks(self) -> int:
        return min(self.topk_blocks, -(-max(self.data.lens_per_request) // self.block_size))

    @property
    def blocks_ascend(self) -> bool:
        """Otherwise the best comes first. A consumer relies on the one order, and breaks ties by the other."""
        return self.fast_block_topk and self.block_size == CANDIDATE_BLOCK_SIZE

    def can_stream(self) -> bool:
        return _can_merge(self.selector) and 0 < self.topk_blocks <= MOST_PICKS and self.block_size in BLOCK_SIZES

    def costs(self) -> tuple[StockCost, StreamCost]:
        kept = self.kept_blocks
        maximum_bytes = 4 / self.block_size
        if self.blocks_ascend:
            stock = StockCost(4 + maximum_bytes, closing_row_bytes=16 * kept)
        else:  # it pads a copy of the logits, and holds the maxima twice
            stock = StockCost(8 + 2 * maximum_bytes, 32 * kept)
        k = self.topk + kept
        return stock, StreamCost(4 + maximum_bytes, k * MERGE_BYTES, k * SLOT_BYTES, 6 * k)

    def result_bytes(self) -> int:
        return 4 * self.batch.rows * (self.topk + self.kept_blocks)

    def stream(self, tiling: Tiling) -> Vectors:
        selected = self.data.empty_selection(self.topk)
        blocks = selected.new_empty((self.batch.rows, self.kept_blocks))
        for band in bands(self.batch, tiling):
            selected[band.rows], blocks[band.rows] = self._stream_band(band, tiling)
        return selected, blocks

    def _stream_band(self, band: Band, tiling: Tiling) -> Vectors:
        size = self.block_size
        rows = band.rows.stop - band.rows.start
        positions, blocks = (
            Shortlist(self.selector, rows, k, tiling.slots, self.kv[0].device) for k in (self.topk, self.kept_blocks)
        )

        def visit(window: Window) -> None:
            counts = (window.lens + (size - 1)) // size
            positions.add(window.logits, window.lens, window.first)
            blocks.add(kernels.block_maxima(window.logits, window.left, size), counts, window.first // size)

        scan(self.data, self.kv, band, tiling.columns, visit)
        maxima, ids = blocks.best()
        if self.blocks_ascend:
            order = ids.masked_fill(ids < 0, torch.iinfo(torch.int32).max).argsort(dim=1)
        else:
            order = maxima.argsort(dim=1, descending=True)
        return self._as_columns(positions.best()[1], band), ids.gather(1, order)


@dataclass
class Consume(Selection):
    """Each row's best positions within its published blocks, as columns of `kv`."""

    topk: int
    blocks: torch.Tensor
    block_size: int
    topk_op: Callable[..., Vectors]

    def can_stream(self) -> bool:
        return bool(self.blocks.shape[1])

    def costs(self) -> tuple[StockCost, StreamCost]:
        kept = self.blocks.shape[1]
        candidates = kept * self.block_size
        closing_bytes = 8 * kept + 64 * self.topk
        stock = StockCost(4, 6 * candidates + 32 * kept + closing_bytes)
        return stock, StreamCost(4, 4 * candidates, 0, closing_bytes // 4)

    def result_bytes(self) -> int:
        return 4 * self.batch.rows * self.topk

    def stream(self, tiling: Tiling) -> torch.Tensor:
        selected = self.data.empty_selection(self.topk)
        for band in bands(self.batch, tiling):
            selected[band.rows] = self._stream_band(band, tiling)
        return selected

    def _stream_band(self, band: Band, tiling: Tiling) -> torch.Tensor:
        """Score one band. The candidates are few enough to keep them all, so there is nothing to merge."""
        blocks = self.blocks[band.rows]
        size = self.block_size
        scores = blocks.new_full((blocks.shape[0], blocks.shape[1] * size), -torch.inf, dtype=torch.float32)

        def visit(window: Window) -> None:
            kernels.copy_candidates(window.logits, window.lens, window.first, blocks, size, scores)

        scan(self.data, self.kv, band, tiling.columns, visit)
        return self._as_columns(candidate_topk(scores, blocks, self.topk, size, topk_op=self.topk_op), band)


def _can_merge(selector: Any) -> bool:
    return bool(selector.backend.is_sgl_kernel() and envs.SGLANG_TOPK_V2_MODE.get() == EXACT_WITH_FREE_TIES)
