"""Kept weights in a GPU's own memory, with nothing set: real ones, with drafts and quantized, and random ones of the
architectures that operators run."""

import json
import uuid

import pytest

from benchmarks.architectures import models
from benchmarks.architectures.setups import SETUPS, Setup
from tests.gpu.test_wrong_answers import DRAFT_FLAGS, FLAGS
from tests.support import weights
from tests.support.gpu import engine_python
from tests.support.models import CHAT_MODEL
from tests.support.serve import prompt_of
from tests.support.weights import ServedWithKeptWeights

pytestmark = [pytest.mark.engine, pytest.mark.gpu]
PROMPT = prompt_of(400, "weights")
ENV = {"VLLM_USE_FLASHINFER_SAMPLER": "0", "SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK": "1"}
LLAMA_8B = Setup("vllm", models.llama_8b, ("--enforce-eager",), context_tokens=4096)


def test_small_loaders():
    weights.check_small_loaders(engine_python("sglang"), "cuda")


def through_a_crash(served):
    def look():
        status = served.json("status")
        logprobs = served.complete(PROMPT, 8, logprobs=5, cache_salt=uuid.uuid4().hex)["choices"][0]["logprobs"]
        print(json.dumps([status["kept_weights"], status["kv_tokens"], logprobs]), served.cli("budget").stdout)
        return status, logprobs

    first, expected = look()
    assert first["kept_weights"]["why_not"] == ""
    with served.unreadable_files():
        served.crash()
    later, logprobs = look()
    assert later["generation"] == 2 and later["kept_weights"] == first["kept_weights"] | {"adopted": True}
    assert logprobs == expected
    # The first boot has also run the probe, and has had to estimate its warm-up.
    assert 0.99 <= later["kv_tokens"] / first["kv_tokens"] <= 1.05


@pytest.mark.parametrize("kind", ["plain", "drafts", "fp8"])
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_real_weights(engine, kind, tmp_path):
    flags = {"plain": [], "drafts": DRAFT_FLAGS[engine], "fp8": ["--quantization=fp8"]}[kind]
    config = {
        "engine": engine,
        "model": CHAT_MODEL,
        "python": engine_python(engine),
        "engine_args": [*FLAGS[engine].split(), *flags],
        "adapters": weights.adapters(engine),
        "memory": {"limit": "5GiB", "floor": "1GiB"},
        "prefill": {"max_chunk_tokens": 512},
        "max_context_tokens": 2048,
        "standby": False,
        "env": ENV | {"FAULT_FOLDER": str(tmp_path)},
    }
    with ServedWithKeptWeights(tmp_path, config) as served:
        through_a_crash(served.ready())


@pytest.mark.parametrize(
    ("name", "limit_gib"), [("glm-5.2-mtp", 15), ("deepseek-v4.1-dspark", 14), ("deepseek-v4", 14), ("llama-8b", 21)]
)
def test_random_weights(name, limit_gib, tmp_path):
    setup = SETUPS.get(name, LLAMA_8B)
    memory = {"limit": f"{limit_gib}GiB", "floor": "1GiB", **({"kv": setup.kv_pin} if name in SETUPS else {})}
    with ServedWithKeptWeights(tmp_path, setup.config() | {"memory": memory, "standby": False}) as served:
        through_a_crash(served.ready())
