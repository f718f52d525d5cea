"""NaN in a real engine that has the adapter for faults, and what its clients then read."""

import contextlib
import json

from tests.support import faults, streams
from tests.support.serve import eventually, prompt_of

PREFIX_TOKENS = 900  # no other request is as long
FAULT_AT_TOKENS = PREFIX_TOKENS + 40


@contextlib.contextmanager
def injected(served, place="logits", times=1, tokens=FAULT_AT_TOKENS, until_tokens=1000, lasts=False):
    """By default it spares the canary's long prompt."""
    fault = {"place": place, "times": times, "tokens": [tokens, until_tokens], "lasts": lasts}
    with faults.injected(served, nan=json.dumps(fault)):
        yield


def sharing_a_prefix(seed, temperature=1):
    """Only the first grows long enough for the fault. It is sampled, since that is where NaN ends a stock rank."""
    prefix, rest = prompt_of(PREFIX_TOKENS, seed), {"temperature": 0, "extra_body": {"ignore_eos": True}}
    sampled = {"temperature": temperature, "frequency_penalty": 1.0, "extra_body": {"ignore_eos": True, "top_k": 1}}
    return [
        {"prompt": [*prefix, *prompt_of(30, seed + 1)], "max_tokens": 40, "logprobs": 1, **sampled},
        {"prompt": [*prefix, 7], "max_tokens": 30, **rest},
        {"prompt": [*prefix, 8], "max_tokens": 30, **rest},
    ]


def counts(served):
    names = ("recomputes", "flushes", "failed_requests")
    return [max(served.metric(f"tidegate_nan_{name}_total").values()) for name in names]


def cached_tokens(served, prompt):
    return (served.complete(prompt)["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)


def assert_found_in_a_prompt(served, prompt, from_tokens):
    """The chunk that takes the prompt to that length has NaN in one token, and its logits have none."""
    before = counts(served)
    with injected(served, "prompt", tokens=from_tokens, until_tokens=len(prompt) + 1):
        disturbed = served.complete(prompt, 8)
    eventually(lambda: counts(served) != before, timeout_s=5)
    assert counts(served) == [before[0] + 1, *before[1:]]
    assert disturbed["choices"][0]["text"] == served.complete(prompt, 8)["choices"][0]["text"]


def assert_hidden(served, others, remedies, temperature=1, **fault):
    """Every client reads the undisturbed text, and the engine takes so many recomputes, flushes and failures."""
    asked, generation = [*sharing_a_prefix(1, temperature), *others], served.json("status")["generation"]
    expected, before = streams.undisturbed(served, asked), counts(served)
    with injected(served, **fault):
        reads = streams.undisturbed(served, asked)
    assert reads == expected
    assert all(abs(got - want) < 1e-3 for got, want in zip(reads[0].logprobs, expected[0].logprobs, strict=True))
    eventually(lambda: counts(served) != before, timeout_s=5)
    assert [now - then for now, then in zip(counts(served), before, strict=True)] == remedies
    assert served.json("status")["generation"] == generation
