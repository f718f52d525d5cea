"""Older builds, forks, and pipeline and data parallel layouts, each on a real engine."""

import math
import time
import urllib.error

import pytest

from tests.support import older_builds, vllm_builds
from tests.support.models import greedy_by_transformers
from tests.support.serve import Served, eventually, prompt_of
from tests.support.sglang_scripts import printed_by

pytestmark = pytest.mark.engine
slow = pytest.mark.slow
PROMPT, STALL_S = prompt_of(3000, seed=1), 20


@pytest.fixture(scope="module")
def right_tokens(sglang_python, tiny_llama):
    return greedy_by_transformers(sglang_python, tiny_llama, PROMPT, 8)


@pytest.fixture
def serve(tiny_llama, tmp_path):
    def start(config, adapter=None):
        if adapter:
            (tmp_path / "fork.py").write_text(f"def install(module): {adapter}")
            config["adapters"] = [{"file": "fork.py", "module": "sglang.srt.managers.scheduler"}]
        if config.get("engine") == "vllm":
            config = {"python": vllm_builds.cpu_python(), "memory": {"kv": "64MiB"}, **config}
        base = {"model": tiny_llama, "device": "cpu", "max_context_tokens": 12000, "stall_timeout_s": STALL_S}
        return Served(tmp_path, base | config)

    return start


def every_rank_releases(served):
    """Replicas take requests in turn, or by their load."""
    seeds = iter(range(2, 100))

    def released():
        served.complete([prompt_of(1100, next(seeds)) for _ in range(2)])
        return all(served.metric("tidegate_empty_cache_total").values())

    return eventually(released)


def stays_up_while_idle(served):
    time.sleep(STALL_S * 1.3)
    status = served.json("status")
    return (status["state"], status["restarts"]) == ("ready", 0)


@slow
@pytest.mark.parametrize(("build", "mode"), [("sglang-0.5.20", "guard"), ("vllm-0.30.0", "manage")])
def test_an_older_build_serves_with_releases_and_metrics(serve, right_tokens, build, mode):
    config = older_builds.config(build) | {"memory": {"kv": "12288 tokens"}}
    config["env"] |= {"SGLANG_ADMIN_API_KEY": "operators-key"}
    with serve(config) as served:
        status = served.ready().json("status")
        assert (status["mode"], status["kv_tokens"], status["generation"]) == (mode, 12288, 1)
        assert any(note.startswith("no kv, probe, resize: ") for note in status["notes"]) == (mode == "guard")
        served.set("chunk_tokens=512", "empty_cache_tokens=2048")

        def metric(name):
            return served.metric(f"tidegate_{name}")[0]

        steps, releases = metric("prefill_steps_total"), metric("empty_cache_total")
        assert served.greedy(PROMPT, 8) == right_tokens
        eventually(lambda: (metric("prefill_steps_total") - steps, metric("empty_cache_total") - releases) == (6, 3))
        eventually(lambda: served.metric("tidegate_prompt_tokens_total").get(0, 0) >= len(PROMPT), 10)
        assert metric("output_tokens_total") > 0 and 0 <= metric("kv_usage_ratio") <= 1
        assert metric("memory_reserved_bytes") > 0 == metric("governor_faults_total")
        if config["engine"] == "sglang":
            with pytest.raises(urllib.error.HTTPError, match="401"):
                served.request("/set_internal_state", {"server_args": {}})


