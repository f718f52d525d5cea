"""Model folders for `--load-format dummy`: each architecture at its published widths, with few layers and experts."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

VOCABULARY = 32000
EXPERTS, EXPERT_WIDTH = 16, 512
MILLION = 1 << 20

Config = dict[str, Any]


def _named(architecture: str, model_type: str, width: int, layers: int, context_tokens: int) -> Config:
    return {
        "architectures": [architecture],
        "model_type": model_type,
        "hidden_size": width,
        "num_hidden_layers": layers,
        "max_position_embeddings": context_tokens,
        "vocab_size": VOCABULARY,
        "dtype": "bfloat16",
        "tie_word_embeddings": False,
        **{f"{name}_token_id": number for number, name in enumerate(("bos", "eos", "pad"))},
    }


def _prefixed(prefix: str, **values: Any) -> Config:
    return {f"{prefix}_{name}": value for name, value in values.items()}


def _heads(queries: int, keys: int) -> Config:
    return {"num_attention_heads": queries, "num_key_value_heads": keys}


def _deepseek_experts(active: int, scoring: str, scale: float, dense_layers: int) -> Config:
    return {
        **_prefixed("n", routed_experts=EXPERTS, shared_experts=1, group=1),
        **_prefixed("topk", group=1, method="noaux_tc"),
        "num_experts_per_tok": active,
        "moe_intermediate_size": EXPERT_WIDTH,
        "first_k_dense_replace": dense_layers,
        "scoring_func": scoring,
        "routed_scaling_factor": scale,
        "norm_topk_prob": True,
        "hidden_act": "silu",
    }


def llama_8b() -> Config:
    """It is whole, with all its layers and its vocabulary."""
    named = _named("LlamaForCausalLM", "llama", 4096, 32, MILLION // 8)
    return {**named, **_heads(32, 8), "intermediate_size": 14336, "vocab_size": 128_256}


def narrow_llama() -> Config:
    """With the KV cache of the 8B one."""
    return {**llama_8b(), **_heads(16, 8), "hidden_size": 2048, "intermediate_size": 5632, "vocab_size": VOCABULARY}


def glm_5_2() -> Config:
    """Latent attention with a sparse indexer, and an MTP layer."""
    return {
        **_named("GlmMoeDsaForCausalLM", "glm_moe_dsa", 6144, 3, MILLION),
        **_heads(64, 64),
        **_deepseek_experts(8, "sigmoid", 2.5, dense_layers=1),
        **_prefixed("qk", head_dim=256, nope_head_dim=192, rope_head_dim=64),
        **_prefixed("index", n_heads=32, head_dim=128, topk=2048),
        "q_lora_rank": 2048,
        "kv_lora_rank": 512,
        "v_head_dim": 256,
        "intermediate_size": 12288,
        "mlp_layer_types": ["dense", "sparse", "sparse"],
        "moe_layer_freq": 1,
        "rope_parameters": {"rope_type": "default", "rope_theta": 8_000_000},
        "indexer_rope_interleave": True,
        "rms_norm_eps": 1e-5,
        "num_nextn_predict_layers": 1,
    }


def qwen3_next() -> Config:
    """Three gated delta layers for each one of full attention, and an MTP layer."""
    return {
        **_named("Qwen3NextForCausalLM", "qwen3_next", 2048, 8, MILLION // 4),
        **_heads(16, 2),
        **_prefixed("linear", num_key_heads=16, num_value_heads=32, key_head_dim=128, value_head_dim=128),
        **_prefixed("num", experts=EXPERTS, experts_per_tok=8, nextn_predict_layers=1),
        "linear_conv_kernel_dim": 4,
        "full_attention_interval": 4,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "intermediate_size": 5120,
        "moe_intermediate_size": EXPERT_WIDTH,
        "shared_expert_intermediate_size": EXPERT_WIDTH,
    }


def _deepseek_v4_family(model_type: str, width: int, layers: int) -> Config:
    """A sliding window beside compressed sparse attention."""
    yarn = {"factor": 16, "original_max_position_embeddings": MILLION // 16, **_prefixed("beta", fast=32, slow=1)}
    return {
        **_named("DeepseekV4ForCausalLM", model_type, width, layers, MILLION),
        **_heads(64, 1),
        **_deepseek_experts(6, "sqrtsoftplus", 1.5, dense_layers=0),
        **_prefixed("o", lora_rank=1024, groups=8),
        **_prefixed("hc", mult=4, sinkhorn_iters=20, eps=1e-6),
        **_prefixed("rope", theta=10_000, scaling={"rope_type": "yarn", **yarn}),
        **_prefixed("index", head_dim=128, topk=512),
        "compress_rope_theta": 160_000,
        "num_hash_layers": 0,
        "head_dim": 512,
        "qk_rope_head_dim": 64,
        "sliding_window": 128,
        "swiglu_limit": 10.0,
        "rms_norm_eps": 1e-6,
        "attention_bias": False,
    }


def deepseek_v4() -> Config:
    """Its weights are FP8, and its layers compress by 4 and by 128."""
    fp8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "scale_fmt": "ue8m0"}
    return {
        **_deepseek_v4_family("deepseek_v4", 4096, 4),
        "compress_ratios": [0, 4, 128, 4, 0],
        "index_n_heads": 64,
        "q_lora_rank": 1024,
        "num_nextn_predict_layers": 1,
        "expert_dtype": "fp8",
        "quantization_config": {**fp8, "weight_block_size": [128, 128]},
    }


def deepseek_v4_1() -> Config:
    """Its layers share their caches and their selections, and it has three DSpark layers."""
    return {
        **_deepseek_v4_family("deepseek_v41", 5120, 6),
        **_prefixed("index", n_heads=32, source_layer_ids=[2, 4, 5]),
        **_prefixed("candidate", source_layer_id=4, topk_blocks=2048, block_size=8),
        **_prefixed("dspark", block_size=5, target_layer_ids=[3, 4, 5], noise_token_id=VOCABULARY - 1),
        **_prefixed("dspark", markov_rank=256, n_routed_experts=EXPERTS, num_experts_per_tok=3),
        "compress_ratios": [0, 0, 2, 2, 1, 1, 0, 0, 0],
        "num_nextn_predict_layers": 3,
        "qk_nope_head_dim": 448,
        "v_head_dim": 512,
        "q_lora_rank": 1280,
        "kv_source_layer_ids": [2, 4],
        "engram_layer_ids": [],
    }


def deepseek_v4_1_quantized() -> Config:
    """Its dense layers are MXFP8 and its experts FP4, in the form of the published config."""
    fp8 = {**deepseek_v4()["quantization_config"], "weight_block_size": [32, 32]}
    text = {name: value for name, value in deepseek_v4_1().items() if name != "architectures"}
    return {
        "architectures": ["DeepseekV41ForCausalLM"],
        "model_type": "deepseek_v41",
        "dtype": "bfloat16",
        "vocab_size": VOCABULARY,
        "quantization_config": {**fp8, "expert_dtype": "fp4"},
        "text_config": text,
    }


def build(architecture: Callable[[], Config], parent: Path) -> str:
    """Its tokenizer spells token 17 as `w17`."""
    (folder := parent / architecture.__name__).mkdir(parents=True, exist_ok=True)
    vocabulary = {f"w{number}": number for number in range(architecture()["vocab_size"])}
    words = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "w2"}
    tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": words}
    tokenizer |= dict.fromkeys(("truncation", "padding", "normalizer", "post_processor", "decoder"))
    files = {
        "config.json": json.dumps(architecture()),
        "tokenizer.json": json.dumps(tokenizer),
        "tokenizer_config.json": json.dumps(
            {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "w0", "eos_token": "w1"}
        ),
    }
    no_weights = (2).to_bytes(8, "little") + b"{}"  # loaders look for such a file
    for name, content in {
        **{name: text.encode() for name, text in files.items()},
        "model.safetensors": no_weights,
    }.items():
        if not (path := folder / name).exists() or path.read_bytes() != content:  # another engine may be reading it
            path.write_bytes(content)
    return str(folder)
