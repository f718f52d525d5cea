"""SGLang's real pools for MLA and sparse attention, made for a resize. No model runs on them."""

import pytest

from tests.support.models import make_llama
from tests.support.sglang_scripts import printed_by

pytestmark = [pytest.mark.engine, pytest.mark.slow]


@pytest.fixture(scope="module")
def found(sglang_python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pools")
    return printed_by(sglang_python, "sglang_pools.py", folder, make_llama(sglang_python, folder / "model"))


def test_each_takes_the_memory_of_a_stock_pool_and_moves_whole_pages_and_nothing_else(found):
    right = {"why_fixed": "", "more_bytes": 0, "moved": True, "requests_untouched": True}
    assert found["pools"] and {name: own for name, own in found["pools"].items() if own != right} == {}


def test_under_dcp_a_draft_models_pool_keeps_the_agreed_size(found):
    assert found["draft_under_dcp"]["more_tokens"] == 0 and "DCP" in found["draft_under_dcp"]["why_fixed"]


def test_a_fork_with_a_buffer_that_a_resize_would_miss_is_noticed(found):
    assert "does not allocate all of a DSATokenToKVPool" in found["fork"]


def test_a_subclass_of_the_compressed_pool_keeps_the_agreed_size(found):
    own, subclass = found["compressed"]
    assert own == {"why_fixed": "", "pages": 16}  # twice the agreed size, as for any model with a window
    assert subclass == {"why_fixed": "this cache is a Ernie5_5TokenToKVPool", "pages": 8}


@pytest.mark.parametrize(("case", "why"), [("windowed_draft", "draft model's"), ("side_cache", "MiniCPM")])
def test_a_cache_whose_slots_are_also_used_elsewhere_is_not_resized(found, case, why):
    without, with_it = found[case]
    assert without == "" and why in with_it
