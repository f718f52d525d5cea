"""NaN under real weights in bfloat16, with each engine's graphs and overlapped steps, and with a draft model."""

import json

import pytest

from tests.support import nans, streams
from tests.support.gpu import MAX_REQUESTS, engine_python
from tests.support.models import CHAT_MODEL
from tests.support.scripts import failed_cases
from tests.support.serve import Served, eventually
from tidegate.workers.engines.canary import long_prompt

pytestmark = [pytest.mark.engine, pytest.mark.gpu]

LOGPROB_TOLERANCE = 0.25  # two steps of bfloat16, for a logit between 16 and 32
FLAGS = {
    "sglang": "--attention-backend=triton --sampling-backend=pytorch --grammar-backend=none --enable-cache-report "
    f"--disable-flashinfer-autotune --max-running-requests={MAX_REQUESTS}",
    "vllm": f"--enable-prompt-tokens-details --max-num-seqs={MAX_REQUESTS}",
}
_DRAFT = {"method": "draft_model", "model": CHAT_MODEL, "num_speculative_tokens": 2}
DRAFT_FLAGS = {
    "sglang": [
        *("--speculative-algorithm=STANDALONE", f"--speculative-draft-model-path={CHAT_MODEL}"),
        *("--speculative-num-steps=2", "--speculative-eagle-topk=1", "--speculative-num-draft-tokens=3"),
    ],
    "vllm": [f"--speculative-config={json.dumps(_DRAFT)}"],
}


def serve(engine, has_drafts, folder):
    config = streams.config(
        engine,
        CHAT_MODEL,
        folder,
        device="cuda",
        python=engine_python(engine),
        engine_args=FLAGS[engine].split() + (DRAFT_FLAGS[engine] if has_drafts else []),
        memory={"limit": "5GiB", "floor": "1GiB", "kv": "16384 tokens"},
        prefill={"max_chunk_tokens": 512},
        env={"VLLM_USE_FLASHINFER_SAMPLER": "0", "SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK": "1"},
    )
    return Served(folder, config)


def sharing_a_prefix(has_drafts):
    """The model is sure how a pattern goes on, so rounding changes no token. Only the first is long enough for NaN."""
    rest = {"temperature": 0, "extra_body": {"ignore_eos": True}, **({} if has_drafts else {"logprobs": 1})}
    lengths = [(nans.PREFIX_TOKENS + 30, 40), (nans.PREFIX_TOKENS + 1, 30), (nans.PREFIX_TOKENS + 2, 30), (300, 200)]
    return [{"prompt": long_prompt(prompt), "max_tokens": output, **rest} for prompt, output in lengths]


def assert_hidden(served, asked, place):
    expected, (recomputes, *others) = streams.undisturbed(served, asked), nans.counts(served)
    with nans.injected(served, place):
        reads = streams.undisturbed(served, asked)
    assert reads == expected and len(set(expected[0].text)) > 10
    for got, wanted in zip(reads, expected, strict=True):
        assert got.logprobs == pytest.approx(wanted.logprobs, abs=LOGPROB_TOLERANCE)
    eventually(lambda: nans.counts(served)[0] > recomputes, timeout_s=5)
    assert nans.counts(served) == [recomputes + 1, *others]


def assert_found_in_an_idle_prefix(served):
    """One number goes bad as a request ends, and the next turn finds the prefix in the cache."""
    prompt, recomputes = [200, *long_prompt(nans.FAULT_AT_TOKENS)], nans.counts(served)[0]
    expected = served.complete(prompt, 8)["choices"][0]["text"]
    with nans.injected(served, "number", tokens=len(prompt) + 1):
        served.complete(prompt, 6)
    assert served.complete(prompt, 8)["choices"][0]["text"] == expected
    eventually(lambda: nans.counts(served)[0] == recomputes + 1, timeout_s=5)


@pytest.mark.parametrize("engine", FLAGS)
def test_the_scan_finds_nan_in_a_requests_own_keys_and_nowhere_else(engine):
    assert failed_cases(engine_python(engine), "tests.support.in_engine.key_scan") == {}


@pytest.mark.parametrize("has_drafts", [False, True], ids=["plain", "drafts"])
@pytest.mark.parametrize("engine", FLAGS)
def test_one_fault_in_the_logits_a_cached_block_or_a_prompt_is_hidden(engine, has_drafts, tmp_path):
    with serve(engine, has_drafts, tmp_path) as served:
        for place in ("logits", "cache", "keys"):
            assert_hidden(served.ready(), sharing_a_prefix(has_drafts), place)
        assert_found_in_an_idle_prefix(served)
        for from_tokens in (400, 1300):
            nans.assert_found_in_a_prompt(served, [100 + from_tokens, *long_prompt(1299)], from_tokens)
        assert served.json("status")["restarts"] == 0


@pytest.mark.parametrize("engine", FLAGS)
def test_with_nan_in_every_step_clients_get_an_error_that_names_it(engine, tmp_path):
    with serve(engine, False, tmp_path) as served, nans.injected(served.ready(), times=10**9, tokens=0, lasts=True):
        status, text = served.refusal([5, 6, 7])
        assert status == 503 and "NaN" in text
        assert "NaN" in served.failure()
