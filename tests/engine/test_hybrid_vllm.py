"""Resizing and resuming with a hybrid on real vLLM, whose blocks hold recurrent states too."""

import psutil
import pytest

from tests.support import streams
from tests.support.models import make_llama
from tests.support.serve import Served, eventually, prompt_of

pytestmark = [pytest.mark.engine, pytest.mark.slow]
PROMPTS = [prompt_of(1200, seed) for seed in range(6)]


@pytest.fixture(scope="module")
def served(sglang_python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    flags = "--dtype bfloat16 --enable-prompt-tokens-details --enable-prefix-caching --max-num-seqs 4"
    config = streams.config("vllm", make_llama(sglang_python, folder / "model", "hybrid"), folder, engine_args=flags)
    with Served(folder, config) as served:
        yield served.ready()


def answer(served, prompt):
    found = served.complete(prompt, 12, logprobs=1)
    return found["choices"][0]["logprobs"], found["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_a_cached_prefix_keeps_its_states_when_it_is_moved(served):
    sizes = served.json("status")["kv_cache"]
    for prompt in [*PROMPTS, PROMPTS[-1]]:  # vLLM keeps a state where it has seen a prefix shared
        served.complete(prompt)
    expected = answer(served, PROMPTS[-1])
    served.set(f"kv_tokens={sizes['min_tokens']}")
    assert answer(served, PROMPTS[-1]) == expected and expected[1] > 0
    assert served.json("status")["kv_cache"]["returned_bytes"] > 0
    assert served.complete(prompt_of(2040, "full"), 8)["usage"]["total_tokens"] == 2048
    served.set(f"kv_tokens={sizes['boot_tokens']}")
    assert answer(served, PROMPTS[0])[1] == 0


def test_a_stream_goes_on_after_a_rank_is_killed(served):
    """In bfloat16, a state that is computed again differs a little, so that a near tie may go the other way."""
    sampling = {"max_tokens": 80, "temperature": 0, "logprobs": 1, "extra_body": {"ignore_eos": True}}
    asked = [{"prompt": prompt, **sampling} for prompt in PROMPTS[:4]]
    expected = streams.undisturbed(served, asked)
    with streams.reading(served, asked) as reads:
        psutil.Process(served.json("status")["ranks"][0]["pid"]).kill()
        cuts = [len(read.logprobs) for read in reads]
    eventually(lambda: served.json("status")["gateway"]["resumed_requests"] == 4)
    compared = 0
    for got, own, cut in zip(reads, expected, cuts, strict=True):
        assert (got.usage, len(got.logprobs)) == ((1200, 80), 80)
        tie = next((at for at in range(80) if got.scored_tokens[at] != own.scored_tokens[at]), 79)
        assert got.logprobs[: tie + 1] == pytest.approx(own.logprobs[: tie + 1], abs=0.1)
        compared += tie - cut
    assert compared > 40
