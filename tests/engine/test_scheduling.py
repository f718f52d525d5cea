"""The scheduling policy beside the features that it must not disturb. Its plain case shares the boots at TP2."""

import json
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import crowd, older_builds, streams, vllm_builds
from tests.support.models import make_llama
from tests.support.serve import IN_ENGINE, Served, eventually, prompt_of
from tests.support.sglang_api import ask

pytestmark = [pytest.mark.engine, pytest.mark.slow]
ADMIN_KEY = "operators-key"


def config(model, **more):
    python = {"python": vllm_builds.cpu_python()} if more.get("engine") == "vllm" else {}
    memory = {"floor": "1GiB", "kv": "16384 tokens", "probe": False}
    return {"model": model, "device": "cpu", "max_context_tokens": 12000, "memory": memory, **python, **more}


def assert_shared(outcome):
    assert outcome.wrong == [] and outcome.ended[-1] == "long" and outcome.pieces_meanwhile > 15, outcome


@pytest.fixture(scope="module")
def sglang(sglang_python, tiny_llama, tmp_path_factory):
    """At TP2, with overlap, priorities and room for two of three LoRAs, of which the base model is one."""
    folder = tmp_path_factory.mktemp("scheduling")
    subprocess.run([sglang_python, IN_ENGINE / "tiny_lora.py", tiny_llama, folder / "a", folder / "b"], check=True)
    loras = f"--lora-paths a={folder}/a b={folder}/b --max-loras-per-batch 2 --lora-backend torch_native"
    flags = f"--enable-priority-scheduling --default-priority-value 0 {loras}"
    env = {**streams.with_overlap(folder), "TORCHDYNAMO_DISABLE": "1", "SGLANG_ADMIN_API_KEY": ADMIN_KEY}
    adapters = [{"file": str(IN_ENGINE / "without_pinning.py"), "module": "sglang.srt.managers.scheduler"}]
    plain = config(tiny_llama, parallel={"tp": 2}, engine_args=flags, env=env, gateway={"enabled": False})
    with Served(folder, plain | {"adapters": adapters}) as served:
        assert not served.ready().request("/server_info")["disable_overlap_schedule"]
        yield served
        assert served.json("status")["restarts"] == 0


def three_started_prompts(served, pool, admin, salt):
    """Each comes while the one before it is being computed, and passes it."""
    answers = []
    for name, length in (("first", 9000), ("second", 3000), ("third", 1000)):
        steps, more = crowd.prefill_steps(admin), {"rid": f"{name}-{salt}", "cache_salt": salt}
        answers.append(pool.submit(served.complete, prompt_of(length, name), 4, **more))
        eventually(lambda steps=steps: crowd.prefill_steps(admin) > steps + 1, every_s=0.02)
    return answers


def texts(answers):
    return [answer.result()["choices"][0]["text"] for answer in answers]


def alone(served, *prompts):
    return [served.complete(prompt_of(*prompt), 4, cache_salt="alone")["choices"][0]["text"] for prompt in prompts]


def test_sglang_shares_with_overlap(sglang):
    assert_shared(crowd.share_the_engine(sglang))


def test_short_prompts_fill_their_steps_and_get_the_tokens_that_they_get_alone(sglang):
    prompts = [(length, length) for length in range(1100, 1400, 25)]  # no two fit into a chunk of 2,048
    with sglang.stub() as admin:
        sglang.set("max_pause_s=100")
        steps = crowd.prefill_steps(admin)
        choices = sglang.complete([prompt_of(*prompt) for prompt in prompts], 4)["choices"]
        sglang.set("max_pause_s=auto")
        assert crowd.prefill_steps(admin) - steps <= 9
    assert [choice["text"] for choice in choices] == alone(sglang, *prompts)


def test_a_paused_prompt_keeps_its_lora_and_one_without_a_slot_waits(sglang):
    extras = {"long": {"lora_path": "a"}, "short": {"lora_path": "b"}}
    outcome = crowd.share_the_engine(sglang, extras=extras)
    assert outcome.wrong == [] and outcome.ended == ["medium", "long", "short"]


