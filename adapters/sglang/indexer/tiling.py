"""Decide how a batch's `[rows, positions]` logits are cut up within a budget, and by whom. Pure.

The scoring kernel gives each SM a few rows, and so takes as long for four rows as for a *wave*, which occupies every
SM. SGLang's tiles span the whole prefix and lose rows as it grows. A streamed tile keeps its wave and loses columns.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

COLUMN_STEP = 256  # DeepGEMM pads each row of logits to this
SLOTS = 4
SPARE_FRACTION = 1 / 16  # of the budget, for the allocator's rounding and the vectors with one entry a row
WIDE_BYTES = 132  # an index vector in fp8, with its scale
WIDENING_BYTES = 448  # what SGLang holds for each vector while it widens them


@dataclass(frozen=True)
class Batch:
    rows_per_request: Sequence[int]
    keys_per_request: Sequence[int]
    heads: int

    @property
    def rows(self) -> int:
        return sum(self.rows_per_request)

    @property
    def keys(self) -> int:
        return sum(self.keys_per_request)

    @property
    def width(self) -> int:
        return round_up(max(self.keys_per_request, default=0), COLUMN_STEP)


@dataclass(frozen=True)
class Gpu:
    rows_per_sm: int
    sms: int
    widens: bool  # it has no fp4 arithmetic, so queries and keys are scored as fp8

    @property
    def wave_rows(self) -> int:
        return self.rows_per_sm * self.sms


@dataclass(frozen=True)
class StockCost:
    """Upper bounds on what SGLang's own selection holds, its operands aside."""

    logit_bytes: float
    row_bytes: int = 0  # for each row of a tile
    closing_row_bytes: int = 0  # for each row of the batch, after the last tile


@dataclass(frozen=True)
class StreamCost:
    """The same for a streamed selection."""

    logit_bytes: float
    row_bytes: int
    slot_bytes: int  # for each row and slot
    least_columns: int  # a band's closing steps take their memory where its last tile was


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int
    slots: int  # so many windows' best positions pile up before they are merged


@dataclass(frozen=True)
class StockTiles:
    """SGLang's own path is to run, with this budget for its logits."""

    logits_bytes: int


@dataclass(frozen=True)
class Band:
    """Rows that are scored together: some of one request's, or those of several whose keys fit into one window."""

    rows: slice
    keys: slice


def choose(batch: Batch, gpu: Gpu, stock: StockCost, stream: StreamCost, budget_bytes: int) -> Tiling | StockTiles:
    """SGLang's own path, unless it needs more waves to stay within the budget, or cannot stay within it."""
    rows = stock_rows(batch, gpu, stock, budget_bytes)
    tiling = fit(batch, gpu, stream, budget_bytes)
    if rows and (tiling is None or _waves(batch, gpu, rows) <= _waves(batch, gpu, tiling.rows)):
        return StockTiles(rows * batch.width * 4)
    return tiling or StockTiles(budget_bytes)


def stock_rows(batch: Batch, gpu: Gpu, cost: StockCost, budget_bytes: int) -> int:
    """Return the most rows of a tile with which all of SGLang's scratch fits. It widens every key before any tile."""
    if max(batch.keys * WIDENING_BYTES * gpu.widens, batch.rows * cost.closing_row_bytes) > budget_bytes:
        return 0
    query_bytes = batch.heads * (WIDENING_BYTES + WIDE_BYTES) * gpu.widens
    row_bytes = query_bytes + cost.row_bytes + batch.width * cost.logit_bytes
    rows = int((budget_bytes - batch.keys * WIDE_BYTES * gpu.widens) / row_bytes)
    return rows // gpu.rows_per_sm * gpu.rows_per_sm


def fit(batch: Batch, gpu: Gpu, cost: StreamCost, budget_bytes: int) -> Tiling | None:
    """Choose a wave of rows by as many columns as the budget allows. Only a very small budget costs rows."""
    rows = min(gpu.wave_rows, round_up(batch.rows, gpu.rows_per_sm))
    while rows:
        slots = SLOTS if rows * SLOTS * cost.slot_bytes <= budget_bytes // 4 else 2
        if (columns := columns_within(batch, gpu, cost, budget_bytes, rows, slots)) >= cost.least_columns:
            return Tiling(rows, columns, slots)
        rows = rows * 3 // 4 // gpu.rows_per_sm * gpu.rows_per_sm
    return None


def columns_within(batch: Batch, gpu: Gpu, cost: StreamCost, budget_bytes: int, rows: int, slots: int) -> int:
    query_bytes = batch.heads * (WIDE_BYTES + 4) * gpu.widens
    left_bytes = budget_bytes * (1 - SPARE_FRACTION) - rows * (query_bytes + cost.row_bytes + slots * cost.slot_bytes)
    column_bytes = rows * cost.logit_bytes + (WIDE_BYTES if gpu.widens else 4)
    return max(0, int(left_bytes / column_bytes)) // COLUMN_STEP * COLUMN_STEP


def bands(batch: Batch, tiling: Tiling) -> Iterator[Band]:
    """Every row once, in order."""
    band: Band | None = None
    row = key = 0
    for rows, keys in zip(batch.rows_per_request, batch.keys_per_request, strict=True):
        for start in range(row, row + rows, tiling.rows):
            stop = min(start + tiling.rows, row + rows)
            if band and stop - band.rows.start <= tiling.rows and key + keys - band.keys.start <= tiling.columns:
                band = Band(slice(band.rows.start, stop), slice(band.keys.start, key + keys))
                continue
            if band:
                yield band
            band = Band(slice(start, stop), slice(key, key + keys))
        row = row + rows
        key = key + keys
    if band:
        yield band


def round_up(count: int, step: int) -> int:
    return -(-count // step) * step


def _waves(batch: Batch, gpu: Gpu, tile_rows: int) -> int:
    return math.ceil(batch.rows / min(tile_rows, gpu.wave_rows))
