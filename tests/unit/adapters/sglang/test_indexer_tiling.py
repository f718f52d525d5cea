import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tidegate.adapters.sglang.indexer.tiling import (
    Batch,
    Gpu,
    StockCost,
    StockTiles,
    StreamCost,
    Tiling,
    bands,
    choose,
)
from tidegate.controller.config.units import MIB

HOPPER, SPARK = Gpu(4, 132, widens=True), Gpu(4, 48, widens=False)
TOP_512 = StockCost(4), StreamCost(4, 6144, 4096, 2048)


def chunk_at(keys, budget_mib, gpu=HOPPER, rows=2048):
    return choose(Batch([rows], [keys], 32), gpu, *TOP_512, budget_mib * MIB)


@pytest.mark.parametrize("gpu", [HOPPER, SPARK])
@pytest.mark.parametrize("budget_mib", [32, 256])
def test_a_long_prefix_streams_in_whole_waves(gpu, budget_mib):
    tiling = chunk_at(1 << 20, budget_mib, gpu)
    assert tiling.rows == gpu.wave_rows and budget_mib * MIB / 2 < 4 * tiling.rows * tiling.columns < budget_mib * MIB


@pytest.mark.parametrize(("keys", "budget_mib"), [(2048, 256), (1 << 16, 256), (1 << 19, 2048)])
def test_the_engine_keeps_tiles_that_fill_the_gpu_in_what_its_widened_keys_leave(keys, budget_mib):
    choice = chunk_at(keys, budget_mib)
    assert isinstance(choice, StockTiles)
    assert 4 * keys * HOPPER.wave_rows <= choice.logits_bytes <= budget_mib * MIB - 132 * keys


def test_a_few_rows_stream_only_if_the_engine_could_not_widen_their_keys():
    assert isinstance(chunk_at(1 << 20, 256, rows=8), Tiling)
    assert isinstance(chunk_at(1 << 20, 512, rows=8), StockTiles)
    assert isinstance(chunk_at(1 << 20, 256, SPARK, rows=8), StockTiles)


def test_a_tiny_budget_costs_rows_and_one_that_holds_no_tile_is_left_to_the_engine():
    assert 0 < chunk_at(1 << 20, 1).rows < HOPPER.wave_rows
    assert choose(Batch([2048], [1 << 20], 32), HOPPER, *TOP_512, 1000) == StockTiles(1000)


def test_short_requests_share_a_band():
    assert len(list(bands(Batch([10] * 100, [50] * 100, 32), Tiling(528, 4096, 4)))) == 2


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 700)), max_size=8))
def test_bands_cover_each_row_once_with_its_keys_and_only_one_request_takes_several_windows(requests):
    batch, tiling = Batch([rows for rows, _ in requests], [keys for _, keys in requests], 32), Tiling(12, 512, 2)
    edges = itertools.pairwise(itertools.accumulate(batch.keys_per_request, initial=0))
    keys_of_row = [edge for edge, rows in zip(edges, batch.rows_per_request, strict=True) for _ in range(rows)]
    all_bands = list(bands(batch, tiling))
    assert [row for band in all_bands for row in range(band.rows.start, band.rows.stop)] == list(range(batch.rows))
    for band in all_bands:
        band_keys = keys_of_row[band.rows]
        assert len(band_keys) <= tiling.rows and (band_keys[0][0], band_keys[-1][1]) == (
            band.keys.start,
            band.keys.stop,
        )
        assert len(set(band_keys)) == 1 or band.keys.stop - band.keys.start <= tiling.columns
