import pytest

from tidegate.workers.engines import environments


@pytest.fixture(autouse=True)
def _needs_a_gpu():
    if environments.local_device() != "cuda":
        pytest.skip("there is no NVIDIA GPU")
