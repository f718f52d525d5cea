import pytest

from tests.support.scripts import failed_cases

pytestmark = pytest.mark.engine


def test_in_tritons_interpreter_it_finds_nan_in_a_requests_own_keys_and_nowhere_else(sglang_python):
    assert failed_cases(sglang_python, "tests.support.in_engine.key_scan", TRITON_INTERPRET="1") == {}


@pytest.mark.slow
def test_sglangs_window_is_read_in_its_own_pool(sglang_python):
    assert failed_cases(sglang_python, "tests.support.in_engine.sglang_key_scan", TRITON_INTERPRET="1") == {}
