"""Have SGLang make its KV pools with rows for the largest size. Its allocator starts with the agreed one."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from tidegate.adapters.patching.hooks import hooked
from tidegate.adapters.rank import Rank
from tidegate.adapters.resizing.backing import why_no_reserve
from tidegate.adapters.sglang import windowed
from tidegate.adapters.sglang.enlarging import Pools
from tidegate.adapters.sglang.keeping import entries, limits

_ALLOCATORS = ("TokenToKVPoolAllocator", "PagedTokenToKVPoolAllocator", "SWATokenToKVPoolAllocator")
_PAIRS = ("HybridLinearKVPool", "SWAKVPool")  # of a pool for full attention and one that keeps its size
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
    rank.why_fixed = _unfit(scheduler) or why_no_reserve(rank.settings.device)
    if rank.why_fixed:
        rank.kept.give_up(f"the cache cannot be resized: {rank.why_fixed}")
        yield
        return
    page_tokens = runners[0].kv_cache_configurator.page_size
    has_windows = runners[0].is_hybrid_swa
    most_tokens = min(most_tokens, windowed.MOST_GROWTH * kv_tokens) if has_windows else most_tokens
    blocks = kv_tokens // page_tokens + 1  # page 0 is for padding
    backing = rank.kept.new_backing(rank.kept.choose_addresses(most_tokens // page_tokens + 1, blocks))
    outlasts = not rank.kept.why_not or rank.settings.disk is not None
    made = Pools(rank.kept if outlasts else None, backing, kv_tokens, page_tokens)
    with hooked({**made.hooks(), **(windowed.WindowedPools(made).hooks() if has_windows else {})}):
        yield
    if not backing.block_bytes:
        rank.kept.give_up(f"the cache cannot be resized: it is a {type(runners[0].token_to_kv_pool).__name__}")
    if outlasts:
        rank.why_not_reusable = next(filter(None, (limits.pool_problem(one, made.enlarged) for one in runners)), "")
    if not rank.kept.why_not and (problem := rank.why_not_reusable or limits.unproven(runners[0], on_disk=False)):
        rank.kept.give_up(problem)
    if not rank.kept.why_not:
        rank.kept.choose_layout(limits.layout_digest(rank, runners[0], backing))
    if backing.block_bytes or backing.side:
        entry_words = entries.entry_words(page_tokens)
        rank.cache = rank.kept.new_cache(backing, blocks, lambda blocks: (blocks - 1) * page_tokens, entry_words)
    for whole in (runner.token_to_kv_pool for runner in runners):
        pool = whole.full_kv_pool if type(whole).__name__ in _PAIRS else whole
        known = rank.cache and any(pool is enlarged_pool for enlarged_pool in made.enlarged)
        if not known or getattr(pool, "is_quantized_kv_cache", False):
            rank.why_fixed = rank.why_fixed or f"this cache is a {type(pool).__name__}"
        if getattr(whole, "swa_uses_full_indices", False):
            rank.why_fixed = rank.why_fixed or "the draft model's sliding window has a row for each slot of this cache"


def why_fixed(scheduler: Any) -> str:
    """Say why the cache cannot change its size. Call this once the scheduler has its prefix cache."""
    allocator = scheduler.token_to_kv_pool_allocator
    tree = scheduler.tree_cache
    if type(allocator).__name__ not in _ALLOCATORS:
        return f"this cache has a {type(allocator).__name__}"
    if type(tree).__name__ != "UnifiedRadixCache" or tree.linker or tree.cache_controller:
        return "this prefix cache has an outside store"
    if (side := getattr(scheduler.req_to_token_pool, "_aux_cache", None)) is not None:
        return f"a {type(side).__name__} keeps some of this cache's slots"
    return ""


def _unfit(scheduler: Any) -> str:
    if scheduler.server_args.enable_memory_saver:
        return "the memory saver maps this cache itself"
    if scheduler.server_args.dcp_size > 1:
        return "DCP spreads this cache's pages over the ranks"
    if scheduler.enable_hierarchical_cache or scheduler.enable_hisparse:
        return "this cache has a second tier"
    if scheduler.server_args.disaggregation_mode != "null":
        return "other servers transfer into this cache"
    if flags := [flag for flag in _FLAGS if getattr(scheduler.server_args, flag, False)]:
        return f"--{flags[0].replace('_', '-')} keeps its own record of the cache's slots"
    return ""
