import json

import pytest

from tests.support.serve import run_tidegate
from tests.unit.conftest import LLAMA
from tidegate.controller.config.layout import judge_layout
from tidegate.workers.engines import ENGINES
from tidegate.workers.engines.model import ModelShape
from tidegate.workers.spec import Layout

MLA = {"model_type": "deepseek_v3", "num_attention_heads": 128, "num_key_value_heads": 128, "kv_lora_rank": 512}
V4 = {"model_type": "deepseek_v4", "num_attention_heads": 64, "num_key_value_heads": 1, "o_groups": 8}


def judge(engine, config, device=None, **layout):
    return judge_layout(ENGINES[engine], ModelShape.from_config(config), Layout(**layout), device)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("config", "layout", "objection"),
    [
        (LLAMA, {"tp": 3}, "32 attention heads"),
        ({"num_attention_heads": 12, "num_key_value_heads": 3}, {"tp": 2}, "3 KV heads"),
        ({**LLAMA, "intermediate_size": 1004}, {"tp": 8}, "intermediate_size of 1004"),
        (LLAMA, {"tp": 4, "nodes": 3}, "3 nodes"),
        (LLAMA, {"tp": 4, "dcp": 2}, "multiple of 8"),
        (LLAMA, {"tp": 8, "dcp": 4}, "multiple of 16"),
        (MLA, {"tp": 4, "dcp": 8}, "dcp 8 does not divide tp 4"),
        (MLA, {"tp": 4, "dcp": 2, "device": "cpu"}, "no DCP on a CPU"),
        (V4, {"tp": 4, "dcp": 2}, "DeepSeek-V4"),
        (V4, {"tp": 16}, "o_groups"),
    ],
)
def test_an_illegal_layout_is_refused(engine, config, layout, objection):
    assert objection in judge(engine, config, **layout).problems[0]


@pytest.mark.parametrize("engine", ENGINES)
def test_gqa_splits_a_context_only_over_copies_of_a_kv_head_and_mla_over_all_ranks(engine):
    assert judge(engine, LLAMA, tp=16).legal == {
        "tp": [1, 2, 4, 8, 16, 32],
        "dcp": [1, 2, 4],
        "nodes": [1, 2, 4, 8, 16],
    }
    assert judge(engine, MLA, tp=8).legal["dcp"] == [1, 2, 4, 8]
    assert judge(engine, MLA, tp=8, dcp=8, nodes=2).problems == ()


def test_only_vllm_needs_tp_to_divide_the_padded_vocabulary():
    config = {"num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 32000}
    assert (judge("sglang", config).legal["tp"], judge("vllm", config).legal["tp"]) == ([1, 3, 9], [1])


def test_nested_and_older_configs_are_understood():
    assert ModelShape.from_config({"model_type": "wrapper", "text_config": MLA}).mla
    older = ModelShape.from_config({"n_head": 12, "multi_query": True, "n_positions": 1024})
    assert (older.heads, older.kv_heads, older.context_tokens) == (12, 1, 1024)


def test_check_exits_2_and_lists_the_legal_values(model_folder, tmp_path):
    (config := tmp_path / "c.yaml").write_text("model: model\nparallel: {tp: 8, dcp: 4}")
    refused = run_tidegate("check", config)
    assert refused.returncode == 2
    assert "legal tp: 1, 2, 4, 8, 16, 32; at tp 8, legal dcp: 1, 2; legal nodes: 1, 2, 4, 8" in refused.stderr
    as_json = run_tidegate("check", config, "--json")
    assert as_json.returncode == 2 and json.loads(as_json.stdout)["legal"]["dcp"] == [1, 2]
    assert run_tidegate("check", model_folder).stdout.startswith("OK")
