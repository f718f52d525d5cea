"""The kept KV cache, on both real engines at TP2. One deployment of each serves all tests here,
and the last one ends it."""

import re
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import faults, kept, nans, streams
from tests.support.kept import ServedWithKeptCache
from tests.support.serve import eventually, prompt_of

pytestmark = [pytest.mark.engine, pytest.mark.slow]  # the standby's quick test finds a kept prefix too
PROMPT_TOKENS = 1300


@pytest.fixture(scope="module", params=["vllm", "sglang"])
def served(request, tiny_llama, tmp_path_factory):
    """SGLang launches a step while the last one runs, as it does on a GPU."""
    folder = tmp_path_factory.mktemp("kept")
    env = streams.with_overlap(folder) | {"TORCHDYNAMO_DISABLE": "1"} if request.param == "sglang" else {}
    config = kept.config(request.param, tiny_llama, folder, parallel={"tp": 2}, env=env)
    with ServedWithKeptCache(folder, config) as served:
        yield served.ready()


def damaged(served, prompt):
    """Compute the prompt, damage one page of it on the last rank, and return the answer from before that."""
    before = served.pages()
    served.complete(prompt[:200])
    written = [place for place, content in served.pages().items() if before.get(place) != content]
    expected = served.ordinary_hit(prompt)
    kept.overwrite(*written[0], struct.pack("f", 3) * (kept.PAGE_BYTES // 4))
    return expected


def test_a_kill_in_a_prefill_keeps_its_chunks_and_all_prefixes_but_a_damaged_one(served):
    assert served.kept()["tokens"] < 64 and not served.kept()["why_not"], "the canary has left some"
    sound, spoiled, cut = (prompt_of(PROMPT_TOKENS, name) for name in ("sound", "spoiled", "cut"))
    before_damage = damaged(served, spoiled)
    after_damage = served.answer(spoiled)
    assert after_damage.cached_tokens == before_damage.cached_tokens and after_damage != before_damage
    expected, sizes = served.ordinary_hit(sound), served.json("status")["kv_cache"]
    eventually(lambda: served.kept()["tokens"] >= 2 * expected.cached_tokens, 10)
    assert re.search(r"a restart would keep 2,\d+ tokens of prefixes", served.cli("status").stdout)
    kept_tokens = served.kept()["tokens"]

    with ThreadPoolExecutor() as pool, served.restarted(), faults.injected(served, slow="2"):
        resumed = pool.submit(served.answer, cut)
        eventually(lambda: served.kept()["tokens"] >= kept_tokens + 256)
        served.kill_rank()

    assert 256 <= resumed.result().cached_tokens < expected.cached_tokens
    assert resumed.result().logprobs["tokens"] == served.answer(cut, cache_salt="computed").logprobs["tokens"]
    assert served.answer(sound) == expected
    computed = served.answer(spoiled)
    assert computed.cached_tokens < 200 and computed.logprobs["tokens"] == before_damage.logprobs["tokens"]
    adopted_tokens = served.kept()["adopted_tokens"]
    assert adopted_tokens >= expected.cached_tokens + resumed.result().cached_tokens
    assert served.last_event().startswith(f"the KV cache has kept {adopted_tokens:,} tokens")
    assert "checksums" in served.last_event() and served.json("status")["kv_tokens"] == sizes["boot_tokens"]


def test_a_cut_stream_goes_on_from_what_it_has_decoded(served):
    prompt = prompt_of(300, "decoded")
    expected = served.complete(prompt, 450, cache_salt="undisturbed")["choices"][0]["text"]
    kept_tokens = served.kept()["tokens"]
    with ThreadPoolExecutor() as pool, served.restarted(), faults.injected(served, slow="0.1"):
        resumed = pool.submit(served.complete, prompt, 450)
        eventually(lambda: served.kept()["tokens"] >= kept_tokens + 300 + 32, 300, every_s=0.5)
        served.kill_rank()
    assert resumed.result()["choices"][0]["text"] == expected
    assert served.kept()["adopted_tokens"] >= kept_tokens + 300 + 32


def test_a_shrink_gives_the_agents_memory_back_and_a_kill_among_resizes_changes_no_text(served):
    sizes, full_bytes = served.json("status")["kv_cache"], served.held_bytes()
    prompt = prompt_of(PROMPT_TOKENS, "moved")
    expected = served.ordinary_hit(prompt)
    served.set(f"kv_tokens={sizes['min_tokens']}")
    returned_bytes = served.json("status")["kv_cache"]["returned_bytes"]
    assert full_bytes - served.held_bytes() == pytest.approx(returned_bytes, rel=0.02) and returned_bytes > 0

    asked = [{"prompt": prompt, "max_tokens": 60, "temperature": 0, "extra_body": {"ignore_eos": True}}]
    undisturbed, has_died = streams.undisturbed(served, asked), threading.Event()

    def resize():
        while not has_died.is_set():
            for tokens in (2 * kept.KV_TOKENS, sizes["min_tokens"]):
                served.cli("set", f"kv_tokens={tokens}")

    with ThreadPoolExecutor() as pool, served.restarted():
        pool.submit(resize)
        with streams.reading(served, asked) as reads:
            served.kill_rank()
            has_died.set()
    assert reads == undisturbed and served.answer(prompt) == expected
    served.set(f"kv_tokens={sizes['boot_tokens']}")


def test_a_prefix_that_has_met_nan_is_not_kept_and_the_others_are(served):
    expected = served.ordinary_hit(prompt := prompt_of(PROMPT_TOKENS, "beside NaN"))
    poisoned, before = prompt_of(950, "NaN"), nans.counts(served)
    with nans.injected(served, "cache", tokens=952), served.restarted():
        recomputed = served.answer(poisoned)
        eventually(lambda: nans.counts(served) != before, 5)
        served.kill_rank()
    assert served.answer(prompt) == expected
    assert served.answer(poisoned).logprobs["tokens"] == recomputed.logprobs["tokens"]
    assert nans.counts(served) == [0, 0, 0]


def test_a_restart_keeps_what_came_after_a_flush_and_a_cold_one_keeps_nothing(served):
    flushed, later = prompt_of(PROMPT_TOKENS, "flushed"), prompt_of(300, "later")
    served.ordinary_hit(flushed)
    served.flush()
    eventually(lambda: served.kept()["tokens"] == 0, 5)
    expected = served.ordinary_hit(later)
    served.restart()
    assert served.answer(later) == expected and served.answer(flushed).cached_tokens == 0

    served.restart("--cold")
    assert served.answer(later).cached_tokens == 0 and "the operator has asked" in served.last_event()


def test_a_call_that_may_change_the_weights_gives_the_memory_back_at_once(served):
    served.ordinary_hit(prompt := prompt_of(PROMPT_TOKENS, "old weights"))
    served.load_weights_again()
    eventually(lambda: "may have changed the weights" in served.kept()["why_not"], 5)
    assert not served.held_files() and served.answer(prompt).cached_tokens > 0
    served.restart()
    assert served.answer(prompt).cached_tokens == 0 and "holds no prefixes" in served.last_event()


def test_a_boot_that_fails_beside_the_kept_cache_is_followed_by_a_cold_one(served):
    served.ordinary_hit(prompt := prompt_of(PROMPT_TOKENS, "failed boot"))
    generation = served.json("status")["generation"]
    with served.restarted():
        served.kill_rank()
        eventually(lambda: (now := served.json("status"))["generation"] > generation and now["ranks"], 120)
        served.kill_rank()
    assert served.answer(prompt).cached_tokens == 0 and "a boot has failed" in served.last_event()


def test_no_memory_stays_held_after_a_stop(served):
    inodes = {file.stat().st_ino for file in served.held_files()}
    assert len(kept.holders_of(inodes)) == 3  # the agent and the ranks
    assert served.cli("stop").returncode == 0
    eventually(lambda: not kept.holders_of(inodes), 30)
