"""Resizing and resuming with a hybrid on real vLLM, whose blocks hold recurrent states too."""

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
    reply = served.complete(prompt, 12, logprobs=1)
    return reply["choices"][0]["logprobs"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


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
    """In bfloat16 this engine's prefill and decode steps disagree, by up to 0.3 in a logprob. So the rest of a stream
    is compared with the engine's answer to a prompt that ends at the cut."""
    sampling = {"max_tokens": 80, "temperature": 0, "logprobs": 1, "extra_body": {"ignore_eos": True}}
    with streams.reading(served, [{"prompt": prompt, **sampling} for prompt in PROMPTS[:4]]) as reads:
        served.kill_rank()
        eventually(lambda: served.json("status")["gateway"]["held_requests"] == 4)
        cuts = [len(read.logprobs) for read in reads]
    eventually(lambda: served.json("status")["gateway"]["resumed_requests"] == 4)
    until_cut = [
        {**sampling, "prompt": prompt + [int(word.strip(" w")) for word in read.scored_tokens[:cut]]}
        for prompt, read, cut in zip(PROMPTS[:4], reads, cuts, strict=True)
    ]
    for got, undisturbed, cut in zip(reads, streams.undisturbed(served, until_cut), cuts, strict=True):
        assert got.usage == (1200, 80) and cut < 40
        assert got.scored_tokens[cut:] == undisturbed.scored_tokens[: 80 - cut]
        assert got.logprobs[cut:] == pytest.approx(undisturbed.logprobs[: 80 - cut], abs=1e-3)
