"""The layouts that SGLang 1.0.1 can run."""

from collections.abc import Iterator

from tidegate.workers.engines.model import ModelShape, shared_objections
from tidegate.workers.spec import Layout

_WHOLE_EXPERTS = ("qwen2_moe", "qwen3_moe", "deepseek_v2", "deepseek_v3", "glm4_moe")


def objections(model: ModelShape, layout: Layout, device: str | None) -> Iterator[str]:
    # SGLang itself checks KV heads against DCP only on XPUs. On CUDA such a layout would mix up the heads' caches.
    yield from shared_objections(model, layout)
    if model.family.startswith(_WHOLE_EXPERTS) and model.experts is not None and layout.tp > model.experts:
        yield f"tp {layout.tp} is more than the model's {model.experts} experts"
    if layout.dcp > 1 and device == "cpu":
        yield "SGLang has no DCP on a CPU"
    if layout.dcp > 1 and model.family.startswith("deepseek_v4"):
        yield "SGLang's DeepSeek-V4 backend has no DCP"
