"""The kept KV cache in a GPU's own memory, under real weights in bfloat16, with graphs and overlapped steps."""

import pytest

from tests.gpu.test_wrong_answers import FLAGS
from tests.support import kept
from tests.support.gpu import engine_python
from tests.support.kept import ServedWithKeptCache
from tests.support.models import CHAT_MODEL
from tests.support.serve import prompt_of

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
