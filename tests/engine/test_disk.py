"""Prefixes on disk, on both real engines at TP2. One deployment of each serves all tests here."""

import math
import os
import shutil
import stat
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import disk, nans, streams
from tests.support.disk import ServedWithDisk
from tests.support.serve import eventually, prompt_of

pytestmark = [pytest.mark.engine, pytest.mark.slow]
PROMPT_TOKENS = 1300


@pytest.fixture(scope="module", params=["vllm", "sglang"])
def served(request, tiny_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("disk")
    env = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}  # vLLM alone refuses that with a connector
    if request.param == "sglang":
        env = streams.with_overlap(folder) | {"TORCHDYNAMO_DISABLE": "1"}
    config = disk.config(tiny_llama, folder, engine=request.param, parallel={"tp": 2}, env=env)
    with ServedWithDisk(folder, config) as served:
        yield served.ready()


def written_by(served, prompt):
    """Return the answer to an ordinary hit, and the prompt's files on the second rank."""
    before = served.files(rank=1)
    expected = served.ordinary_hit(prompt)
    return expected, sorted(served.files(rank=1) - before)


def test_an_evicted_prefix_comes_back_exactly_and_a_damaged_one_is_computed_anew(served):
    assert not served.files(), "the canary has written some"
    prompt = prompt_of(PROMPT_TOKENS, "evicted")
    expected, files = written_by(served, prompt)
    assert {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o600}
    assert stat.S_IMODE((served.folder / "kv/tidegate-prefixes").stat().st_mode) == 0o700

    served.crowd_out()
    assert served.answer(prompt) == expected and served.loaded_bytes() > 0

    served.crowd_out()
    disk.flip_a_bit(files[3])
    computed = served.answer(prompt)
    assert computed.cached_tokens == 0 and computed.logprobs["tokens"] == expected.logprobs["tokens"]
    assert f"{files[3]} fails its checksum" in served.log()

    served.await_writes()
    served.crowd_out()
    assert served.answer(prompt) == expected
    assert served.json("status")["generation"] == 1


def test_a_prompt_that_ends_with_a_block_comes_back_as_an_ordinary_hit_does(served):
    expected = served.ordinary_hit(prompt := prompt_of(1280, "whole blocks"))
    served.crowd_out()
    assert served.answer(prompt) == expected


def test_the_comparison_fails_for_a_changed_block_whose_checksum_holds(served):
    prompt = prompt_of(PROMPT_TOKENS, "forged")
    expected, files = written_by(served, prompt)
    served.crowd_out()
    disk.forge(files[3], struct.pack("f", 1))
    restored = served.answer(prompt)
    assert restored.cached_tokens == expected.cached_tokens and restored.logprobs != expected.logprobs


def test_what_a_shrink_evicts_comes_back_and_resizes_under_load_change_no_answer(served):
    sizes = served.json("status")["kv_cache"]
    prompts = [prompt_of(PROMPT_TOKENS, f"resized {number}") for number in range(6)]
    expected = [served.ordinary_hit(prompt) for prompt in prompts]
    served.set(f"kv_tokens={sizes['min_tokens']}")
    assert served.json("status")["kv_cache"]["returned_bytes"] > 0
    assert [served.answer(prompt) for prompt in prompts] == expected

    new_prompts = [prompt_of(PROMPT_TOKENS, f"written meanwhile {number}") for number in range(24)]
    asked = [prompt for pair in zip(prompts * 4, new_prompts, strict=True) for prompt in pair]
    with ThreadPoolExecutor(6) as pool:
        answers = [pool.submit(served.answer, prompt) for prompt in asked]
        while not all(answer.done() for answer in answers):
            served.set(f"kv_tokens={4 * disk.KV_TOKENS}")
            served.set(f"kv_tokens={sizes['min_tokens']}")
    served.set(f"kv_tokens={sizes['boot_tokens']}")
    answers = [answer.result() for answer in answers]
    for got, wanted in zip(answers[::2], expected * 4, strict=True):
        assert_close(got, wanted)
    again = [served.answer(prompt) for prompt in new_prompts]
    for got, wanted in zip(again, answers[1::2], strict=True):
        assert_close(got, wanted)
    assert any(answer.cached_tokens for answer in again) and served.json("status")["generation"] == 1


