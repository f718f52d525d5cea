"""In a rank: whether its cache can be kept, how that is laid out, and the scheduler's calls about it."""

import hashlib
from typing import Any

from tidegate.adapters.keeping.kept_cache import KeptCache
from tidegate.adapters.patching.sources import Sources
from tidegate.adapters.protocol.levers import Lever
from tidegate.adapters.rank import Rank
from tidegate.adapters.vllm import reuse, targets
from tidegate.adapters.vllm.disk.limits import has_other_connector


def problem(rank: Rank, vllm_config: Any) -> str:
    if not rank.uses(Lever.RESIZE):
        return "the cache cannot be resized"
    if has_other_connector(vllm_config):
        return "a KV connector reads this cache"
    if vllm_config.scheduler_config.scheduler_cls is not None:
        return "a scheduler of your own may treat blocks in another way"
    if misfit := Sources.of("vllm").first_problem(targets.KEEPING):
        return f"it needs the block pool of vLLM 0.32 to 0.35: {misfit}"
    unproven = reuse.engine_problem(vllm_config, rank.checks_for_nan)
    return unproven and f"it {unproven}"


def layout_digest(rank: Rank, worker: Any, config: Any) -> str:
    """Cover what vLLM has chosen for this device, which the launch's fingerprint cannot know."""
    tensors = [
        (tensor.size, tensor.layers, tensor.offset, tensor.layer_stride, tensor.block_stride)
        for tensor in config.kv_cache_tensors
    ]
    groups = [group.layer_names for group in config.kv_cache_groups]
    layers = worker.vllm_config.compilation_config.static_forward_context
    kernels = [(name, type(getattr(layer, "impl", layer)).__name__) for name, layer in sorted(layers.items())]
    sizes = (worker.cache_config.block_size, getattr(config, "hash_block_size", None))
    described = (rank.meter.read().host, getattr(config, "kv_cache_layout", None), sizes, tensors, groups, kernels)
    return hashlib.sha256(repr(described).encode()).hexdigest()[:16]


def answer(kept: KeptCache, method: str, *arguments: object) -> object:
    if method != "find":
        return getattr(kept, method)(*arguments)
    if (listing := kept.find()) is None:
        return {}, [], kept.why_not
    packed = (entry.tobytes() for entry in listing.entries.numpy())
    return dict(zip(listing.blocks.tolist(), packed, strict=True)), listing.changed.tolist(), kept.why_not


def publish(kept: KeptCache, blocks: list[int], entries: bytes, tokens: int) -> None:
    """`entries` has a packed one for each block, and `tokens` counts all that is published."""
    import torch

    kept.count(tokens)
    if blocks:
        words = torch.frombuffer(bytearray(entries), dtype=torch.int64).view(len(blocks), -1)
        kept.publish(torch.tensor(blocks, device="cpu"), words)
