"""A hybrid's state cache and the rehearsal, on real SGLang. The layers' kernels need a GPU, and are left out."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support import crowd
from tests.support.samples import GIB, MIB
from tests.support.serve import IN_ENGINE, Served, prompt_of
from tidegate.controller.budget import reports

pytestmark = [pytest.mark.engine, pytest.mark.slow]
HOOKED = ("sglang.srt.models.qwen3_next", "tidegate.adapters.sglang.kv")
SIZES = {"hidden_size": 128, "num_hidden_layers": 4, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64}
EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
}


def test_states_and_kv_share_the_limit_and_nothing_of_the_probes_pool_stays(tiny_llama, tmp_path):
    model = Path(shutil.copytree(tiny_llama, tmp_path / "model"))
    hybrid = {"architectures": ["Qwen3NextForCausalLM"], "model_type": "qwen3_next", "vocab_size": 512}
    hybrid |= {"full_attention_interval": 4, "max_position_embeddings": 4096}
    (model / "config.json").write_text(json.dumps(hybrid | SIZES | EXPERTS))
    config = {
        "model": str(model),
        "device": "cpu",
        "engine_args": ["--load-format=dummy"],
        "memory": {"limit": "5GiB", "floor": "512MiB"},
        "adapters": [{"file": str(IN_ENGINE / "hybrid_without_kernels.py"), "module": module} for module in HOOKED],
    }
    with Served(tmp_path, config) as served:
        budget = served.ready().json("budget")
        assert served.complete(prompt_of(4000, seed=1), 4)["usage"]["total_tokens"] == 4004
        (reserved_bytes,) = served.metric("tidegate_memory_reserved_bytes").values()
        outcome = crowd.share_the_engine(served, long_tokens=4000)
        assert outcome.wrong == []  # this long prompt may be nearly done when the others come, so any order is right
        prompts = [prompt_of(1500, seed) for seed in (2, 3)]
        expected, least_tokens = (
            [served.greedy(prompt, 4) for prompt in prompts],
            served.json("status")["kv_cache"]["min_tokens"],
        )
        served.set(f"kv_tokens={least_tokens}")
        assert [served.greedy(prompt, 4) for prompt in prompts] == expected
        assert served.complete(prompt_of(4000, seed=4), 4)["usage"]["total_tokens"] == 4004
        assert served.metric("tidegate_memory_reserved_bytes")[0] < reserved_bytes - GIB
    (offer,) = reports.load(Path(budget["report_path"])).offers
    (rank,) = budget["ranks"]
    state_bytes = next(item["bytes"] for item in rank["items"] if item["name"] == "state_cache")
    # They are split before the warm-up, which then comes out of the KV cache alone.
    assert state_bytes / rank["offered_bytes"] == pytest.approx(0.9, abs=0.1) and 4 * GIB < reserved_bytes < 4.5 * GIB
    assert offer.reading.allocated_bytes < 500 * MIB  # the probe's states alone are 600
    assert any(step.shape.decodes for step in offer.probed.served)
