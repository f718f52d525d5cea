"""SGLang's real pools for MLA and sparse attention, made for a resize. No model runs on them."""

import json
import os
import subprocess

import pytest

from tests.support.models import make_llama
from tests.support.serve import IN_ENGINE
from tidegate.workers.runtimes.staging import stage_package

pytestmark = [pytest.mark.engine, pytest.mark.slow]


@pytest.fixture(scope="module")
def found(sglang_python, tmp_path_factory):
    stage_package(folder := tmp_path_factory.mktemp("pools"))
    env = {**os.environ, "PYTHONPATH": str(folder), "SGLANG_USE_CPU_ENGINE": "1"}
    command = [sglang_python, IN_ENGINE / "sglang_pools.py", make_llama(sglang_python, folder / "model")]
    return json.loads(subprocess.check_output(command, env=env, text=True).splitlines()[-1])


def test_each_takes_the_memory_of_a_stock_pool_and_moves_whole_pages_and_nothing_else(found):
    right = {"why_fixed": "", "more_bytes": 0, "moved": True, "requests_untouched": True}
    assert found[0] and {name: own for name, own in found[0].items() if own != right} == {}


def test_under_dcp_a_draft_models_pool_keeps_the_agreed_size(found):
    assert found[1]["more_tokens"] == 0 and "DCP" in found[1]["why_fixed"]


def test_a_fork_with_a_buffer_that_a_resize_would_miss_is_not_managed(found):
    assert "does not allocate all of a DSATokenToKVPool" in found[2]
