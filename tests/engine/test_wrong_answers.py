"""NaN and damaged weights, on a tiny chat model at TP2 on each real engine, from one fault to one that lasts."""

import urllib.error

import openai
import pytest

from tests.support import nans, streams
from tests.support.serve import IN_ENGINE, Served, eventually, prompt_of

pytestmark = [pytest.mark.engine, pytest.mark.slow]


def serve(engine, model, folder):
    """CI has SGLang without overlap."""
    config = streams.config(engine, model, folder, parallel={"tp": 2}, drain_timeout_s=0.5)
    if engine == "sglang":
        config["env"] |= streams.with_overlap(folder) | {"RESIZES": "1"}
        config["adapters"] += [
            {"file": str(IN_ENGINE / "without_pinning.py"), "module": "sglang.srt.managers.scheduler"}
        ]
    return Served(folder, config)


@pytest.fixture(scope="module", params=["sglang", "vllm"])
def served(request, chat_llama, tmp_path_factory):
    with serve(request.param, chat_llama, tmp_path_factory.mktemp(request.param)) as served:
        served.ready().engine, served.asked = request.param, list(streams.requests(request.param, 8))
        yield served


@pytest.mark.parametrize("place", ["logits", "cache"])
def test_one_fault_is_hidden_and_costs_no_other_prefix(served, place):
    served.complete(bystander := prompt_of(600, seed=5))
    nans.assert_hidden(served, served.asked, [1, 0, 0], place=place)
    assert nans.cached_tokens(served, bystander) >= 512
    assert "NaN logits were kept from the clients" in served.cli("events").stdout


@pytest.mark.parametrize(("position", "count", "choices"), [(0, 1, 1), (0, 4, 1), (3, 4, 1), (2, 4, 2)])
def test_a_fault_in_a_first_or_last_token_is_hidden_without_streaming_too(served, position, count, choices):
    prompt = prompt_of(nans.FAULT_AT_TOKENS, seed=6)
    sampling = {"n": choices, "temperature": 1, "top_k": 1}
    expected, before = served.complete(prompt, count, **sampling)["choices"], nans.counts(served)[0]
    with nans.injected(served, tokens=len(prompt) + position):
        assert served.complete(prompt, count, **sampling)["choices"] == expected
    eventually(lambda: nans.counts(served)[0] == before + 1, timeout_s=5)


@pytest.mark.parametrize("from_tokens", [400, 1300], ids=["in mid-prompt", "in the last chunk"])
def test_nan_in_a_token_of_a_prompt_is_found_though_the_logits_have_none(served, from_tokens):
    served.cli("set", "chunk_tokens=512")
    try:
        nans.assert_found_in_a_prompt(served, prompt_of(1300, seed=from_tokens), from_tokens)
    finally:
        served.cli("set", "chunk_tokens=auto")


def test_a_second_fault_flushes_the_cache(served):
    served.complete(bystander := prompt_of(600, seed=7))
    times = 3 if served.engine == "sglang" else 2  # the step that it has launched meanwhile takes one
    nans.assert_hidden(served, served.asked, [1, 1, 0], times=times)
    assert nans.cached_tokens(served, bystander) == 0


def test_a_fault_that_stays_gets_one_restart_and_then_only_its_own_request_fails(served):
    victim, *others = nans.sharing_a_prefix(seed=2)
    expected, before = streams.undisturbed(served, [victim, *others]), served.json("status")["generation"]
    with nans.injected(served, times=10**9, tokens=nans.FAULT_AT_TOKENS + 20, lasts=True), streams.client(served) as ai:
        got = streams.Read()
        with pytest.raises(openai.APIError, match="NaN logits"):
            streams.read(ai, served.model, victim, got)
        with pytest.raises(urllib.error.HTTPError, match="500") as refusal:
            served.complete(victim["prompt"], 40)
        assert streams.undisturbed(served, others) == expected[1:]
    assert "NaN logits" in refusal.value.read().decode()
    assert got.text and expected[0].text.startswith(got.text) and got.text != expected[0].text
    status = served.json("status")
    assert status["generation"] == before + 1 and status["failures"][-1]["cause"] == "wrong_answers"
    eventually(lambda: nans.counts(served)[1:] == [0, 2], timeout_s=5)
    assert "are the reference from now on" in served.cli("events").stdout


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
def test_with_nan_in_every_step_clients_get_an_error_that_names_it_and_it_stops(engine, chat_llama, tmp_path):
    with serve(engine, chat_llama, tmp_path) as served:
        with nans.injected(served.ready(), times=10**9, tokens=0, lasts=True):
            status, text = served.refusal([5, 6, 7])
            assert status == 503 and "NaN" in text
            assert "NaN" in served.failure()
        assert served.output.count("loading the weights") == 3


def test_a_boot_with_a_scrambled_layer_is_launched_again_and_then_stops_with_both_figures(chat_llama, tmp_path):
    with Served(tmp_path, streams.config("sglang", chat_llama, tmp_path)) as served:
        assert served.ready().cli("restart").returncode == 0
        (tmp_path / "scrambled").touch()
        served.cli("restart", "--no-wait")
        error = served.failure()
        assert "from the reference, where 0.25" in error and "This boot has" in error and "canary.json" in error
        assert served.output.count("loading the weights") == 4
