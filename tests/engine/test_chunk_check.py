"""These models do not run on a CPU, so the engines' own classes get made-up states."""

import pytest

from tests.support import vllm_builds
from tests.support.scripts import failed_cases

pytestmark = [pytest.mark.engine, pytest.mark.slow]


def test_sglang_finds_nan_in_tokens_that_skip_the_last_layers(sglang_python):
    assert failed_cases(sglang_python, "tests.support.in_engine.sglang_chunk_check") == {}


def test_vllm_finds_nan_in_tokens_that_skip_the_last_layers():
    assert failed_cases(vllm_builds.cpu_python(), "tests.support.in_engine.vllm_chunk_check") == {}
