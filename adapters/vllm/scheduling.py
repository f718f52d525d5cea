"""Size each of vLLM's steps by the prefixes in it, through the scheduler's token budget and its cap on admissions."""

import itertools
from collections.abc import Callable
from typing import Any

from tidegate.adapters.admission import is_held, step_tokens
from tidegate.adapters.messages import Knobs

_QUEUES = (
    "kv_holding_waiting",
    "skipped_waiting",
    "waiting",
    "async_kv_waiting",
)  # in the order in which it takes from them


class Scheduling:
    """Stands in for one scheduler's `schedule`."""

    def __init__(self, scheduler: Any, knobs: Knobs) -> None:
        self.knobs = knobs
        self._scheduler = scheduler
        self._schedule: Callable[..., Any] = scheduler.schedule
        self._ceiling_tokens: int = scheduler.max_num_scheduled_tokens  # less than the launch value with speculation
        self._cap = "max_num_active_reqs" if hasattr(scheduler, "max_num_active_reqs") else "max_num_running_reqs"
        self._queues = [getattr(scheduler, name) for name in _QUEUES if hasattr(scheduler, name)]
        self._prefilling = False
        # It passes over a request that is not ready, and the next must not slip in unplanned.
        self._planned: set[str] = set()
        is_ready = scheduler._handle_blocked_waiting_request
        scheduler._handle_blocked_waiting_request = lambda r: is_ready(r) and r.request_id in self._planned

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        scheduler = self._scheduler
        scheduler.max_num_scheduled_tokens = min(self.knobs.chunk_tokens, self._ceiling_tokens)
        if not (self._prefilling or any(self._queues)):
            return self._schedule(*args, **kwargs)
        most_requests = getattr(scheduler, self._cap)
        tokens, paused, self._planned = self._plan(most_requests - len(scheduler.running))
        for request in paused:
            scheduler.running.remove(request)
        scheduler.max_num_scheduled_tokens = min(tokens, self._ceiling_tokens)
        setattr(scheduler, self._cap, min(most_requests, len(scheduler.running) + len(self._planned)))
        try:
            return self._schedule(*args, **kwargs)
        finally:
            setattr(scheduler, self._cap, most_requests)
            scheduler.running.extend(paused)
            if self._prefilling or self._planned:
                self._prefilling = any(request.is_prefill_chunk for request in scheduler.running)

    def _plan(self, free_slots: int) -> tuple[int, list[Any], set[str]]:
        """The token budget, the running prefills that sit this step out, and the requests that may be admitted."""
        tokens, prefix, paused = self.knobs.chunk_tokens, None, []
        for request in self._scheduler.running if self._prefilling else ():
            if not request.is_prefill_chunk:
                continue
            if limit := step_tokens(self.knobs, prefix, request.num_computed_tokens):
                tokens, prefix = min(tokens, limit), (prefix or 0) + request.num_computed_tokens
            else:
                paused.append(request)
        # A waiting request's hit in the prefix cache is unknown, so all of its prompt counts as one.
        planned: set[str] = set()
        waiting = (request for request in itertools.chain(*self._queues) if not is_held(self.knobs, request.num_tokens))
        for request in itertools.islice(waiting, max(0, free_slots)):
            limit = step_tokens(self.knobs, prefix, request.num_tokens - 1, request.num_tokens)
            if not limit or (prefix is not None and limit < tokens):
                break
            tokens, prefix = min(tokens, limit), (prefix or 0) + request.num_tokens - 1
            planned.add(request.request_id)
        return tokens, paused, planned
