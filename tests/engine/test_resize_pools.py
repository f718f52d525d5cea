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
    assert found[0] and {name: own for name, own in found[0].items() if own != right} == {}


def test_under_dcp_a_draft_models_pool_keeps_the_agreed_size(found):
    assert found[1]["more_tokens"] == 0 and "DCP" in found[1]["why_fixed"]


def test_a_fork_with_a_buffer_that_a_resize_would_miss_is_noticed(found):
    assert "does not allocate all of a DSATokenToKVPool" in found[2]
