"""The layouts that vLLM 0.35 can run."""

import math
from collections.abc import Iterator

from tidegate.workers.engines.model import ModelShape, shared_objections
from tidegate.workers.spec import Layout

_VOCAB_PADDING = 64


def objections(model: ModelShape, layout: Layout, device: str | None) -> Iterator[str]:
    # Its own GQA rule, dcp <= tp / KV heads, also lets through groups that span two KV heads. The shared one does not.
    yield from shared_objections(model, layout)
    if model.vocab_size is not None:
        padded = math.ceil(model.vocab_size / _VOCAB_PADDING) * _VOCAB_PADDING
        if padded % layout.tp:
            yield f"tp {layout.tp} does not divide the vocabulary, which vLLM pads to {padded}"
    if model.family == "qwen3_moe" and model.experts is not None and layout.tp > model.experts:
        yield f"tp {layout.tp} is more than the model's {model.experts} experts"
    if layout.dcp > 1 and device == "cpu":
        yield "vLLM has no DCP on a CPU"
    if layout.dcp > 1 and model.family.startswith("deepseek_v4"):
        yield "vLLM's DeepSeek-V4 indexer has no DCP"
