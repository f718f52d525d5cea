"""Have a vLLM worker lay its KV cache out for the largest size. The scheduler starts with the agreed one."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

from tidegate.adapters.rank import Rank
from tidegate.adapters.resizing.backing import Backing, Segment, why_no_reserve
from tidegate.adapters.resizing.rank_cache import RankCache
from tidegate.adapters.vllm.blocks import BlockPlan


def allocate(
    rank: Rank, plan: BlockPlan, most_tokens: int, original: Callable[..., None], worker: Any, agreed: Any
) -> None:
    most = plan.cache_config(plan.blocks_for(most_tokens))
    if worker.vllm_config.kv_transfer_config is not None:
        rank.why_fixed = "a KV connector reads this cache"
    elif not (segments := segments_of(most)):
        rank.why_fixed = "this cache is not laid out block by block"
    else:
        rank.why_fixed = why_no_reserve()
    if rank.why_fixed:
        original(worker, agreed)
        return
    backing, size_bytes = Backing(most.num_blocks), most.kv_cache_tensors[0].size
    with backing.in_place_of_zeros(lambda tensor: segments if tensor.nbytes == size_bytes else ()):
        original(
            worker, dataclasses.replace(agreed, num_blocks=most.num_blocks, kv_cache_tensors=most.kv_cache_tensors)
        )
    worker.cache_config.num_gpu_blocks = agreed.num_blocks
    rank.cache = RankCache(rank.number, rank.meter, backing, agreed.num_blocks, plan.tokens_in)


def segments_of(config: Any) -> list[Segment]:
    """All layers share one tensor. Either each has its own part of it, or every part has one size for a block."""
    tensors, blocks = config.kv_cache_tensors, config.num_blocks
    if len({own.size for own in tensors}) != 1 or any(getattr(own, "host_resident", False) for own in tensors):
        return []
    size_bytes = tensors[0].size
    layers = sorted(
        {
            Segment(own.offset + n * own.layer_stride, own.block_stride)
            for own in tensors
            for n in range(len(own.layers))
        }
    )
    edges = list(itertools.accumulate((blocks * own.block_bytes for own in layers), initial=0))
    if edges == [*(own.offset_bytes for own in layers), size_bytes]:
        return layers
    block_bytes, *others = {own.block_stride for own in tensors}
    if others or size_bytes % (blocks * block_bytes):
        return []
    return [Segment(offset, block_bytes) for offset in range(0, size_bytes, blocks * block_bytes)]
