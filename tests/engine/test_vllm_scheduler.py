import pytest

from tests.support import older_builds, vllm_builds
from tests.support.scripts import failed_cases

pytestmark = pytest.mark.engine


@pytest.fixture(params=["official", *(pytest.param(name, marks=pytest.mark.slow) for name in ("cpu", "vllm-0.30.0"))])
def failed_in(request, tiny_llama, monkeypatch):
    if request.param == "official":  # its scheduler is pure Python, and runs on the other build's libraries
        monkeypatch.setenv("PYTHONPATH", str(vllm_builds.OFFICIAL_SOURCES))
    elif request.param != "cpu":
        monkeypatch.setenv("PYTHONPATH", str(older_builds.FOLDER / request.param))
    env = {"MODEL": tiny_llama, "VLLM_TARGET_DEVICE": "cpu"}
    return lambda script: failed_cases(vllm_builds.cpu_python(), f"tests.support.in_engine.{script}", **env)


@pytest.mark.slow
def test_the_real_scheduler_starves_and_throttles_nothing_under_any_chunk(failed_in):
    assert failed_in("vllm_scheduler") == {}


@pytest.mark.slow
def test_no_resize_frees_a_block_in_use_or_leaves_the_ranks_at_different_sizes(failed_in):
    assert failed_in("vllm_resizes") == {}


def test_no_block_is_adopted_with_other_content_than_it_was_published_with(failed_in, request):
    if "0.30.0" in request.node.name:
        pytest.skip("this build keeps no cache")
    assert failed_in("vllm_kept") == {}


@pytest.mark.slow
def test_no_block_comes_back_from_the_disk_with_other_content(failed_in, request):
    if "0.30.0" in request.node.name:
        pytest.skip("prefix_cache.disk refuses this build")
    assert failed_in("vllm_disk") == {}
