from pathlib import Path

import pytest

from tests.support import vllm_builds
from tests.support.scripts import failed_cases

pytestmark = pytest.mark.engine


def test_in_tritons_interpreter_it_finds_nan_in_a_requests_own_keys_and_nowhere_else(sglang_python):
    assert failed_cases(sglang_python, "tests.support.in_engine.key_scan", TRITON_INTERPRET="1") == {}


@pytest.mark.slow
def test_sglangs_window_is_read_in_its_own_pool(sglang_python):
    assert failed_cases(sglang_python, "tests.support.in_engine.sglang_key_scan", TRITON_INTERPRET="1") == {}


@pytest.mark.slow
def test_both_model_runners_of_vllm_read_their_keys(sglang_python, tmp_path):
    (triton,) = Path(sglang_python).parents[1].glob("lib/python*/site-packages/triton")
    (tmp_path / "triton").symlink_to(triton)
    env = {"TRITON_INTERPRET": "1", "TRITON_FOLDER": str(tmp_path)}
    assert failed_cases(vllm_builds.cpu_python(), "tests.support.in_engine.vllm_key_scan", **env) == {}
