"""SGLang's real pools for MLA and sparse attention, made for a resize. No model runs on them."""

import pytest

from tests.support.models import make_llama
from tests.support.sglang_scripts import printed_by

pytestmark = [pytest.mark.engine, pytest.mark.slow]


@pytest.fixture(scope="module")
def results(sglang_python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pools")
    return printed_by(sglang_python, "sglang_pools.py", folder, make_llama(sglang_python, folder / "model"))


def test_each_takes_the_memory_of_a_stock_pool_and_moves_whole_pages_and_nothing_else(results):
    right = {"why_fixed": "", "more_bytes": 0, "moved": True, "requests_untouched": True}
    assert results["pools"] and {name: pool for name, pool in results["pools"].items() if pool != right} == {}


def test_under_dcp_a_draft_models_pool_keeps_the_agreed_size(results):
    assert results["draft_under_dcp"]["more_tokens"] == 0 and "DCP" in results["draft_under_dcp"]["why_fixed"]


def test_a_fork_with_a_buffer_that_a_resize_would_miss_is_noticed(results):
    assert "does not allocate all of a DSATokenToKVPool" in results["fork"]


def test_a_subclass_of_the_compressed_pool_keeps_the_agreed_size(results):
    stock, subclass = results["compressed"]
    assert stock == {"why_fixed": "", "pages": 16}  # twice the agreed size, as for any model with a window
    assert subclass == {"why_fixed": "this cache is a Ernie5_5TokenToKVPool", "pages": 8}


@pytest.mark.parametrize(("case", "why"), [("windowed_draft", "draft model's"), ("side_cache", "MiniCPM")])
def test_a_cache_whose_slots_are_also_used_elsewhere_is_not_resized(results, case, why):
    without, with_it = results[case]
    assert without == "" and why in with_it


def test_deepseeks_scratch_is_out_of_the_way_during_a_release_and_comes_back_empty_at_its_size(results):
    assert results["scratch"] == {"gone": True, "rows": 300, "head_filled": False, "unused": None}


def test_every_table_follows_the_moved_pages_unless_one_of_them_is_in_no_table(results):
    tables = [[8, 7], [], [13, 16, 17, 18, 19, 6], [14], [4, 5, 8], [9, 12, 15]]
    assert results["renumbered"] == [True, True, tables]
