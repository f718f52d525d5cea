"""The oldest vLLM that has the resize lever."""

import pytest

from tests.support import older_builds, resizing
from tests.support.models import make_llama
from tests.support.serve import Served, eventually, prompt_of

pytestmark = [pytest.mark.engine, pytest.mark.slow]
PROMPTS = [prompt_of(256, "system") + prompt_of(400 + 30 * seed, seed) for seed in range(8)]


def test_its_cache_goes_down_to_an_eighth_and_back_under_load_with_the_same_tokens(sglang_python, tmp_path):
    older = older_builds.config("vllm-0.30.0")
    config = resizing.config("vllm", make_llama(sglang_python, tmp_path / "model", "heads"), tmp_path)
    with Served(tmp_path, config | {"env": config["env"] | older["env"], "parallel": {"tp": 1}}) as served:
        expected = [served.ready().greedy(prompt, 24) for prompt in PROMPTS]
        with resizing.under_load(served, PROMPTS, 24) as answers:
            for kv_tokens in (resizing.KV_TOKENS // 8, resizing.KV_TOKENS):
                served.set(f"kv_tokens={kv_tokens}")
                assert served.metric("tidegate_kv_tokens") == {0: kv_tokens}
                enough = len(answers) + len(PROMPTS)
                eventually(lambda enough=enough: len(answers) > enough, 300)
        assert [index for index, tokens in answers if tokens != expected[index]] == []
        assert "vllm 0.30.0" in served.output and served.json("status")["restarts"] == 0