def test_the_engines_priorities_count_before_lengths(sglang):
    outcome = crowd.share_the_engine(sglang, extras={"long": {"priority": 5}, "stream": {"priority": 5}})
    assert outcome.wrong == [] and outcome.ended[0] == "long"


def test_paused_prompts_can_be_aborted_and_leave_no_memory_behind(sglang):
    with (
        crowd.smallest_chunks(sglang, share=0.05) as admin,
        crowd.streaming(sglang, [5, 6], 3000),
        ThreadPoolExecutor() as pool,
    ):
        first, *others = three_started_prompts(sglang, pool, admin, "abort")
        assert ask(sglang.listen, "/abort_request", {"rid": "first-abort"}, key=ADMIN_KEY)[0] == 200
        assert first.exception() or not first.result()["choices"][0]["text"]
        assert not others[0].done()
        answers = texts(others)
    assert answers == alone(sglang, (3000, "second"), (1000, "third"))
    eventually(lambda: ask(sglang.listen, "/flush_cache", key=ADMIN_KEY)[0] == 200)


def test_a_pause_for_new_weights_retracts_every_started_prompt(sglang):
    with crowd.smallest_chunks(sglang, share=0.05) as admin, ThreadPoolExecutor() as pool:
        with crowd.streaming(sglang, [5, 6], 3000):
            answers = three_started_prompts(sglang, pool, admin, "pause")
            assert ask(sglang.listen, "/pause_generation", {"mode": "retract"}, key=ADMIN_KEY)[0] == 200
            time.sleep(1)
            flushed = ask(sglang.listen, "/flush_cache", key=ADMIN_KEY)[0]  # it refuses while any request holds memory
            assert ask(sglang.listen, "/continue_generation", {}, key=ADMIN_KEY)[0] == 200
        assert flushed == 200
        assert texts(answers) == alone(sglang, (9000, "first"), (3000, "second"), (1000, "third"))


def test_prompts_that_do_not_fit_the_cache_together_all_end(sglang):
    prompts = [(11000, "a"), (5400, "b"), (2500, "c"), (10000, "d"), (100, "e")]
    with crowd.smallest_chunks(sglang, share=1), ThreadPoolExecutor(len(prompts)) as pool:
        answers = []
        for prompt in prompts:
            answers.append(pool.submit(sglang.complete, prompt_of(*prompt), 4))
            time.sleep(0.1)
        assert [answer.result()["usage"]["completion_tokens"] for answer in answers] == [4] * len(prompts)


def test_vllm_shares_with_speculation(tiny_llama, tmp_path):
    draft = {"method": "draft_model", "model": tiny_llama, "num_speculative_tokens": 2}
    flags = [f"--speculative-config={json.dumps(draft)}"]
    with Served(tmp_path, config(tiny_llama, engine="vllm", engine_args=flags)) as served:
        assert_shared(crowd.share_the_engine(served.ready(), stream_tokens=6000))


def test_vllm_shares_with_a_hybrid(sglang_python, tmp_path):
    """Its tokens are not compared: it runs only in bfloat16, where they depend on the chunks."""
    model = make_llama(sglang_python, tmp_path / "model", "hybrid")
    flags = "--dtype bfloat16 --enable-prefix-caching --max-num-seqs 4"
    with Served(tmp_path, config(model, engine="vllm", engine_args=flags)) as served:
        outcome = crowd.share_the_engine(served.ready())
    assert outcome.ended[-1] == "long" and outcome.pieces_meanwhile > 15


def test_an_older_sglang_shares_the_time_but_keeps_its_own_order_and_says_so(tiny_llama, tmp_path):
    with Served(tmp_path, config(tiny_llama, **older_builds.config("sglang-0.5.20"))) as served:
        outcome = crowd.share_the_engine(served.ready())
        assert outcome.wrong == [] and outcome.pieces_meanwhile > 15
        status = served.json("status")
    assert {"pauses", "sharing"} <= set(status["levers"]) and any("ordering" in note for note in status["notes"])
