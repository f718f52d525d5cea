"""The layouts that vLLM 0.35 can run."""

import math
from collections.abc import Iterator, Sequence

from tidegate.workers.engines.flags import flags_in, number_of
from tidegate.workers.engines.model import Layer, ModelShape, block_objection, shared_objections
from tidegate.workers.spec import Layout

_VOCAB_PADDING = 64
_INTERLEAVE = "--cp-kv-cache-interleave-size"
_NO_WINDOW = {"--disable-sliding-window", "--disable-hybrid-kv-cache-manager"}


def objections(model: ModelShape, layout: Layout, device: str | None, args: Sequence[str]) -> Iterator[str]:
    flags = set(flags_in(args))
    parts: dict[Layer, int] = {"experts": 1} if flags & {"--enable-expert-parallel", "-ep"} else {}
    # Its own GQA rule, dcp <= tp / KV heads, also lets through groups that span two KV heads. The shared one does not.
    yield from shared_objections(model, layout, parts)
    for width in model.widths:
        share, cuts = divmod(width.size, parts.get(width.layer, layout.tp))
        # It can fit the blocks of routed experts to a rank's share.
        misfit = share < width.block if width.layer == "experts" else share % width.block
        if misfit and not cuts and share < width.size:
            yield block_objection(width, share)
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
    elif layout.dcp > 1 and model.has_sliding_window and not flags & _NO_WINDOW:
        yield "vLLM has no DCP for sliding-window attention"
    interleave = number_of(f"{_INTERLEAVE} --dcp-kv-cache-interleave-size", args, 1)
    if layout.dcp > 1 and interleave % model.index_pool and "--kv-transfer-config" not in flags:  # that may set it
        yield f"with DCP, this model's indexer needs {_INTERLEAVE}={model.index_pool}, or a multiple, in engine_args"
