import pytest

from tests.support.scripts import failed_cases

pytestmark = pytest.mark.engine


def test_no_page_of_sglang_is_adopted_with_other_content_than_it_was_published_with(sglang_python, tiny_llama):
    assert failed_cases(sglang_python, "tests.support.in_engine.sglang_kept", MODEL=tiny_llama) == {}
