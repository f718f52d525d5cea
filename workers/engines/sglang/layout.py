"""The layouts that SGLang 1.0.1 can run."""

from collections.abc import Iterator, Sequence

from tidegate.workers.engines.flags import number_of, values_of
from tidegate.workers.engines.model import Layer, ModelShape, block_objection, shared_objections
from tidegate.workers.spec import Layout

_WHOLE_EXPERTS = ("qwen2_moe", "qwen3_moe", "deepseek_v2", "deepseek_v3", "glm4_moe")


def objections(model: ModelShape, layout: Layout, device: str | None, args: Sequence[str]) -> Iterator[str]:
    parts = _parts(layout, args)
    # SGLang itself checks KV heads against DCP only on XPUs. On CUDA such a layout would mix up the heads' caches.
    yield from shared_objections(model, layout, parts)
    takes_part_blocks = device == "cpu" or model.family.startswith("bailing")
    for width in () if takes_part_blocks else model.widths:
        share, cuts = divmod(width.size, parts.get(width.layer, layout.tp))
        if share % width.block and not cuts and share < width.size:
            yield block_objection(width, share)
    if model.family.startswith(_WHOLE_EXPERTS) and model.experts is not None and layout.tp > model.experts:
        yield f"tp {layout.tp} is more than the model's {model.experts} experts"
    if layout.dcp > 1 and device == "cpu":
        yield "SGLang has no DCP on a CPU"
    if layout.dcp > 1 and model.family.startswith("deepseek_v4"):
        yield "SGLang's DeepSeek-V4 backend has no DCP"


def _parts(layout: Layout, args: Sequence[str]) -> dict[Layer, int]:
    dense = number_of("--moe-dense-tp-size", args, layout.tp)
    if set(values_of("--moe-a2a-backend", args)) - {"none"}:  # then each rank has whole experts, the shared ones too
        return {"experts": 1, "shared": 1, "dense": dense}
    return {"experts": max(1, layout.tp // number_of("--ep-size --expert-parallel-size", args, 1)), "dense": dense}
