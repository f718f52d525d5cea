"""What a model's `config.json` says about how it can be split, and the rules that both engines share."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from tidegate.workers.spec import Layout

_TEXT_SECTIONS = ("thinker_config", "llm_config", "language_config", "text_config")
_HEAD_KEYS = ("num_attention_heads", "n_head", "n_heads", "num_heads")
_KV_HEAD_KEYS = ("n_head_kv", "num_kv_heads", "num_key_value_heads", "multi_query_group_num", "num_attention_groups")
_FINEST_EXPERT_BLOCK = 32  # both engines can divide the blocks of routed experts down to this
_LENGTH_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "max_sequence_length",
    "seq_length",
    "max_seq_len",
    "model_max_length",
)


Layer = Literal["experts", "shared", "dense", "attention"]
_UNQUANTISED: dict[Layer, str] = {
    "experts": r"\bexperts\b",
    "shared": r"shared_experts?\b",
    "dense": r"mlp($|\.\w+_proj)",
}


@dataclass(frozen=True)
class Width:
    """A size that is cut up among the ranks."""

    key: str
    size: int
    layer: Layer
    block: int = 1  # of FP8 weights that share a scale


@dataclass(frozen=True)
class ModelShape:
    family: str  # its model_type
    heads: int
    kv_heads: int
    mla: bool
    widths: tuple[Width, ...]
    has_indexer: bool
    index_pool: int  # the tokens that share one key of the indexer
    has_sliding_window: bool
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
        layer_types = config.get("layer_types")
        return cls(
            family=family,
            heads=heads,
            kv_heads=1 if one_kv_head else _size(config, *_KV_HEAD_KEYS) or _size(attention, "kv_n_heads") or heads,
            mla=_size(config, "kv_lora_rank") is not None or family.startswith("deepseek_v4"),
            widths=tuple(_widths(config, experts)),
            has_indexer=any(key.startswith(("index_", "indexer_")) for key in config),
            index_pool=_size(config, "index_kpool") or 1,
            has_sliding_window=isinstance(layer_types, list) and "sliding_attention" in layer_types,
            experts=experts,
            vocab_size=_size(config, "vocab_size"),
            context_tokens=_context_tokens(config),
        )


def shared_objections(model: ModelShape, layout: Layout, parts: Mapping[Layer, int]) -> Iterator[str]:
    """`parts` has the kinds of layer that are cut into fewer than one for each rank."""
    tp = layout.attention_tp
    dcp = layout.dcp
    kv_heads = model.kv_heads
    named = f"tp {layout.tp}"
    if layout.dp_within_tp:
        named += f" in {layout.dp} attention groups"
    if layout.dp_within_tp and layout.tp % layout.dp:
        yield f"attention dp {layout.dp} does not divide tp {layout.tp}"
    if model.heads % tp:
        yield f"{named} does not divide the model's {model.heads} attention heads"
    if not model.mla and kv_heads % tp and tp % kv_heads:
        yield f"{named} neither divides the model's {kv_heads} KV heads nor is a multiple of them"
    for width in model.widths:
        if width.size % parts.get(width.layer, tp if width.layer == "attention" else layout.tp):
            yield f"{named} does not divide the model's {width.key} of {width.size}"
    if tp % dcp:
        yield f"dcp {dcp} does not divide {named}"
    # Ranks can split a context only if they have copies of the same KV head.
    if dcp > 1 and not model.mla and tp % (kv_heads * dcp):
        yield f"dcp {dcp} with {kv_heads} KV heads needs tp to be a multiple of {kv_heads * dcp}, and tp is {tp}"


def block_objections(model: ModelShape, layout: Layout, parts: Mapping[Layer, int]) -> Iterator[str]:
    for width in model.widths:
        share, rest = divmod(width.size, parts.get(width.layer, layout.tp))
        if share % width.block and not rest and share < width.size:
            yield (
                f"a rank would get {share} of the model's {width.key} of {width.size}, "
                f"and its FP8 blocks need a multiple of {width.block}"
            )


def _widths(config: Mapping[str, Any], experts: int | None) -> Iterator[Width]:
    expert_size = _size(config, "moe_intermediate_size")
    shared_experts = _size(config, "n_shared_experts") or 0
    shared_size = _size(config, "shared_expert_intermediate_size") or (expert_size or 0) * shared_experts
    candidates: list[tuple[str, int | None, Layer]] = [
        ("moe_intermediate_size", expert_size, "experts"),
        ("shared experts' width", shared_size, "shared"),
        ("o_groups", _size(config, "o_groups"), "attention"),
    ]
    # A mixture of experts lists a dense size even when no layer is dense. Without a size of their own, it is theirs.
    if not expert_size or config.get("first_k_dense_replace") or config.get("mlp_only_layers"):
        layer: Layer = "experts" if experts and not expert_size else "dense"
        candidates += [(key, _size(config, key), layer) for key in ("intermediate_size", "n_inner")]
    return (Width(key, size, layer, _fp8_block(config, layer)) for key, size, layer in candidates if size)


def _fp8_block(config: Mapping[str, Any], layer: Layer) -> int:
    """Return the size of that layer's FP8 blocks, or 1 if any such layer may be in another format."""
    scheme = config.get("quantization_config")
    if not isinstance(scheme, dict) or scheme.get("quant_method") != "fp8" or layer not in _UNQUANTISED:
        return 1
    for key in ("modules_to_not_convert", "ignored_layers"):
        left_out = scheme.get(key)
        if isinstance(left_out, list) and any(re.search(_UNQUANTISED[layer], str(name)) for name in left_out):
            return 1
    if layer == "experts" and config.get("expert_dtype", "fp8") != "fp8":
        return 1
    sizes = scheme.get("weight_block_size")
    if not isinstance(sizes, list):
        return 1
    block = max((size for size in sizes if type(size) is int and size > 0), default=1)
    return math.gcd(block, _FINEST_EXPERT_BLOCK) if layer == "experts" else block


def _size(config: Mapping[str, Any], *keys: str) -> int | None:
    """Return the value of the first key that has one positive whole number."""
    for key in keys:
        value = config.get(key)
        if type(value) is int and value > 0:
            return value
    return None


def _context_tokens(config: Mapping[str, Any]) -> int | None:
    lengths = list(filter(None, (_size(config, key) for key in _LENGTH_KEYS)))
    if not lengths:
        return None
    rope = config.get("rope_scaling") or config.get("rope_parameters")
    rope = rope if isinstance(rope, dict) else {}
    factor = rope.get("factor")
    stretched = "original_max_position_embeddings" not in rope and rope.get("rope_type") != "llama3"
    if stretched and isinstance(factor, int | float):
        return int(max(lengths) * factor)
    return max(lengths)
