"""The kept KV cache with other kinds of model and launch. Each test boots a real engine, most of them twice."""

import json
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.support import kept, vllm_builds
from tests.support.containers import IMAGE, Podman
from tests.support.kept import ServedWithKeptCache
from tests.support.models import CHAT_MODEL, make_llama
from tests.support.serve import IN_ENGINE, eventually, prompt_of

pytestmark = [pytest.mark.engine, pytest.mark.slow]
PROMPT = prompt_of(1300, "kept")


def speculation(**settings):
    return f"--speculative-config={json.dumps({'num_speculative_tokens': 2, **settings})}"


def assert_outlasts_a_kill(served):
    expected = served.ready().ordinary_hit(PROMPT)
    served.crash()
    assert served.answer(PROMPT) == expected and served.kept()["adopted_tokens"] >= expected.cached_tokens
    assert served.json("status")["generation"] == 2


@pytest.mark.parametrize(
    ("kind", "flags", "more"),
    [
        pytest.param("windows", (), {"parallel": {"tp": 2, "nodes": 2}}, id="window on two workers"),
        pytest.param("hybrid", ("--dtype=bfloat16", "--max-num-seqs=4"), {"parallel": {"tp": 2}}, id="hybrid"),
        pytest.param("tiny", (speculation(method="draft_model", model="MODEL"),), {}, id="draft model"),
    ],
)
def test_a_prefix_outlasts_a_kill_exactly(sglang_python, tmp_path, kind, flags, more):
    model = make_llama(sglang_python, tmp_path / "model", kind)
    config = kept.config("vllm", model, tmp_path, *(flag.replace("MODEL", model) for flag in flags), **more)
    with ServedWithKeptCache(tmp_path, config) as served:
        assert_outlasts_a_kill(served)


def test_a_window_of_sglang_outlasts_a_kill_exactly(sglang_python, tmp_path):
    attention = "sglang.srt.layers.attention.torch_native_backend"
    adapters = [{"file": str(IN_ENGINE / "windows_on_cpu.py"), "module": attention}]
    model = make_llama(sglang_python, tmp_path / "model", "windows")
    config = kept.config("sglang", model, tmp_path, "--page-size=16", adapters=adapters)
    with ServedWithKeptCache(tmp_path, config) as served:
        assert_outlasts_a_kill(served)


def test_real_weights_keep_their_prefix_and_their_budget_and_the_agents_death_frees_all(tmp_path):
    """With no size stated, the cache takes a share of what is available, which the held memory must not lower."""
    memory = {"floor": f"{(psutil.virtual_memory().available >> 20) - 5120}MiB"}
    with ServedWithKeptCache(tmp_path, kept.config("vllm", CHAT_MODEL, tmp_path, memory=memory)) as served:
        first = served.ready().json("budget")
        assert_outlasts_a_kill(served)
        assert served.json("budget")["kv_tokens"] == pytest.approx(first["kv_tokens"], rel=0.15)
        assert "checking the stored profile" in served.output
        inodes = {file.stat().st_ino for file in served.held_files()}
        assert len(kept.holders_of(inodes)) == 2
        served.process.kill()
        eventually(lambda: not kept.holders_of(inodes), 30)


def test_it_works_beside_the_disk_and_a_lora_is_left_out(sglang_python, tiny_llama, tmp_path):
    subprocess.run([sglang_python, IN_ENGINE / "tiny_lora.py", tiny_llama, tmp_path / "lora"], check=True)
    flags = ("--enable-lora", "--dtype=bfloat16", f"--lora-modules=tuned={tmp_path / 'lora'}")
    disk = {"disk": {"path": str(tmp_path / "kv"), "size": "1GiB"}}
    with ServedWithKeptCache(tmp_path, kept.config("vllm", tiny_llama, tmp_path, *flags, prefix_cache=disk)) as served:
        served.ready().answer(PROMPT, model="tuned")
        assert served.answer(PROMPT, model="tuned").cached_tokens > 0 and served.kept()["tokens"] == 0
        assert_outlasts_a_kill(served)
        assert served.answer(PROMPT, model="tuned").cached_tokens == 0


def test_the_memory_outlasts_a_container(tiny_llama, tmp_path, monkeypatch):
    environment = Path(vllm_builds.cpu_python()).parents[1]
    container = {"image": IMAGE, "args": ["-v", f"{environment}:{environment}"]}
    with Podman() as podman:
        monkeypatch.setenv("PATH", podman.path)
        with ServedWithKeptCache(
            tmp_path, kept.config("vllm", tiny_llama, tmp_path, container=container, adapters=[])
        ) as served:
            assert_outlasts_a_kill(served)


def test_an_engine_whose_cache_cannot_be_kept_serves_and_no_memory_is_held(tiny_llama, tmp_path):
    config = kept.config("vllm", tiny_llama, tmp_path, "--no-enable-prefix-caching")
    with ServedWithKeptCache(tmp_path, config) as served:
        assert "keep no prefixes: it needs vLLM's prefix cache" in served.ready().cli("status").stdout
        assert served.answer(PROMPT).cached_tokens == 0 and not served.held_files()
