"""Have a vLLM worker lay its KV cache out for the largest size. The scheduler starts with the agreed one."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

from tidegate.adapters.rank import Rank
from tidegate.adapters.resizing.backing import Segment, why_no_reserve
from tidegate.adapters.vllm.blocks import BlockPlan
from tidegate.adapters.vllm.disk.limits import has_other_connector
from tidegate.adapters.vllm.keeping.entries import ENTRY_WORDS
from tidegate.adapters.vllm.keeping.rank import layout_digest


def allocate(
    rank: Rank, plan: BlockPlan, most_tokens: int, original: Callable[..., None], worker: Any, agreed: Any
) -> None:
    """An extensible cache only reserves addresses now, and is taken over after its warm-up."""
    wanted_blocks = max(agreed.num_blocks, plan.blocks_for(most_tokens))
    most = plan.cache_config(rank.kept.choose_addresses(wanted_blocks, agreed.num_blocks))
    segments = segments_of(most)
    extensible = is_extensible(worker)
    on_device = not any(getattr(tensor, "host_resident", False) for tensor in most.kv_cache_tensors)
    rank.why_fixed = _unfit(worker.vllm_config, on_device and bool(segments or extensible)) or why_no_reserve(
        rank.settings.device
    )
    if rank.why_fixed:
        rank.kept.give_up(f"the cache cannot be resized: {rank.why_fixed}")
        original(worker, agreed)
        return
    reserved = dataclasses.replace(agreed, num_blocks=most.num_blocks, kv_cache_tensors=most.kv_cache_tensors)
    if not rank.kept.why_not:
        rank.kept.choose_layout(layout_digest(rank, worker, reserved))
    if extensible:
        original(worker, reserved)
        cache = worker.model_runner.extensible_kv_cache
        standby = rank.capabilities.standby
        allowed_blocks = plan.blocks_for(standby.scratch_tokens) if standby else agreed.num_blocks
        cache.warmup_committable_blocks = min(cache.warmup_committable_blocks, allowed_blocks)
        return
    backing = rank.kept.new_backing(most.num_blocks)
    size_bytes = most.kv_cache_tensors[0].size
    with backing.in_place_of_zeros(lambda tensor: segments if tensor.nbytes == size_bytes else ()):
        original(worker, reserved)
    if not backing.block_bytes:
        raise NotImplementedError("this build does not allocate its KV cache as one tensor of zeros")
    rank.cache = rank.kept.new_cache(backing, agreed.num_blocks, plan.tokens_in, ENTRY_WORDS)


def is_extensible(worker: Any) -> bool:
    return bool(getattr(worker.cache_config, "enable_extensible_kv_cache", False))


def steps_may_expand(config: Any) -> bool:
    """Tell whether no other process maps this rank's tensors, which expandable segments would not allow."""
    shares_node = getattr(config.parallel_config, "local_world_size", 0) != 1
    sleeps = getattr(config.model_config, "enable_sleep_mode", False)
    return not (shares_node or sleeps or has_other_connector(config))


def _unfit(config: Any, by_block: bool) -> str:
    if has_other_connector(config):
        return "a KV connector reads this cache"
    if getattr(config.model_config, "enable_sleep_mode", False):
        return "sleep mode maps this cache itself"
    if getattr(config.cache_config, "use_replayssm", False):
        return "ReplaySSM keeps a cursor for each block outside this cache"
    return "" if by_block else "this cache is not laid out block by block"


def segments_of(config: Any) -> list[Segment]:
    """All layers share one tensor. Either each has its own part of it, or every part has one size for a block."""
    tensors = config.kv_cache_tensors
    blocks = config.num_blocks
    if len({tensor.size for tensor in tensors}) != 1 or any(
        getattr(tensor, "host_resident", False) for tensor in tensors
    ):
        return []
    size_bytes = tensors[0].size
    layers = sorted(
        {
            Segment(tensor.offset + index * tensor.layer_stride, tensor.block_stride)
            for tensor in tensors
            for index in range(len(tensor.layers))
        }
    )
    edges = list(itertools.accumulate((blocks * layer.block_bytes for layer in layers), initial=0))
    if edges == [*(layer.offset_bytes for layer in layers), size_bytes]:
        return layers
    block_bytes, *others = {tensor.block_stride for tensor in tensors}
    if others or size_bytes % (blocks * block_bytes):
        return []
    return [Segment(offset, block_bytes) for offset in range(0, size_bytes, blocks * block_bytes)]