@slow
@pytest.mark.parametrize(
    "config",
    [
        {"parallel": {"pp": 2, "nodes": 2}, "memory": {"limit": "2GiB", "floor": "512MiB"}},
        {"parallel": {"dp": 2, "tp": 2}, "memory": {"kv": "12288 tokens"}},
        {"engine": "vllm", "parallel": {"pp": 2}},
        {"engine": "vllm", "parallel": {"dp": 2, "nodes": 2}},
    ],
    ids=["sglang-pp", "sglang-dp", "vllm-pp", "vllm-dp"],
)
def test_a_layout_that_cannot_be_managed_is_guarded(serve, right_tokens, config):
    with serve(config) as served:
        status = served.ready().json("status")
        ranks = math.prod(config["parallel"].get(kind, 1) for kind in ("tp", "pp", "dp"))
        assert (status["mode"], [rank["rank"] for rank in status["ranks"]]) == ("guard", [*range(ranks)])
        served.set("empty_cache_tokens=1024", *["chunk_tokens=512"] * ("chunks" in status["levers"]))
        assert served.greedy(PROMPT, 8) == right_tokens
        assert every_rank_releases(served) and stays_up_while_idle(served)
        assert all(size > 0 for size in served.metric("tidegate_memory_headroom_bytes").values())
        assert "sizes its own" in served.cli("budget").stderr
        assert {host for _, host in served.listeners()} == {"127.0.0.1"}


@slow
def test_a_fork_with_no_hook_for_knobs_still_releases_and_does_not_pass_for_stuck(serve):
    fork = "module.Scheduler.set_internal_state = lambda self, other_name: None"
    with serve({"memory": {"kv": "12288 tokens"}}, fork) as served:
        assert served.ready().json("status")["levers"] == ["ceiling", "cap", "release", "logits"]
        assert "no hook" in served.cli("set", "chunk_tokens=512").stderr
        served.complete(prompt_of(8300, seed=1))
        eventually(lambda: served.metric("tidegate_empty_cache_total")[0])
        assert stays_up_while_idle(served)


@slow
def test_a_fork_whose_insides_break_the_probe_is_launched_again_and_guarded(serve, right_tokens):
    module = "__import__('importlib').import_module('sglang.srt.managers.scheduler_components.post_capture_transient')"
    with serve({"memory": {"kv": "12288 tokens"}}, f"{module}._ProbeTreeCache = lambda: None") as served:
        status = served.ready().json("status")
        assert (status["mode"], status["generation"], status["restarts"]) == ("guard", 2, 0)
        assert "a managed boot failed" in status["notes"][-1] and "TypeError" in status["notes"][-1]
        assert served.greedy(PROMPT, 8) == right_tokens


_ALLOCATES_CACHE = {"sglang": "sglang.srt.mem_cache.memory_pool", "vllm": "vllm.v1.worker.utils"}
_OWN_ZEROS = """
import types, torch
def install(module):
    module.torch = types.SimpleNamespace(**vars(torch) | {"zeros": lambda *a, **k: torch.empty(*a, **k).zero_()})
"""


@slow
@pytest.mark.parametrize(("engine", "mode"), [("sglang", "auto"), ("vllm", "manage")])
def test_a_fork_that_allocates_its_cache_another_way_is_managed_with_one_size(
    serve, right_tokens, tmp_path, engine, mode
):
    (tmp_path / "zeros.py").write_text(_OWN_ZEROS)
    memory = {"mode": mode, "kv": "12288 tokens", "limit": "4GiB", "probe": False}
    adapters = [{"file": "zeros.py", "module": _ALLOCATES_CACHE[engine]}]
    with serve({"engine": engine, "memory": memory, "adapters": adapters}) as served:
        status = served.ready().json("status")
        assert (status["mode"], status["generation"], status["restarts"]) == ("manage", 2, 0)
        assert "holds" in status["levers"] and status["notes"][-1].startswith("no resize: ")
        assert "does not allocate" in served.cli("set", "kv_tokens=16384").stderr
        assert served.greedy(PROMPT, 8) == right_tokens


@slow
def test_under_a_limit_a_guarded_sglang_counts_a_daemons_weights_once(sglang_python, tmp_path):
    where_the_limit_binds, where_the_card_does = printed_by(sglang_python, "ceiling_with_daemon.py", tmp_path)
    assert (where_the_limit_binds, where_the_card_does) == (40, 36)
