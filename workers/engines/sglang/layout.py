"""The layouts that SGLang 1.0.1 can run."""

from collections.abc import Iterator

from tidegate.workers.engines.flags import Options, number_of, values_of
from tidegate.workers.engines.model import Layer, ModelShape, block_objections, shared_objections
from tidegate.workers.spec import Layout

_WHOLE_EXPERTS = ("qwen2_moe", "qwen3_moe", "deepseek_v2", "deepseek_v3", "glm4_moe")


def objections(model: ModelShape, layout: Layout, options: Options) -> Iterator[str]:
    parts = _parts(layout, options)
    # SGLang itself checks KV heads against DCP only on XPUs. On CUDA such a layout would mix up the heads' caches.
    yield from shared_objections(model, layout, parts)
    if options.device != "cpu" and not model.family.startswith("bailing"):  # those take a part of a block
        yield from block_objections(model, layout, parts)
    if model.family.startswith(_WHOLE_EXPERTS) and model.experts is not None and layout.tp > model.experts:
        yield f"tp {layout.tp} is more than the model's {model.experts} experts"
    if layout.dp > 1 and layout.nodes > 1 and not layout.dp_within_tp:
        yield "SGLang runs dp on several nodes only as attention DP (--attn-dp-size, or --enable-dp-attention)"
    if layout.dcp > 1 and options.device == "cpu":
        yield "SGLang has no DCP on a CPU"
    if layout.dcp > 1 and model.family.startswith("deepseek_v4"):
        yield "SGLang's DeepSeek-V4 backend has no DCP"


def _parts(layout: Layout, options: Options) -> dict[Layer, int]:
    tp = layout.tp
    args = options.args
    whole_experts = bool(set(values_of("--moe-a2a-backend", args)) - {"none"})
    whole_shared = whole_experts or options.env.get("SGLANG_SHARED_EXPERT_TP1", "0").lower() not in ("0", "false")
    return {
        "experts": 1 if whole_experts else max(1, tp // number_of("--ep-size --expert-parallel-size", args, 1)),
        "shared": 1 if whole_shared else tp,
        "dense": number_of("--moe-dense-tp-size", args, tp),
    }
