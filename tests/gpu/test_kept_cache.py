"""The kept KV cache in a GPU's own memory, with graphs and overlapped steps."""

import time

import pytest

from tests.gpu import architectures
from tests.gpu.test_wrong_answers import FLAGS
from tests.support import kept
from tests.support.gpu import engine_python
from tests.support.kept import ServedWithKeptCache
from tests.support.models import CHAT_MODEL
from tests.support.serve import IN_ENGINE, eventually, prompt_of

pytestmark = [pytest.mark.engine, pytest.mark.gpu]


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_after_a_shrink_and_a_kill_a_prefix_gives_the_logprobs_of_an_ordinary_hit(engine, tmp_path):
    config = kept.config(
        engine,
        CHAT_MODEL,
        tmp_path,
        device="cuda",
        python=engine_python(engine),
        engine_args=FLAGS[engine].split(),
        memory={"limit": "5GiB", "floor": "1GiB"},
        prefill={"max_chunk_tokens": 512},
        env={"VLLM_USE_FLASHINFER_SAMPLER": "0", "SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK": "1"},
    )
    with ServedWithKeptCache(tmp_path, config) as served:
        assert served.ready().kept()["why_not"] == ""
        boot_tokens = served.json("status")["kv_cache"]["boot_tokens"]
        prompts = [prompt_of(1900, seed) for seed in range(3)]
        expected = [served.ordinary_hit(prompt) for prompt in prompts]
        served.set(f"kv_tokens={boot_tokens // 3}")
        served.set("kv_tokens=auto")
        served.crash()
        print(served.cli("status").stdout)

        status = served.json("status")
        assert status["generation"] == 2 and status["kept_cache"]["adopted_tokens"] >= 3 * expected[0].cached_tokens
        assert [served.answer(prompt) for prompt in prompts] == expected
        assert status["kv_cache"]["boot_tokens"] == pytest.approx(boot_tokens, rel=0.1)


def damaged(served, prompt, pool):
    """Compute the prompt and zero its blocks in that pool. Return the hits from before, and the answer after."""
    before = architectures.OrdinaryHits(served, prompt)
    (order := served.folder / "damage").write_text(pool)
    eventually(lambda: not order.exists(), 20)
    return before, served.answer(prompt)


@pytest.mark.parametrize(
    ("name", "pools"),
    [
        pytest.param(name, pools, id=name)
        for name, pools in {
            "glm-5.2-mtp": ["cache"],
            "qwen3-next-mtp": ["cache"],
            "deepseek-v4": ["cache"],
            "small-vllm-fp8": ["cache"],
            "deepseek-v4.1-dspark": ["cache", "side"],
            "qwen3-next-sglang": ["cache", "side"],
            "glm-5.2-sglang": ["cache"],
            "small-sglang-fp8-drafts": ["cache"],
        }.items()
    ],
)
def test_a_prefix_outlasts_a_kill_exactly_and_a_damaged_one_is_computed(name, pools, tmp_path):
    config = architectures.config(name)
    config["adapters"] = [{"file": str(IN_ENGINE / "kept_damage.py"), "module": "tidegate.adapters.keeping.index"}]
    config["env"] |= {"FAULT_FOLDER": str(tmp_path)}
    with ServedWithKeptCache(tmp_path, config) as served:
        assert served.ready().kept()["why_not"] == ""
        spoiled, sound = {pool: prompt_of(4650, pool) for pool in pools}, prompt_of(4650, "sound")
        controls = {pool: damaged(served, prompt, pool) for pool, prompt in spoiled.items()}
        hits, fresh = architectures.OrdinaryHits(served, sound), served.answer(sound[:300], cache_salt="first")
        time.sleep(1)
        served.crash()

        restored, computed = served.answer(sound), {pool: served.answer(prompt) for pool, prompt in spoiled.items()}
        print(served.cli("status").stdout, served.last_event())
        print("the boots differ by", architectures.distance(fresh, served.answer(sound[:300], cache_salt="second")))
        is_exact = hits.include(restored, "kept")
        is_seen = {pool: not before.include(after, f"damaged {pool}") for pool, (before, after) in controls.items()}
        assert {pool: answer.cached_tokens for pool, answer in computed.items()} == dict.fromkeys(pools, 0)
        assert is_exact and restored.cached_tokens > 4000
        assert all(is_seen.values()) and all(after.cached_tokens > 4000 for _, after in controls.values())
        assert "checksums" in served.last_event() and served.json("status")["generation"] == 2
