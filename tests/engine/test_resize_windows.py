"""SGLang resizes the full-attention pool of a model with sliding windows, in pages."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import resizing
from tests.support.models import make_llama
from tests.support.serve import IN_ENGINE, Served, eventually, prompt_of

pytestmark = [pytest.mark.engine, pytest.mark.slow]
KV_TOKENS = 8192
PROMPTS = [prompt_of(128, "system") + prompt_of(300 + 20 * seed, seed) for seed in range(20)]


def test_the_tokens_stay_the_same_while_pages_move(sglang_python, tmp_path):
    model = make_llama(sglang_python, tmp_path / "model", "windows")
    config = {"model": model, "device": "cpu", "max_context_tokens": 1000, "prefill": {"max_chunk_tokens": 512}}
    config |= {"memory": {"floor": "1GiB", "kv": f"{KV_TOKENS} tokens"}, "engine_args": "--page-size 16"}
    attention = "sglang.srt.layers.attention.torch_native_backend"
    config["adapters"] = [{"file": str(IN_ENGINE / "windows_on_cpu.py"), "module": attention}]
    with Served(tmp_path, config) as served:
        status = served.ready().json("status")
        assert "resize" in status["levers"], json.dumps(status["notes"])
        assert "SWAKVPool" in served.cli("logs", "--lines=1000").stdout
        with ThreadPoolExecutor(4) as pool:
            expected = list(pool.map(lambda prompt: served.greedy(prompt, 24), PROMPTS))
        with resizing.under_load(served, PROMPTS, 24, clients=4) as answers:
            for tokens in (KV_TOKENS // 8, 2 * KV_TOKENS, KV_TOKENS // 2, KV_TOKENS, KV_TOKENS // 4):
                served.set(f"kv_tokens={max(tokens, status['kv_cache']['min_tokens'])}")
                count = len(answers)
                eventually(lambda count=count: len(answers) > count + 12, 300)
        assert [index for index, tokens in answers if tokens != expected[index]] == []
        assert served.json("status")["restarts"] == 0 and len({tuple(tokens) for tokens in expected}) == len(PROMPTS)
