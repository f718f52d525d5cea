"""Two real models in one host's memory, of which a raised floor leaves them little."""

import pytest

from benchmarks import models as trials
from tests.support import disk
from tests.support.models import make_llama
from tests.support.serve import BOOT_TIMEOUT_S, eventually, prompt_of

pytestmark = [pytest.mark.engine, pytest.mark.slow, pytest.mark.timeout(6 * BOOT_TIMEOUT_S)]


@pytest.fixture(scope="module")
def model(sglang_python, tmp_path_factory):
    """A token takes 16 KiB."""
    return make_llama(sglang_python, tmp_path_factory.mktemp("heads"), "heads")


def test_under_alternating_load_each_cache_takes_what_the_idle_one_gives_up(model):
    config = {"model": model, "device": "cpu", "memory": {"probe": False}, "env": {"OMP_NUM_THREADS": "1"}}
    result = trials.alternating_load(config, "cpu")
    assert result["is_met"], result


def test_two_that_do_not_fit_together_take_turns_and_find_their_prefixes_on_disk(model, tmp_path):
    config = trials.too_large_for_two(disk.config(model, tmp_path, "--enforce-eager"), "cpu")
    config["adapters"] = []
    prompt = prompt_of(1000, "turns")
    with trials.two_models("models-turns", config, "on_demand") as served:
        first = served.ready()["a"].complete(prompt, 8)
        eventually(lambda: any((tmp_path / "kv/model-a").rglob("*.rank-0/*")))
        assert served["b"].complete(prompt, 8)["choices"] == first["choices"]
        assert served.states() == {"a": "idle", "b": "ready"}
        again = served["a"].complete(prompt, 8)
        assert again["choices"] == first["choices"] and again["usage"]["prompt_tokens_details"]["cached_tokens"] > 800
        assert served.states() == {"a": "ready", "b": "idle"} and served.json("status")["restarts"] == 0
