"""The layouts that vLLM 0.35 can run."""

import math
from collections.abc import Iterator

from tidegate.workers.engines.flags import Options, has_any, number_of
from tidegate.workers.engines.model import Layer, ModelShape, block_objections, shared_objections
from tidegate.workers.spec import Layout

_VOCAB_PADDING = 64
_INTERLEAVE = "--cp-kv-cache-interleave-size"
_NO_WINDOW = "--disable-sliding-window --disable-hybrid-kv-cache-manager"


def objections(model: ModelShape, layout: Layout, options: Options) -> Iterator[str]:
    args = options.args
    parts: dict[Layer, int] = {"experts": 1} if has_any("--enable-expert-parallel -ep", args) else {}
    # Its own GQA rule, dcp <= tp / KV heads, also lets through groups that span two KV heads. The shared one does not.
    yield from shared_objections(model, layout, parts)
    yield from block_objections(model, layout, parts)
    if model.vocab_size is not None:
        padded = math.ceil(model.vocab_size / _VOCAB_PADDING) * _VOCAB_PADDING
        if padded % layout.tp:
            yield f"tp {layout.tp} does not divide the vocabulary, which vLLM pads to {padded}"
    if model.family == "qwen3_moe" and model.experts is not None and layout.tp > model.experts:
        yield f"tp {layout.tp} is more than the model's {model.experts} experts"
    if layout.dcp > 1 and options.device == "cpu":
        yield "vLLM has no DCP on a CPU"
    if layout.dcp > 1 and model.family.startswith("deepseek_v4"):
        yield "vLLM's DeepSeek-V4 indexer has no DCP"
    elif layout.dcp > 1 and model.has_sliding_window and not has_any(_NO_WINDOW, args):
        yield "vLLM has no DCP for sliding-window attention"
    interleave = number_of(f"{_INTERLEAVE} --dcp-kv-cache-interleave-size", args, 1)
    if layout.dcp > 1 and interleave % model.index_pool and not has_any("--kv-transfer-config", args):  # it may set it
        yield f"with DCP, this model's indexer needs {_INTERLEAVE}={model.index_pool}, or a multiple, in engine_args"
