"""What vLLM's scheduler is working on."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from tidegate.adapters.activity.reporter import Progress, Reporter, Stage
from tidegate.adapters.activity.symptoms import Tokens
from tidegate.adapters.patching.hooks import Hooks
from tidegate.adapters.patching.stack import Stack
from tidegate.adapters.protocol.settings import rank_number
from tidegate.adapters.vllm import builds, targets


def hooks(stack: Stack) -> Hooks:
    def run(busy_loop: Callable[..., None], core: Any) -> None:
        with contextlib.suppress(AttributeError):  # a build that is not like this serves without the reports
            _report(stack, core)
        busy_loop(core)

    return {targets.BUSY_LOOP: run, targets.DP_BUSY_LOOP: run}


def _report(stack: Stack, core: Any) -> None:
    scheduler, add_request = core.scheduler, core.scheduler.add_request
    reporter = Reporter(_Scheduler(scheduler), rank_number(stack.settings.grid, builds.dp_rank(core.vllm_config), 0, 0))

    def noting_arrival(request: Any, *args: Any, **kwargs: Any) -> Any:
        request.tidegate_prefill_stats = getattr(request, "prefill_stats", None)  # it hands them on with a token
        reporter.note_arrival(request, len(request.output_token_ids))
        return add_request(request, *args, **kwargs)

    scheduler.add_request = noting_arrival
    reporter.start(stack.connect)


class _Scheduler:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler

    def requests(self) -> Iterator[tuple[Any, Stage]]:
        for request in list(self._scheduler.requests.values()):
            if request.status.name == "RUNNING":
                is_prefill = request.num_computed_tokens < request.num_prompt_tokens or not request.num_output_tokens
                yield request, Stage.PREFILLING if is_prefill else Stage.DECODING
            elif not request.is_finished():
                yield request, Stage.QUEUED

    def progress_of(self, request: Any) -> Progress:
        prompt_tokens = request.num_prompt_tokens
        done_tokens = min(request.num_computed_tokens, prompt_tokens)
        cached_tokens = getattr(request.tidegate_prefill_stats or request, "num_cached_tokens", 0)
        return Progress(prompt_tokens, done_tokens, min(max(0, cached_tokens), done_tokens), request.num_output_tokens)

    def tokens_of(self, request: Any) -> Tokens:
        namespace = (request.cache_salt, request.lora_request and request.lora_request.lora_int_id)
        has_stopped = request.status.name == "FINISHED_STOPPED" and request.sampling_params is not None
        return Tokens(request.prompt_token_ids or (), request.output_token_ids, namespace, has_stopped)

    def cache_usage(self) -> float:
        return float(self._scheduler.kv_cache_manager.usage)
