"""Prefixes on disk with other kinds of model, over a full stop, and in a container. Each test boots an engine."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.support import disk, older_builds, vllm_builds
from tests.support.containers import IMAGE, Podman
from tests.support.disk import ServedWithDisk
from tests.support.models import CHAT_MODEL, make_llama
from tests.support.serve import IN_ENGINE, prompt_of

pytestmark = [pytest.mark.engine, pytest.mark.slow]
PROMPT = prompt_of(1300, "on disk")
PROBED = {"floor": "1GiB", "kv": f"{disk.KV_TOKENS} tokens"}
GUARDED = {"floor": "1GiB", "kv": "8MiB", "mode": "guard"}


def speculation(**settings):
    return f"--speculative-config={json.dumps({'num_speculative_tokens': 2, **settings})}"


def assert_comes_back(served):
    expected = served.ordinary_hit(PROMPT)
    served.crowd_out()
    loaded_bytes = served.loaded_bytes()
    assert served.answer(PROMPT) == expected and served.loaded_bytes() > loaded_bytes
    return expected


@pytest.mark.parametrize(
    ("kind", "flags", "more"),
    [
        pytest.param("windows", (), {"parallel": {"tp": 2, "nodes": 2}}, id="window on two workers"),
        pytest.param("hybrid", ("--dtype=bfloat16", "--max-num-seqs=4"), {"parallel": {"tp": 2}}, id="hybrid"),
        pytest.param("tiny", (speculation(method="draft_model", model="MODEL"),), {}, id="draft model"),
        pytest.param("tiny", (), {"memory": PROBED}, id="after a probe"),
        pytest.param("tiny", (), {"memory": GUARDED}, id="guarded"),
    ],
)
def test_a_prefix_comes_back_exactly_and_damage_in_any_group_is_caught(sglang_python, tmp_path, kind, flags, more):
    model = make_llama(sglang_python, tmp_path / "model", kind)
    config = disk.config(model, tmp_path, *(flag.replace("MODEL", model) for flag in flags), **more)
    with ServedWithDisk(tmp_path, config) as served:
        expected = assert_comes_back(served.ready())
        served.crowd_out()
        last_group = max(file.name[-8:] for file in served.files())
        for file in served.files(f"*{last_group}", rank=0):
            disk.flip_a_bit(file)
        computed = served.answer(PROMPT)
        assert computed.cached_tokens == 0 and computed.logprobs["tokens"][0] == expected.logprobs["tokens"][0]
        assert "fails its checksum" in served.log()


@pytest.mark.parametrize("replays", [False, True])
def test_a_window_of_sglang_comes_back_exactly_and_is_then_kept_over_a_kill(sglang_python, tmp_path, replays):
    attention = "sglang.srt.layers.attention.torch_native_backend"
    adapters = [{"file": str(IN_ENGINE / "windows_on_cpu.py"), "module": attention}]
    if replays:
        tree = "sglang.srt.mem_cache.unified_radix_cache"
        adapters.append({"file": str(IN_ENGINE / "window_replay.py"), "module": tree})
    model = make_llama(sglang_python, tmp_path / "model", "windows")
    config = disk.config(model, tmp_path, "--page-size=16", engine="sglang", adapters=adapters)
    config["prefix_cache"]["keep"] = True
    with ServedWithDisk(tmp_path, config) as served:
        expected = assert_comes_back(served.ready())
        for file in served.files():
            file.unlink(missing_ok=True)
        served.crash()
        assert served.answer(PROMPT) == expected


def test_real_weights_find_their_prefix_after_a_stop_and_another_model(tiny_llama, tmp_path):
    with ServedWithDisk(tmp_path, disk.config(CHAT_MODEL, tmp_path)) as served:
        expected = served.ready().ordinary_hit(PROMPT)
    with ServedWithDisk(tmp_path, disk.config(tiny_llama, tmp_path)) as served:
        assert served.ready().answer(PROMPT).cached_tokens == 0
    with ServedWithDisk(tmp_path, disk.config(CHAT_MODEL, tmp_path)) as served:
        assert served.ready().answer(PROMPT) == expected


def test_a_lora_that_is_loaded_anew_gets_nothing_from_the_disk(sglang_python, tiny_llama, tmp_path):
    subprocess.run([sglang_python, IN_ENGINE / "tiny_lora.py", tiny_llama, tmp_path / "lora"], check=True)
    env = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    config = disk.config(tiny_llama, tmp_path, "--enable-lora", "--dtype=bfloat16", env=env)
    with ServedWithDisk(tmp_path, config) as served:
        served.ready().post("/v1/load_lora_adapter", {"lora_name": "tuned", "lora_path": str(tmp_path / "lora")})
        served.answer(PROMPT, model="tuned")
        served.await_writes()
        assert not served.files() and "requests for a LoRA do not use them" in served.output
        assert_comes_back(served)
        assert served.answer(PROMPT, model="tuned").cached_tokens == 0


def test_prefixes_outlast_a_container(tiny_llama, tmp_path, monkeypatch):
    environment = Path(vllm_builds.cpu_python()).parents[1]
    container = {"image": IMAGE, "args": ["-v", f"{environment}:{environment}"]}
    config = disk.config(tiny_llama, tmp_path, container=container, adapters=[])
    with Podman() as podman:
        monkeypatch.setenv("PATH", podman.path)
        with ServedWithDisk(tmp_path, config) as served:
            expected = served.ready().ordinary_hit(PROMPT)
            served.restart()
            assert served.answer(PROMPT) == expected and len(podman.containers()) == 1


def test_a_build_that_is_too_old_is_refused(tiny_llama, tmp_path):
    config = disk.config(tiny_llama, tmp_path, env=older_builds.config("vllm-0.30.0")["env"])
    with ServedWithDisk(tmp_path, config) as served:
        assert "prefix_cache.disk needs the offloading connector of vLLM 0.32 to 0.35" in served.failure()


def test_an_engine_whose_hashes_do_not_outlast_it_is_refused(tiny_llama, tmp_path):
    with ServedWithDisk(tmp_path, disk.config(tiny_llama, tmp_path, "--prefix-caching-hash-algo=xxhash")) as served:
        assert "needs hashes that outlast a restart" in served.failure()


def test_what_has_not_been_shown_right_is_refused(tiny_llama, tmp_path):
    config = disk.config(tiny_llama, tmp_path, speculation(method="ngram", prompt_lookup_max=2))
    with ServedWithDisk(tmp_path, config) as served:
        assert "right answers with speculation by ngram" in served.failure()
