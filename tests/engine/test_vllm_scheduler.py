import pytest

from tests.support import older_builds, vllm_builds
from tests.support.scripts import failed_cases

pytestmark = pytest.mark.engine


@pytest.mark.parametrize(
    "build", ["official", *(pytest.param(name, marks=pytest.mark.slow) for name in ("cpu", "vllm-0.30.0"))]
)
def test_the_real_scheduler_starves_and_throttles_nothing_under_any_chunk(build, tiny_llama, monkeypatch):
    if build == "official":  # its scheduler is pure Python, and runs on the other build's libraries
        monkeypatch.setenv("PYTHONPATH", str(vllm_builds.OFFICIAL_SOURCES))
    elif build != "cpu":
        monkeypatch.setenv("PYTHONPATH", str(older_builds.FOLDER / build))
    script = "tests.support.in_engine.vllm_scheduler"
    assert failed_cases(vllm_builds.cpu_python(), script, MODEL=tiny_llama, VLLM_TARGET_DEVICE="cpu") == {}
