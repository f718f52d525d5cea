"""What a model's `config.json` says about how it can be split, and the rules that both engines share."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tidegate.workers.spec import Layout

_TEXT_SECTIONS = ("thinker_config", "llm_config", "language_config", "text_config")
_HEAD_KEYS = ("num_attention_heads", "n_head", "n_heads", "num_heads")
_KV_HEAD_KEYS = ("n_head_kv", "num_kv_heads", "num_key_value_heads", "multi_query_group_num", "num_attention_groups")
_LENGTH_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "max_sequence_length",
    "seq_length",
    "max_seq_len",
    "model_max_length",
)


@dataclass(frozen=True)
class ModelShape:
    family: str  # its model_type
    heads: int
    kv_heads: int
    mla: bool
    split_sizes: Mapping[str, int]  # other sizes that TP divides, by their keys
    has_indexer: bool
    experts: int | None
    vocab_size: int | None
    context_tokens: int | None  # the most that either engine would derive

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "ModelShape":
        for section in _TEXT_SECTIONS:
            if isinstance(config.get(section), dict):
                config = {**config, **config[section]}
        if (heads := _size(config, *_HEAD_KEYS)) is None:
            raise ValueError("it has no num_attention_heads")
        family = str(config.get("model_type", ""))
        one_kv_head = config.get("multi_query") and not config.get("new_decoder_architecture")
        attention = config["attn_config"] if isinstance(config.get("attn_config"), dict) else {}
        experts = _size(config, "n_routed_experts", "num_experts", "num_local_experts")
        # A mixture of experts lists a dense size even when no layer is dense.
        dense = (
            "moe_intermediate_size" not in config
            or config.get("first_k_dense_replace")
            or config.get("mlp_only_layers")
        )
        split_keys = ("moe_intermediate_size", "o_groups", *(("intermediate_size", "n_inner") if dense else ()))
        return cls(
            family=family,
            heads=heads,
            kv_heads=1 if one_kv_head else _size(config, *_KV_HEAD_KEYS) or _size(attention, "kv_n_heads") or heads,
            mla=_size(config, "kv_lora_rank") is not None or family.startswith("deepseek_v4"),
            split_sizes={key: size for key in split_keys if (size := _size(config, key))},
            has_indexer=any(key.startswith(("index_", "indexer_")) for key in config),
            experts=experts,
            vocab_size=_size(config, "vocab_size"),
            context_tokens=_context_tokens(config),
        )


def shared_objections(model: ModelShape, layout: Layout) -> Iterator[str]:
    tp, dcp, kv_heads = layout.tp, layout.dcp, model.kv_heads
    if model.heads % tp:
        yield f"tp {tp} does not divide the model's {model.heads} attention heads"
    if not model.mla and kv_heads % tp and tp % kv_heads:
        yield f"tp {tp} neither divides the model's {kv_heads} KV heads nor is a multiple of them"
    for key, size in model.split_sizes.items():
        if size % tp:
            yield f"tp {tp} does not divide the model's {key} of {size}"
    if layout.world_size % layout.nodes:
        yield f"{layout.nodes} nodes cannot share tp {tp} evenly"
    if tp % dcp:
        yield f"dcp {dcp} does not divide tp {tp}"
    # Ranks can split a context only if they hold copies of the same KV head.
    if dcp > 1 and not model.mla and tp % (kv_heads * dcp):
        yield f"dcp {dcp} with {kv_heads} KV heads needs tp to be a multiple of {kv_heads * dcp}, and tp is {tp}"


def _size(config: Mapping[str, Any], *keys: str) -> int | None:
    """The first of the keys that holds one positive whole number."""
    return next((value for key in keys if type(value := config.get(key)) is int and value > 0), None)


def _context_tokens(config: Mapping[str, Any]) -> int | None:
    lengths = [length for key in _LENGTH_KEYS if (length := _size(config, key))]
    rope = config.get("rope_scaling") or config.get("rope_parameters")
    rope = rope if isinstance(rope, dict) else {}
    factor = rope.get("factor")
    stretched = "original_max_position_embeddings" not in rope and rope.get("rope_type") != "llama3"
    return int(max(lengths) * (factor if stretched and isinstance(factor, int | float) else 1)) if lengths else None
