import pytest

from tests.support.scripts import failed_cases

pytestmark = pytest.mark.engine


@pytest.mark.slow
def test_no_page_of_sglang_is_adopted_with_other_content_than_it_was_published_with(sglang_python, tiny_llama):
    assert failed_cases(sglang_python, "tests.support.in_engine.sglang_kept", MODEL=tiny_llama) == {}


def test_states_compressed_pages_and_drafts_of_sglang_come_back_from_disk_and_from_memory(sglang_python, tiny_llama):
    assert failed_cases(sglang_python, "tests.support.in_engine.sglang_disk", MODEL=tiny_llama) == {}
