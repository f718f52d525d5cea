"""`memory.fraction` on real engines. In observe mode the engine sizes its cache, beside the budget's own figure."""

import psutil
import pytest

from tests.support import vllm_builds
from tests.support.samples import GIB
from tests.support.serve import Served, prompt_of

pytestmark = [pytest.mark.engine, pytest.mark.slow]
HOST_BYTES = psutil.virtual_memory().total
# SGLang goes by the host's free memory, so it is shown a host on which no other process comes and goes.
_QUIET_HOST = """
import psutil
def install(module):
    memory, process = psutil.virtual_memory(), psutil.Process()
    psutil.virtual_memory = lambda: memory._replace(available=memory.total - process.memory_info().rss)
"""


def serve(folder, model, engine, mode):
    """vLLM charges a rank's whole resident set to its fraction, and SGLang only what the load has taken."""
    fraction = round((1.5 * GIB if engine == "vllm" else GIB) / HOST_BYTES, 4)
    memory = {"mode": mode, "fraction": fraction, "floor": "256MiB", "limit": "8GiB", "probe": False}
    config = {"engine": engine, "model": model, "device": "cpu", "max_context_tokens": 2048, "memory": memory}
    if engine == "vllm":
        config["python"] = vllm_builds.cpu_python()
    else:
        (folder / "quiet.py").write_text(_QUIET_HOST)
        config["adapters"] = [{"file": "quiet.py", "module": "sglang.srt.managers.scheduler"}]
    return Served(folder, config), fraction


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
def test_the_budget_comes_close_to_the_cache_that_the_engines_own_flag_makes(tiny_llama, tmp_path, engine):
    served, _ = serve(tmp_path, tiny_llama, engine, "observe")
    with served:
        its_tokens, budget = served.ready().json("status")["kv_tokens"], served.json("budget")
    print(f"{engine} made {its_tokens:,} tokens, and the budget has {budget['kv_tokens']:,}")
    assert "limited by memory.fraction" in budget["reason"]
    assert 0.9 * its_tokens < budget["kv_tokens"] <= its_tokens


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
def test_a_managed_cache_stays_within_the_fraction_at_boot_and_later(tiny_llama, tmp_path, engine):
    served, fraction = serve(tmp_path, tiny_llama, engine, "manage")
    with served:
        kv_tokens, budget = served.ready().json("status")["kv_tokens"], served.json("budget")
        assert served.complete(prompt_of(2000, seed=1))["usage"]["prompt_tokens"] == 2000
        assert f"limited by memory.fraction of {fraction}" in budget["reason"] and budget["kv_tokens"] == kv_tokens
        assert budget["ranks"][0]["offered_bytes"] < 2 * GIB
        assert "memory.fraction" in served.cli("set", f"kv_tokens={kv_tokens + 4096}").stderr
