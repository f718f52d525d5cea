"""Take over vLLM's extensible KV cache once it has warmed up. Its own mappings can only grow, or lose their content."""

from collections.abc import Callable
from typing import Any

from tidegate.adapters.resizing.backing import Backing, Segment


def take_over(worker: Any, new_backing: Callable[[int], Backing]) -> Backing:
    """Take over vLLM's extensible cache. Its addresses stay, and so do the layers' views of all reserved blocks."""
    cache = worker.model_runner.extensible_kv_cache
    cache.release_physical()  # this lifts its cap on the allocator too, which is made for one size
    cache.commit = cache.committed_views = cache.free = lambda *args, **kwargs: None
    backing = new_backing(cache.capacity_blocks)
    backing.add(cache.size, list(map(Segment, cache.segment_offsets, cache.segment_strides)), cache.buffer.base_ptr)
    return backing


def finish(extend: Callable[..., None], worker: Any, blocks: int) -> None:
    """Do the rest of what vLLM does at its final size."""
    runner = worker.model_runner
    cache = runner.extensible_kv_cache
    cache.num_committed_blocks = blocks
    extend(worker, blocks)
    runner.kv_cache_config.num_blocks = worker.cache_config.num_gpu_blocks = cache.capacity_blocks  # as the views have
