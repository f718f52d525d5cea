"""The KV cache changes its size under running requests, at TP2 on each real engine."""

import random
import re
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest

from tests.support import resizing
from tests.support.models import make_llama
from tests.support.resizing import CONTEXT_TOKENS, KV_TOKENS, TOKEN_BYTES
from tests.support.serve import Served, eventually, prompt_of
from tidegate.controller.admin import admin_pb2 as pb

pytestmark = [pytest.mark.engine, pytest.mark.slow]
EIGHTH, NEW_TOKENS = KV_TOKENS // 8, 24
FOR_A_FLUSH = {"VLLM_SERVER_DEV_MODE": "1", "SGLANG_ADMIN_API_KEY": "flusher"}
# More than the cache holds. They share their start, as an agent's do.
PROMPTS = [prompt_of(256, "system") + prompt_of(300 + 30 * seed, seed) for seed in range(28)]


@pytest.fixture(scope="module")
def llama(sglang_python, tmp_path_factory):
    return make_llama(sglang_python, tmp_path_factory.mktemp("llama"), "heads")


@pytest.fixture(scope="module", params=["sglang", "vllm"])
def served(request, llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    config = resizing.config(request.param, llama, folder)
    with Served(folder, config, env=FOR_A_FLUSH) as served:
        served.engine = request.param
        with ThreadPoolExecutor(6) as pool:
            served.expected = list(pool.map(lambda prompt: served.ready().greedy(prompt, NEW_TOKENS), PROMPTS))
        yield served


@pytest.fixture(autouse=True)
def at_its_size_at_boot(served):
    yield
    (served.folder / "slow").unlink(missing_ok=True)
    served.set(f"kv_tokens={KV_TOKENS}", "floor_bytes=auto")


def sizes(served):
    status = served.json("status")
    return {status["kv_tokens"], *(rank["kv_tokens"] for rank in status["ranks"])}


def assert_right(served, answers):
    assert answers and [index for index, tokens in answers if tokens != served.expected[index]] == []
    assert served.json("status")["restarts"] == 0 and not any(served.metric("tidegate_governor_faults_total").values())


def computed_tokens(served, index):
    """Of that prompt: those that the prefix cache does not have."""
    answer = served.complete(PROMPTS[index], NEW_TOKENS)
    assert [int(word) for word in answer["choices"][0]["text"].replace("w", " ").split()] == served.expected[index]
    return len(PROMPTS[index]) - (answer["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)


def test_the_cache_goes_down_to_an_eighth_and_back_under_load_and_resident_memory_follows(served):
    status, given_up_bytes = served.json("status"), (KV_TOKENS - EIGHTH) * TOKEN_BYTES
    assert "resize" in status["levers"] and status["kv_cache"]["pinned"] and sizes(served) == {KV_TOKENS}
    before = resizing.resident_bytes(served)
    with resizing.under_load(served, PROMPTS, NEW_TOKENS) as answers:
        served.set(f"kv_tokens={EIGHTH}")
        small, count = resizing.resident_bytes(served), len(answers)
        assert sizes(served) == {EIGHTH} and served.metric("tidegate_kv_tokens") == {0: EIGHTH, 1: EIGHTH}
        returned_bytes = sum(served.metric("tidegate_kv_returned_bytes").values())
        assert given_up_bytes <= returned_bytes < 1.01 * given_up_bytes  # with their rows of the kept cache's index
        assert re.search("16,384 at boot; 22[45] MiB returned", served.cli("status").stdout)
        eventually(lambda: len(answers) > count + 6, 300)
        served.set(f"kv_tokens={KV_TOKENS}")
        large, count = resizing.resident_bytes(served), len(answers)
        eventually(lambda: len(answers) > count + 6, 300)
    assert_right(served, answers)
    assert sizes(served) == {KV_TOKENS} and min(before, large) - small > 0.7 * given_up_bytes


def test_a_shrink_keeps_the_warmest_prefixes_wherever_they_lie_and_drops_the_coldest(served):
    for index in range(len(PROMPTS) - 1, 11, -1):
        served.greedy(PROMPTS[index], 1)
    served.set(f"kv_tokens={2 * EIGHTH}")
    assert [computed_tokens(served, index) <= 128 for index in (12, 13, 14, 20)] == [True, True, True, False]


def test_the_least_size_serves_the_full_context_and_a_smaller_one_is_refused(served):
    least = served.json("status")["kv_cache"]["min_tokens"]
    done = served.cli("set", f"kv_tokens={least - 1}", "chunk_tokens=256")
    assert done.returncode == 2 and f"allowed: {least} to" in done.stderr and "full context" in done.stderr
    assert CONTEXT_TOKENS <= least <= EIGHTH and "chunk_tokens" not in served.json("status")["pinned"]
    served.set(f"kv_tokens={least}")
    route = "/flush_cache" if served.engine == "sglang" else "/reset_prefix_cache"
    flush = urllib.request.Request(f"http://{served.listen}{route}", b"", {"Authorization": "Bearer flusher"})
    urllib.request.urlopen(flush, timeout=60).close()
    assert computed_tokens(served, 20) == len(PROMPTS[20])
    assert served.complete(prompt_of(CONTEXT_TOKENS - 16, "full"), 8)["usage"]["completion_tokens"] == 8
    assert sizes(served) == {least}


def test_growth_that_a_floor_or_one_rank_refuses_is_undone_on_all(served):
    status, before = served.json("status"), resizing.resident_bytes(served)
    floor_bytes = status["ranks"][0]["memory"]["available_bytes"] - (200 << 20)
    done = served.cli("set", f"kv_tokens={8 * KV_TOKENS}", f"floor_bytes={floor_bytes}")
    assert done.returncode == 2 and "above its floor" in done.stderr, done.stderr
    (starved := served.folder / "starved").write_text(str(status["ranks"][1]["pid"]))
    with served.stub() as admin, pytest.raises(grpc.RpcError, match="rank 1 did not get the memory: no pages today"):
        admin.SetKnobs(pb.SetKnobsRequest(pin=pb.Knobs(kv_tokens=4 * KV_TOKENS)))
    starved.unlink()
    assert sizes(served) == {KV_TOKENS} and served.json("status")["knobs"] == status["knobs"]
    assert resizing.resident_bytes(served) - before < KV_TOKENS * TOKEN_BYTES / 2
    with resizing.under_load(served, PROMPTS, NEW_TOKENS) as answers:
        served.set(f"kv_tokens={4 * KV_TOKENS}")
        assert resizing.resident_bytes(served) - before > 2.5 * KV_TOKENS * TOKEN_BYTES
        eventually(lambda: len(answers) > 12, 300)
    assert_right(served, answers)


def test_a_shrink_waits_for_running_requests_that_need_more_and_fails_none(served):
    indices = range(20, 28)
    for index in indices:
        served.greedy(PROMPTS[index], 1)
    (slow := served.folder / "slow").touch()
    with ThreadPoolExecutor(9) as pool:
        running = [pool.submit(served.greedy, PROMPTS[index], 300) for index in indices]
        eventually(lambda: served.json("status")["gateway"]["running_requests"] == 8)
        shrinking = pool.submit(served.set, f"kv_tokens={EIGHTH}")
        eventually(lambda: f"on its way to {EIGHTH:,}" in served.cli("status").stdout)
        assert len(PROMPTS[20]) * 4 < max(sizes(served)) <= KV_TOKENS and not shrinking.done()
        if served.engine == "sglang":  # on vLLM, the running requests may have the very blocks that are to go first
            eventually(lambda: max(sizes(served)) < KV_TOKENS, 10)
        slow.unlink()
    shrinking.result()
    assert_right(
        served, [(index, request.result()[:NEW_TOKENS]) for index, request in zip(indices, running, strict=True)]
    )
    assert sizes(served) == {EIGHTH} and {len(request.result()) > 280 for request in running} == {True}


def test_the_tuners_first_answer_to_pressure_is_a_smaller_cache_which_comes_back(served):
    served.set("kv_tokens=auto")
    reserve_bytes = sum(rank["prefill_bytes"] for rank in served.json("budget")["ranks"])
    with resizing.under_load(served, PROMPTS, NEW_TOKENS, clients=2) as answers:
        spare_bytes = int(sum(served.metric("tidegate_memory_headroom_bytes").values())) - reserve_bytes
        served.set(f"floor_bytes={(1 << 30) + spare_bytes - (256 << 20)}")
        with resizing.outsider((256 << 20) + KV_TOKENS * TOKEN_BYTES // 4):
            eventually(lambda: max(sizes(served)) < KV_TOKENS)
        served.set("floor_bytes=auto")
        eventually(lambda: sizes(served) == {KV_TOKENS}, 120)
    assert_right(served, answers)
    first, last = served.moves()[0], [move for move in served.moves() if "kv_tokens" in move][-1]
    assert f"kv_tokens {KV_TOKENS} -> " in first and re.search(r"(above|under) the floor", first)
    assert f"-> {KV_TOKENS}" in last and "has stayed clear of the floor" in last


def test_seeded_resizes_under_load_change_no_token(served):
    rng = random.Random(14)
    with resizing.under_load(served, PROMPTS, NEW_TOKENS) as answers, served.stub() as admin:
        for _ in range(20):
            count, tokens = len(answers), rng.randrange(EIGHTH, rng.choice([3 * EIGHTH, 2 * KV_TOKENS]))
            admin.SetKnobs(pb.SetKnobsRequest(pin=pb.Knobs(kv_tokens=tokens)))
            (size,) = {rank.kv_tokens for rank in admin.GetStatus(pb.GetStatusRequest()).ranks}
            assert tokens <= size < tokens + 128
            eventually(lambda count=count: len(answers) > count + 1, 300)
    assert_right(served, answers)


def test_a_pinned_size_outlasts_the_controller_and_a_restart(served):
    served.set(f"kv_tokens={2 * EIGHTH}")
    status = served.json("status")
    psutil.Process(status["controller_pid"]).kill()
    eventually(lambda: f"took over generation {status['generation']}" in served.output)
    eventually(lambda: '"state": "ready"' in served.cli("status", "--json").stdout)
    assert sizes(served) == {2 * EIGHTH}
    assert served.cli("restart").returncode == 0
    assert sizes(served) == {2 * EIGHTH} and served.greedy(PROMPTS[3], NEW_TOKENS) == served.expected[3]
