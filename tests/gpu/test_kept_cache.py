"""The kept KV cache in a GPU's own memory, with graphs and overlapped steps."""

import pytest

from tests.gpu import architectures
from tests.support.kept import ServedWithKeptCache
from tests.support.serve import prompt_of

pytestmark = [pytest.mark.engine, pytest.mark.gpu]


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_after_a_shrink_and_a_kill_a_prefix_gives_the_logprobs_of_an_ordinary_hit(engine, tmp_path):
    config = architectures.small_config(engine, tmp_path, "5GiB")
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


@pytest.mark.parametrize("name", architectures.NAMES)
def test_a_prefix_outlasts_a_kill_exactly_and_a_damaged_one_is_computed(name, tmp_path):
    pools, hits, is_seen = architectures.pools_of(name), {}, {}
    prompts = {kind: prompt_of(architectures.PROMPT_TOKENS, kind) for kind in (*pools, "sound")}
    with ServedWithKeptCache(tmp_path, architectures.config(name, tmp_path)) as served:
        assert served.ready().kept()["why_not"] == ""
        for kind, prompt in prompts.items():
            hits[kind] = architectures.OrdinaryHits(served, prompt)
            if kind in pools:
                architectures.damage(served, kind)
                after = served.answer(prompt)
                is_seen[kind] = not hits[kind].include(after, f"damaged {kind}") and after.cached_tokens > 4000
        fresh = served.answer(prompts["sound"][:300], cache_salt="first")
        served.crash()

        answers = {kind: served.answer(prompt) for kind, prompt in prompts.items()}
        is_exact = {kind: hits[kind].include(answer, f"{kind} after the kill") for kind, answer in answers.items()}
        again = served.answer(prompts["sound"][:300], cache_salt="second")
        architectures.note(served, f"the boots differ by {architectures.distance(fresh, again)}")
        assert is_exact["sound"] and answers["sound"].cached_tokens > 4000 and all(is_seen.values())
        assert not any(answers[pool].cached_tokens for pool in pools) and "checksums" in served.last_event()
