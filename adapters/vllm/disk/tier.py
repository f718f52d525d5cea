"""In the scheduler's process: open the disk, and tell it of all that its connector does not see."""

from collections.abc import Callable, Sequence
from typing import Any

from tidegate.adapters.disk.index import Index
from tidegate.adapters.disk.orders import log
from tidegate.adapters.vllm import builds, reuse, targets
from tidegate.adapters.vllm.disk import limits


class DiskTier:
    """Make it before any other hook of the scheduler, and open it after them all."""

    def __init__(self, core: Any) -> None:
        self._core = core
        self._scheduler = core.scheduler
        self._manager = core.scheduler.connector.manager
        self._call_ranks: Callable[..., Any] = core.collective_rpc
        self._reset_prefixes: Callable[..., bool] = core.scheduler.reset_prefix_cache
        self._has_new_weights = False
        self._is_ready = builds.readiness(core.scheduler)
        core.scheduler._handle_blocked_waiting_request = self._handle_blocked_waiting_request
        self._kinds = reuse.kinds_of_cache(core.scheduler)

    def open(self) -> None:
        """From now on it is the first to see a step's result."""
        if problem := limits.cache_problem(self._scheduler):
            self._on_ranks("refuse", problem)
        listings, file_bytes = zip(*self._on_ranks("open"), strict=True)
        if problem := next((listing.problem for listing in listings if listing.problem), ""):
            log(f"it is off until the next restart: {problem}")
            return
        group_of = targets.GROUP_OF_KEY.load()
        index = Index(listings, lambda key: file_bytes[0].get(group_of(key), 0), log)
        self._manager.start(index, self._clear_ranks)
        log(f"{len(index):,} blocks are there, in {index.used_bytes >> 20:,} MiB for each rank")
        self._update: Callable[..., Any] = self._scheduler.update_from_output
        self._scheduler.update_from_output = self._update_from_output
        self._scheduler.reset_prefix_cache = self._reset_prefix_cache
        self._core.collective_rpc = self._collective_rpc

    def likely_hit_tokens(self, request: Any, cached_tokens: int) -> int:
        """Return where a waiting request's hit is likely to end, if the KV cache has so many tokens of it."""
        if reuse.FULL_ATTENTION not in self._kinds:
            return cached_tokens
        return int(self._manager.likely_hit_tokens(request, self._kinds.index(reuse.FULL_ATTENTION), cached_tokens))

    def _handle_blocked_waiting_request(self, request: Any) -> bool:
        """vLLM asks this before it starts a request's load, and again until the load has ended."""
        was_loading = builds.is_loading(request)
        is_ready = self._is_ready(request)
        if not was_loading:
            request.tidegate_status_before_load = request.status
        elif is_ready:
            self._after_load(request)
        return is_ready

    def _after_load(self, request: Any) -> None:
        # vLLM goes by the count of preemptions. A resumed stream has one, though no rank has seen it yet.
        request.status = request.tidegate_status_before_load
        # After a failed load, vLLM keeps room for the request and counts on admitting it next. Tidegate may choose
        # another prompt, whose load would wait for that room for ever.
        if not request.num_computed_tokens:
            builds.drop_reservation(self._scheduler, request)

    def _update_from_output(self, step: Any, result: Any) -> Any:
        if with_nan := [name for name, count in (result.num_nans_in_logits or {}).items() if count]:
            self._on_nan(with_nan)
        else:
            for name, tokens in zip(result.req_ids, result.sampled_token_ids or (), strict=False):
                request = self._scheduler.requests.get(name)
                if tokens and request is not None and not builds.is_result_stale(request):
                    self._manager.on_token(name)
        return self._update(step, result)

    def _on_nan(self, request_ids: Sequence[str]) -> None:
        """The remedy preempts the running requests that share a block in doubt. One that is being restored may too."""
        self._manager.on_nan(request_ids)
        for request in builds.restoring(self._scheduler):
            builds.start_over(self._scheduler, request)

    def _reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        """Every flush reaches the disk. Left alone, vLLM flushes a connector only if the client asks for that too."""
        return self._reset_prefixes(reset_running_requests, True)

    def _collective_rpc(self, method: Any, timeout: Any = None, args: Any = (), *more: Any, **kwargs: Any) -> Any:
        """Only such a call can move blocks or change weights between two steps."""
        if method == "tidegate_on_nan":
            self._on_nan(())
        elif method == "tidegate_resize" and args[0] == "settle":
            self._manager.stop_storing()
        elif not self._has_new_weights and reuse.may_change_weights(method):
            self._has_new_weights = True
            self._manager.turn_off()
            log(f"it is emptied, and off until the next restart: the call {method!s:.80} may change the weights")
        return self._call_ranks(method, timeout, args, *more, **kwargs)

    def _clear_ranks(self) -> None:
        if problem := next(filter(None, self._on_ranks("clear")), ""):
            log(f"the flush has not reached the files yet, though they are no longer read: {problem}")

    def _on_ranks(self, method: str, *arguments: object) -> list[Any]:
        return list(self._call_ranks("tidegate_disk", args=(method, *arguments)))
