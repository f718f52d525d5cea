"""Kept weights, on both real engines at TP2. vLLM also has a draft model. One deployment of each serves all tests here,
and the last one ends it."""

import json
import re
from pathlib import Path

import pytest

from tests.support import kept, weights
from tests.support.serve import eventually, prompt_of
from tests.support.weights import ServedWithKeptWeights

pytestmark = [pytest.mark.engine, pytest.mark.timeout(1200)]
PROMPT = prompt_of(200, "kept")


@pytest.fixture(scope="module", params=[pytest.param(engine, marks=pytest.mark.slow) for engine in ("vllm", "sglang")])
def served(request, tiny_llama, tmp_path_factory):
    engine, folder = request.param, tmp_path_factory.mktemp("weights")
    draft = {"method": "draft_model", "model": tiny_llama, "num_speculative_tokens": 2}
    flags = [f"--speculative-config={json.dumps(draft)}"] if engine == "vllm" else []
    config = kept.config(engine, tiny_llama, folder, *flags, parallel={"tp": 2}, env={"FAULT_FOLDER": str(folder)})
    config["memory"]["keep_weights"] = True
    config["adapters"] = [*config.get("adapters", ()), *weights.adapters(engine)]
    with ServedWithKeptWeights(folder, config) as served:
        served.expected = served.ready().logprobs(PROMPT)
        yield served


@pytest.mark.slow
def test_small_loaders_come_out_the_same_on_kept_weights_or_are_not_let_near_them(sglang_python):
    weights.check_small_loaders(sglang_python, "cpu")


def inodes(served):
    return {file.stat().st_ino for file in served.held_files(weights.MEMFD)}


def test_after_a_kill_the_logprobs_are_the_same_and_no_large_tensor_is_read(served):
    first, held = served.weights(), inodes(served)
    models = 2 if served.json("status")["engine"] == "vllm" else 1
    assert (first["why_not"], first["adopted"], len(held)) == ("", False, 2 * models)
    assert first["bytes"] == pytest.approx(models * Path(served.model, "model.safetensors").stat().st_size, rel=0.01)
    assert re.search(r"Weights +a restart would keep [\d.]+ ?MiB", served.cli("status").stdout)

    with served.unreadable_files():
        served.crash()

    assert served.weights() == first | {"adopted": True} and served.json("status")["generation"] == 2
    assert served.logprobs(PROMPT) == served.expected and inodes(served) == held
    assert re.fullmatch(r"the ranks have mapped and checked [^;]*", served.weight_events()[-1])


def test_a_damaged_weight_changes_the_answers_and_the_next_boot_loads_anew(served):
    files = served.held_files(weights.MEMFD)
    for file in files:
        kept.overwrite(file, file.stat().st_size // 2, bytes(1 << 17))
    assert served.logprobs(PROMPT) != served.expected

    served.crash()

    assert "no longer matches its checksum" in served.output
    assert not served.weights()["adopted"] and not served.weights()["why_not"]
    assert served.logprobs(PROMPT) == served.expected


def test_an_update_makes_the_agent_let_go_and_a_stop_leaves_nothing(served):
    held = inodes(served)
    served.load_weights_again()
    eventually(lambda: "may have changed them" in served.weights()["why_not"], 10)
    assert not inodes(served) and served.logprobs(PROMPT) == served.expected

    served.restart()
    held |= inodes(served)
    assert not served.weights()["adopted"] and inodes(served)
    assert served.cli("stop").returncode == served.process.wait(60) == 0
    assert served.processes() == kept.holders_of(held, weights.MEMFD) == []
