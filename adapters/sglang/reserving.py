"""Have SGLang make its KV pools with rows for the largest size. Its allocator starts with the agreed one."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tidegate.adapters.rank import Rank
from tidegate.adapters.resizing.backing import Backing, Segment, why_no_reserve
from tidegate.adapters.resizing.rank_cache import RankCache
from tidegate.adapters.sglang import targets

_POOLS = tuple(target.name.partition(".")[0] for target in targets.NEW_POOLS)
_ALLOCATORS = ("TokenToKVPoolAllocator", "PagedTokenToKVPoolAllocator")
# With these, slots are kept in more places than the prefix cache and the requests' table.
_FLAGS = (
    "enable_prefill_weight_versions",
    "enable_return_indexer_topk",
    "enable_return_routed_experts",
    "enable_session_radix_cache",
    "enable_streaming_session",
)


@contextlib.contextmanager
def pools(rank: Rank, scheduler: Any, runners: Sequence[Any], kv_tokens: int, most_tokens: int) -> Iterator[None]:
    """Around their making. `runners` are those of the target model and of any draft models."""
    rank.why_fixed = _unfit(scheduler, runners[0])
    page_tokens = runners[0].kv_cache_configurator.page_size
    backing = Backing(most_tokens // page_tokens + 1)  # page 0 is for padding

    def segments_of(tensor: Any) -> list[Segment]:
        axes = [n for n, size in enumerate(tensor.shape) if size in (backing.most_blocks, most_tokens + page_tokens)]
        count = math.prod(tensor.shape[: axes[0]]) if axes and tensor.nbytes else 0
        return [
            Segment(n * tensor.nbytes // count, tensor.nbytes // count // backing.most_blocks) for n in range(count)
        ]

    def enlarge(init: Callable[..., None], pool: Any, size: int, *args: Any, **kwargs: Any) -> None:
        if rank.why_fixed or type(pool).__name__ not in _POOLS or size != kv_tokens:
            return init(pool, size, *args, **kwargs)
        with backing.in_place_of_zeros(segments_of):
            init(pool, most_tokens, *args, **kwargs)
        pool.mem_usage *= kv_tokens / most_tokens
        return enlarged.append(pool)

    enlarged: list[Any] = []
    with contextlib.ExitStack() as undo:
        for target in targets.NEW_POOLS:
            undo.callback(target.wrap(enlarge))
        yield
    if enlarged:
        blocks = kv_tokens // page_tokens + 1
        rank.cache = RankCache(rank.number, rank.meter, backing, blocks, lambda blocks: (blocks - 1) * page_tokens)
    for whole in (runner.token_to_kv_pool for runner in runners):
        pool = whole.full_kv_pool if type(whole).__name__ == "HybridLinearKVPool" else whole
        if not any(pool is own for own in enlarged) or getattr(pool, "is_quantized_kv_cache", False):
            rank.why_fixed = rank.why_fixed or f"this cache is a {type(pool).__name__}"


def why_fixed(scheduler: Any) -> str:
    """Once the scheduler has its prefix cache."""
    allocator, tree = scheduler.token_to_kv_pool_allocator, scheduler.tree_cache
    if type(allocator).__name__ not in _ALLOCATORS:
        return f"this cache has a {type(allocator).__name__}"
    if type(tree).__name__ != "UnifiedRadixCache" or tree.linker or tree.cache_controller:
        return "this prefix cache has an outside store"
    return ""


def _unfit(scheduler: Any, runner: Any) -> str:
    if runner.is_hybrid_swa:
        return "this cache has a pool for sliding windows"
    if scheduler.enable_hierarchical_cache or scheduler.enable_hisparse:
        return "this cache has a second tier"
    if scheduler.server_args.disaggregation_mode != "null":
        return "other servers transfer into this cache"
    if flags := [flag for flag in _FLAGS if getattr(scheduler.server_args, flag, False)]:
        return f"--{flags[0].replace('_', '-')} keeps its own record of the cache's slots"
    return why_no_reserve()