def assert_close(got, wanted):
    """Other batches and chunks round in other ways."""
    assert got.logprobs["tokens"] == wanted.logprobs["tokens"]
    assert got.logprobs["token_logprobs"] == pytest.approx(wanted.logprobs["token_logprobs"], abs=1e-3)


def test_a_flush_reaches_the_disk(served):
    prompt = prompt_of(PROMPT_TOKENS, "flushed")
    served.ordinary_hit(prompt)
    served.flush()
    eventually(lambda: not served.files(), timeout_s=10)
    assert served.answer(prompt).cached_tokens == 0


def test_blocks_that_were_computed_from_nan_do_not_come_back(served):
    prompt = prompt_of(PROMPT_TOKENS, "poisoned")
    expected, before = served.answer(prompt, cache_salt="reference"), nans.counts(served)
    with nans.injected(served, place="cache", tokens=500, until_tokens=PROMPT_TOKENS + 1):
        assert_close(served.answer(prompt), expected)
    served.await_writes()
    served.crowd_out()
    assert_close(served.answer(prompt), expected)
    served.await_writes()
    served.crowd_out()
    restored = served.answer(prompt)
    assert_close(restored, expected)
    assert restored.cached_tokens > 0 and nans.counts(served) == [before[0] + 1, *before[1:]]


def test_a_prefix_from_disk_that_gives_nan_is_not_read_again(served):
    prompt = prompt_of(PROMPT_TOKENS, "forged NaN")
    expected, files = written_by(served, prompt)
    served.crowd_out()
    before = nans.counts(served)
    disk.forge(files[3], struct.pack("f", math.nan))
    assert_close(served.answer(prompt), expected)
    served.crowd_out()
    assert_close(served.answer(prompt), expected)
    served.crowd_out()
    assert served.answer(prompt) == expected and nans.counts(served) == [before[0] + 1, *before[1:]]


def test_a_folder_that_is_deleted_costs_prefills(served):
    prompt = prompt_of(PROMPT_TOKENS, "deleted")
    expected, files = written_by(served, prompt)
    served.crowd_out()
    shutil.rmtree(files[0].parent)
    computed = served.answer(prompt)
    assert_close(computed, expected)
    assert computed.cached_tokens == 0
    served.crowd_out()
    assert served.answer(prompt) == expected


def test_a_read_that_hangs_costs_a_prefill_and_holds_up_no_stream(served):
    """A pipe stands in for a drive that does not answer."""
    prompt = prompt_of(PROMPT_TOKENS, "hanging")
    expected, files = written_by(served, prompt)
    served.crowd_out()
    files[3].unlink()
    os.mkfifo(files[3])
    with served.streaming():
        started_at = time.monotonic()
        computed = served.answer(prompt)
        assert time.monotonic() - started_at < 15
    assert_close(computed, expected)
    assert computed.cached_tokens == 0 and "the disk is too slow" in served.log()
    files[3].unlink()


def test_prefixes_outlast_a_crash_if_every_rank_has_them_and_a_cut_stream_uses_its_own(served):
    whole, partial = (prompt_of(PROMPT_TOKENS, seed) for seed in ("whole", "partial"))
    expected = served.ordinary_hit(whole)
    _, files = written_by(served, partial)
    for file in files:
        file.unlink()
    sampling = {"max_tokens": 200, "temperature": 0, "extra_body": {"ignore_eos": True}}
    asked = [{"prompt": prompt_of(PROMPT_TOKENS, "cut"), **sampling}]
    undisturbed = streams.undisturbed(served, asked)
    with streams.reading(served, asked) as reads:
        served.kill_rank()
    assert reads == undisturbed and served.json("status")["generation"] == 2 and served.loaded_bytes() > 0
    assert served.answer(whole) == expected
    loaded_bytes = served.loaded_bytes()
    assert served.answer(partial).cached_tokens == 0 and served.loaded_bytes() == loaded_bytes


def test_a_cold_restart_keeps_nothing(served):
    prompt = prompt_of(PROMPT_TOKENS, "cold")
    served.ordinary_hit(prompt)
    served.restart("--cold")
    assert not served.files() and served.answer(prompt).cached_tokens == 0


def test_new_weights_empty_the_disk_and_turn_it_off(served):
    prompt = prompt_of(PROMPT_TOKENS, "new weights")
    served.ordinary_hit(prompt)
    served.load_weights_again()
    served.crowd_out()
    assert served.answer(prompt).cached_tokens == 0 and not served.files()
    assert "may change the weights" in served.log()
