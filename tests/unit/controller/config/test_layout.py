import json

import pytest

from tests.support.serve import run_tidegate
from tests.unit.conftest import LLAMA
from tidegate.controller.config.layout import judge_layout
from tidegate.workers.engines import ENGINES
from tidegate.workers.engines.flags import Options
from tidegate.workers.engines.model import ModelShape
from tidegate.workers.spec import Layout

MLA = {"model_type": "deepseek_v3", "num_attention_heads": 128, "num_key_value_heads": 128, "kv_lora_rank": 512}
V4 = {"model_type": "deepseek_v4", "num_attention_heads": 64, "num_key_value_heads": 1, "o_groups": 8}
FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
EXPERTS = {**MLA, **FP8, "n_routed_experts": 256, "moe_intermediate_size": 2048}
SHARED, DENSE = {**EXPERTS, "n_shared_experts": 1}, {"first_k_dense_replace": 3, "intermediate_size": 18432}
EXPERT_PARALLEL = {"vllm": "--enable-expert-par", "sglang": "--ep-size 32"}


def judge(engine, config, device=None, args="", env=None, **layout):
    options = Options(device, args.split(), env or {})
    return judge_layout(ENGINES[engine], ModelShape.from_config(config), Layout(**layout), options)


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


@pytest.mark.parametrize("engine", ENGINES)
def test_a_rank_must_get_whole_fp8_blocks_of_the_layers_that_are_cut(engine):
    def problem(config, args=""):
        return next(iter(judge(engine, config, args=args, tp=32).problems), "")

    for args in ("", EXPERT_PARALLEL[engine]):
        assert "a rank would get 64 of the model's shared experts' width of 2048" in problem(SHARED, args)
        assert "576 of the model's intermediate_size" in problem(EXPERTS | DENSE, args)
    assert judge(engine, SHARED).legal["tp"] == [1, 2, 4, 8, 16]
    kept = FP8["quantization_config"] | {"modules_to_not_convert": ["model.layers.3.mlp.shared_experts"]}
    assert [problem(SHARED | {"quantization_config": scheme}) for scheme in (None, kept)] == ["", ""]

    narrow = {**EXPERTS, "moe_intermediate_size": 1536}
    assert "48 of the model's moe_intermediate_size of 1536" in problem(narrow)
    assert problem(narrow, EXPERT_PARALLEL[engine]) == "" and judge(engine, narrow).legal["tp"] == [1, 2, 4, 8, 16]


def test_sglang_cuts_each_kind_of_layer_as_its_options_say():
    config, whole = SHARED | DENSE, "--moe-dense-tp-size=1"
    assert judge("sglang", config, args=f"--moe-a2a-backend deepep {whole}", tp=32).problems == ()
    assert judge("sglang", config, args=whole, env={"SGLANG_SHARED_EXPERT_TP1": "1"}, tp=32).problems == ()
    assert [bool(judge("sglang", EXPERTS, args=f"--ep {n}", tp=128).problems) for n in (1, 2)] == [True, False]


def test_vllm_has_no_dcp_for_a_sliding_window():
    config = {**LLAMA, "layer_types": ["sliding_attention", "full_attention"]}
    assert "no DCP for sliding-window" in judge("vllm", config, tp=8, dcp=2).problems[0]
    assert judge("vllm", config, tp=8).problems == ()


@pytest.mark.parametrize(("size", "legal"), [(None, False), (2, False), (4, True), (64, True)])
def test_dcp_on_vllm_must_interleave_whole_keys_of_a_pooled_indexer(size, legal):
    config, args = {"text_config": {**MLA, "index_kpool": 4}}, f"--cp-kv-cache-interleave-size {size}" if size else ""
    problems = judge("vllm", config, args=args, tp=2, dcp=2).problems
    assert problems == () if legal else "needs --cp-kv-cache-interleave-size=4" in problems[0]


def test_a_fork_is_trusted_with_any_layout_that_the_nodes_can_share(model_folder, tmp_path):
    def checked(parallel):
        (config := tmp_path / "c.yaml").write_text(f"model: model\nparallel: {parallel}")
        return json.loads(run_tidegate("check", config, "--json").stdout)

    assert "set parallel.check: false" in checked("{tp: 3}")["problems"][-1]
    trusted = checked("{tp: 3, nodes: 3, check: false}")
    assert trusted["ok"] and trusted["parallel"] == {"tp": 3, "dcp": 1, "pp": 1, "dp": 1, "nodes": 3}
    assert trusted["legal"]["tp"] == [1, 2, 4, 8, 16, 32] and "parallel.check is false" in trusted["notes"][0]
    assert checked("{tp: 3, nodes: 2, check: false}")["problems"] == ["parallel: 2 nodes cannot share tp 3 evenly"]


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
