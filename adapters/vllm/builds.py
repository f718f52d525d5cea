"""Where vLLM's builds differ in what Tidegate reads and sets. The symbols that they have or lack are in `targets`."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

from tidegate.adapters.patching.sources import Sources
from tidegate.adapters.vllm import targets

# Among those that Tidegate launches it with, each with a symbol that came with it.
_NEWER_FLAGS = {"--shutdown-timeout=": targets.DRAIN_FLAG, "--max-model-len=-1": targets.SET_CONTEXT}


def drop_unknown_flags() -> None:
    """Take the flags that this build lacks off the launcher's command line, before it is read."""
    sources = Sources.of("vllm")
    for flag, target in _NEWER_FLAGS.items():
        if (word := next((word for word in sys.argv if word.startswith(flag)), None)) and not sources.exists(target):
            sys.argv.remove(word)


def has_rust_front_end(env: Mapping[str, str]) -> bool:
    return env.get("VLLM_USE_RUST_FRONTEND", "").strip() not in ("", "0")


def front_end_problem(env: Mapping[str, str], has_key: bool) -> str | None:
    if has_key and has_rust_front_end(env):
        return (
            "VLLM_USE_RUST_FRONTEND clashes with an API key: only in vLLM's Python server can Tidegate close every "
            "route to a client without the key; unset the variable"
        )
    return None


def dp_rank(vllm_config: Any) -> int:
    """Return the data-parallel rank. The groups of a dense model each take themselves for rank 0 of one."""
    parallel = vllm_config.parallel_config
    return int(getattr(parallel, "data_parallel_index", parallel.data_parallel_rank))


def cache_tokens(vllm_config: Any, caches: Any) -> int:
    """`caches` is from what has set them up. The oldest builds return two counts of blocks before the config."""
    cache = vllm_config.cache_config
    config = caches[-1] if isinstance(caches, tuple) else caches
    return int(getattr(cache, "kv_cache_size_tokens", None) or config.num_blocks * cache.block_size)


def prepare_cpu_stage(worker: Any) -> None:
    """Do the profile run that an eager CPU build skips, since a stage makes the buffers for its input in it."""
    skipped = worker.device.type == "cpu" and worker.model_config.enforce_eager
    if skipped and worker.parallel_config.pipeline_parallel_size > 1:
        worker.model_runner.profile_run()


def window_tokens(manager: Any) -> float:
    """Return how many tokens a cache group keeps of a request."""
    return float(getattr(manager, "num_retained_tokens", getattr(manager, "sliding_window", "inf")))


def advance_grammar(manager: Any, request: Any, token: int) -> bool:
    """Advance the grammar by a token that has been appended, and return whether it takes it."""
    if hasattr(manager, "accept_tokens"):
        return bool(manager.accept_tokens(request, [token]))
    request.num_computed_tokens = request.num_tokens - 1  # older builds look for the end of reasoning from there
    advances = manager.should_advance(request)
    request.num_computed_tokens = 0
    if advances and hasattr(manager, "trim_reasoning_for_advance"):
        advances = manager.trim_reasoning_for_advance(request, [token])
    return not advances or bool(request.structured_output_request.grammar.accept_tokens(request.request_id, [token]))


def admit_only(scheduler: Any, allowed: Callable[[Any], bool], scheduling: Callable[[], bool]) -> None:
    """Have it pass over other waiting requests, as it does over those that are not ready."""
    if is_ready := getattr(scheduler, "_handle_blocked_waiting_request", None):
        scheduler._handle_blocked_waiting_request = lambda request: is_ready(request) and allowed(request)
        return
    # Older builds ask only about a blocked request. Outside a step, the same question chooses a new request's queue.
    blocked, is_ready = scheduler._is_blocked_waiting_status, readiness(scheduler)
    scheduler._is_blocked_waiting_status = lambda status: scheduling() or blocked(status)
    scheduler._try_promote_blocked_waiting_request = lambda request: is_ready(request) and allowed(request)


def readiness(scheduler: Any) -> Callable[[Any], bool]:
    """Return the scheduler's own check that a waiting request needs nothing more, such as its grammar.

    Call this before `admit_only`, which replaces that check.
    """
    if hasattr(scheduler, "_handle_blocked_waiting_request"):
        is_ready: Callable[[Any], bool] = scheduler._handle_blocked_waiting_request
        return is_ready
    blocked, unblock = scheduler._is_blocked_waiting_status, scheduler._try_promote_blocked_waiting_request
    return lambda request: not blocked(request.status) or unblock(request)


def local_hit_tokens(scheduler: Any, request: Any) -> int:
    """Return what the prefix cache has of a waiting request, without taking it. A connector may have more."""
    manager = scheduler.kv_cache_manager
    if hasattr(manager, "get_num_cached_tokens"):
        return int(manager.get_num_cached_tokens(request))
    if not manager.enable_caching or request.skip_reading_prefix_cache:
        return 0
    return int(manager.coordinator.find_longest_cache_hit(request.block_hashes, request.num_tokens - 1)[1])


def is_result_stale(request: Any) -> bool:
    """Tell whether the next result for this request is from a step that was launched before it was preempted."""
    return bool(request.num_stale_output_tokens)


def restoring(scheduler: Any) -> list[Any]:
    """Return the waiting requests that hold blocks for a connector's load. Nothing can preempt those."""
    if scheduler.connector is None:
        return []
    return [request for request in scheduler.kv_holding_waiting if not request.resumable]


def drop_reservation(scheduler: Any, request: Any) -> None:
    """Stop keeping room for the rest of a waiting request's prompt."""
    scheduler._inflight_prefills.discard(request)
    if hasattr(scheduler, "_unreserve_parked"):
        scheduler._unreserve_parked(request)


def awaits_only_loads(scheduler: Any) -> bool:
    """Tell whether no request runs, and one waits for a load that is still under way."""
    loading = (request for request in restoring(scheduler) if is_loading(request))
    return not scheduler.running and any(r.request_id not in scheduler.finished_recving_kv_req_ids for r in loading)


def is_loading(request: Any) -> bool:
    return bool(request.status.name == "WAITING_FOR_REMOTE_KVS")


def start_over(scheduler: Any, request: Any) -> None:
    """Have a restoring request give up its blocks, as after a failed load. One that still loads does so afterwards."""
    if is_loading(request):
        scheduler._handle_failed_recving({request.request_id})
        return
    scheduler.kv_cache_manager.free(request)
    request.num_computed_tokens = 0
    drop_reservation(scheduler, request)
