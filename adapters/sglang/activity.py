"""What SGLang's scheduler is working on."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

from tidegate.adapters.activity.reporter import REPORT_EVERY_S, Progress, Reporter, Stage
from tidegate.adapters.activity.symptoms import Tokens
from tidegate.adapters.patching.hooks import AdapterError
from tidegate.adapters.patching.stack import Stack
from tidegate.adapters.sglang import builds, targets


def report(stack: Stack, rank: int, scheduler: Any) -> None:
    """Of the ranks that run the same requests, the first reports. A build that is not like this serves without."""
    with contextlib.suppress(AdapterError, AttributeError):
        place = scheduler.ps if hasattr(scheduler, "ps") else targets.PARALLEL.load()()
        if not (place.attn_tp_rank or place.attn_cp_rank or place.pp_rank):
            seen = _Scheduler(scheduler, rank)
            targets.RUN_BATCH.wrap(seen.run_batch)
            seen.reporter.start(stack.connect)


class _Scheduler:
    def __init__(self, scheduler: Any, rank: int) -> None:
        self._scheduler = scheduler
        self.reporter = Reporter(self, rank)
        self._cache_usage: float | None = None
        self._usage_due_at = 0.0

    def run_batch(self, original: Callable[..., Any], scheduler: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        """Only the scheduler's thread may ask its prefix cache."""
        if builds.is_prefill(batch.forward_mode):
            for request in batch.reqs:
                self.reporter.note_arrival(request, len(request.output_ids))
        if (now := time.monotonic()) >= self._usage_due_at:
            self._usage_due_at = now + REPORT_EVERY_S
            with contextlib.suppress(Exception):  # a figure for people must not end a rank
                self._cache_usage = float(scheduler.pool_stats_observer.get_pool_stats().get_max_pool_usage())
        return original(scheduler, batch, *args, **kwargs)

    def requests(self) -> Iterator[tuple[Any, Stage]]:
        scheduler = self._scheduler
        if hasattr(scheduler, "chunked_reqs"):
            chunked, running = list(scheduler.chunked_reqs), [*scheduler.prefill_launched_reqs, *scheduler.running_reqs]
        else:
            batches = filter(None, (scheduler.running_batch, scheduler.last_batch, scheduler.cur_batch_for_debug))
            chunked, running = [scheduler.chunked_req], [request for batch in batches for request in batch.reqs]
        stages = {request: Stage.DECODING if request.output_ids else Stage.PREFILLING for request in running}
        stages |= dict.fromkeys(filter(None, chunked), Stage.PREFILLING)
        stages |= dict.fromkeys(list(scheduler.waiting_queue), Stage.QUEUED)
        return ((request, stage) for request, stage in stages.items() if not request.finished())

    def progress_of(self, request: Any) -> Progress:
        prompt_tokens, output_tokens = len(request.origin_input_ids), len(request.output_ids)
        done_tokens = min(request.already_computed, prompt_tokens)
        return Progress(prompt_tokens, done_tokens, min(request.cached_tokens, done_tokens), output_tokens)

    def tokens_of(self, request: Any) -> Tokens:
        namespace = (getattr(request, "extra_key", None), getattr(request, "cache_salt", None))
        has_stopped = type(request.finished_reason).__name__ == "FINISH_MATCHED_TOKEN"
        return Tokens(request.origin_input_ids, request.output_ids, namespace, has_stopped)

    def cache_usage(self) -> float | None:
        return self._cache_usage
