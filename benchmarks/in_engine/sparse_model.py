"""Saves a DeepSeek-V3.2 of two dense layers with random weights: `sparse_model.py FOLDER`.

Its attention is one rank's share of the real model's at TP8, and its indexer is the whole one.
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

HIDDEN = 7168
MLP = 2304
HEADS = 16
VOCAB = 32000
LAYERS = 2
Q_RANK = 1536
KV_RANK = 512
NOPE = 128
ROPE = 64
INDEX_HEADS = 64
INDEX_SIZE = 128

CONFIG = {
    "architectures": ["DeepseekV32ForCausalLM"],
    "model_type": "deepseek_v32",
    "torch_dtype": "bfloat16",
    "hidden_size": HIDDEN,
    "intermediate_size": MLP,
    "vocab_size": VOCAB,
    "num_hidden_layers": LAYERS,
    "first_k_dense_replace": LAYERS,
    "num_attention_heads": HEADS,
    "num_key_value_heads": HEADS,
    "q_lora_rank": Q_RANK,
    "kv_lora_rank": KV_RANK,
    "qk_nope_head_dim": NOPE,
    "qk_rope_head_dim": ROPE,
    "v_head_dim": NOPE,
    "index_n_heads": INDEX_HEADS,
    "index_head_dim": INDEX_SIZE,
    "index_topk": 2048,
    "moe_intermediate_size": 256,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "moe_layer_freq": 1,
    "num_nextn_predict_layers": 0,
    "max_position_embeddings": 163840,
    "rope_scaling": {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096, "mscale_all_dim": 1.0},
}
LAYER = {
    "input_layernorm": (HIDDEN,),
    "post_attention_layernorm": (HIDDEN,),
    "self_attn.q_a_proj": (Q_RANK, HIDDEN),
    "self_attn.q_a_layernorm": (Q_RANK,),
    "self_attn.q_b_proj": (HEADS * (NOPE + ROPE), Q_RANK),
    "self_attn.kv_a_proj_with_mqa": (KV_RANK + ROPE, HIDDEN),
    "self_attn.kv_a_layernorm": (KV_RANK,),
    "self_attn.kv_b_proj": (HEADS * 2 * NOPE, KV_RANK),
    "self_attn.o_proj": (HIDDEN, HEADS * NOPE),
    "self_attn.indexer.wq_b": (INDEX_HEADS * INDEX_SIZE, Q_RANK),
    "self_attn.indexer.wk": (INDEX_SIZE, HIDDEN),
    "self_attn.indexer.k_norm": (INDEX_SIZE,),
    "self_attn.indexer.weights_proj": (INDEX_HEADS, HIDDEN),
    "mlp.gate_proj": (MLP, HIDDEN),
    "mlp.up_proj": (MLP, HIDDEN),
    "mlp.down_proj": (HIDDEN, MLP),
}


def main(folder: Path) -> None:
    torch.manual_seed(7)
    shapes = {"model.embed_tokens": (VOCAB, HIDDEN), "model.norm": (HIDDEN,), "lm_head": (VOCAB, HIDDEN)}
    shapes |= {f"model.layers.{n}.{name}": shape for n in range(LAYERS) for name, shape in LAYER.items()}
    weights = {
        f"{name}.weight": torch.randn(shape, device="cuda") * 0.02 if shape[1:] else torch.ones(shape)
        for name, shape in shapes.items()
    }
    weights |= {f"model.layers.{n}.self_attn.indexer.k_norm.bias": torch.zeros(INDEX_SIZE) for n in range(LAYERS)}
    save_file(
        {name: tensor.to("cpu", torch.bfloat16) for name, tensor in weights.items()}, folder / "model.safetensors"
    )
    (folder / "config.json").write_text(json.dumps(CONFIG))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
