"""`DecodeGraphCache` on real CUDA graphs: its tokens, failed captures, its memory, and the governor's say in it."""

import pytest

from tests.support.gpu import engine_python
from tests.support.graph_cases import CASES, run_cases

pytestmark = [pytest.mark.engine, pytest.mark.gpu]


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    """A function, so that nothing starts before the test is known to have a GPU."""
    errors = {}

    def error_of(case):
        if not errors:
            errors.update(run_cases(engine_python("sglang"), "cuda", tmp_path_factory.mktemp("graphs")))
        return errors[case]

    return error_of


@pytest.mark.parametrize("case", CASES)
def test_on_a_gpu(errors, case):
    assert errors(case) is None, errors(case)
