"""The release after a prefill step."""

from collections.abc import Callable
from typing import Any

from tidegate.adapters.hooks import Hooks
from tidegate.adapters.rank import Rank
from tidegate.adapters.vllm import targets


def hooks(rank: Rank) -> Hooks:
    unsampled: list[Any] = []  # a step keeps its hidden states until its tokens are sampled

    def execute(original: Callable[..., Any], worker: Any, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            output = original(worker, scheduler_output, *args, **kwargs)
        except Exception:
            with rank.reporting_errors():  # on all ranks but one vLLM only logs it, and the others hang
                raise
        if _has_prefill(scheduler_output):
            unsampled[:] = [scheduler_output]
            if output is not None:
                finish()
        return output

    def sample(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = original(*args, **kwargs)
        if unsampled:
            finish()
        return output

    def finish() -> None:
        step = unsampled.pop()
        rank.after_prefill(lambda: _spans(step))

    return {targets.EXECUTE: execute, targets.SAMPLE: sample}


def _has_prefill(step: Any) -> bool:
    """A last chunk of one token passes for decoding."""
    drafts = sum(map(len, step.scheduled_spec_decode_tokens.values()))
    return bool(step.scheduled_new_reqs or step.total_num_scheduled_tokens > len(step.num_scheduled_tokens) + drafts)


def _spans(step: Any) -> list[tuple[int, int]]:
    running = step.scheduled_cached_reqs
    computed = {request.req_id: request.num_computed_tokens for request in step.scheduled_new_reqs}
    computed |= dict(zip(running.req_ids, running.num_computed_tokens, strict=True))
    drafts = step.scheduled_spec_decode_tokens
    return [(computed[name], tokens - len(drafts.get(name, ()))) for name, tokens in step.num_scheduled_tokens.items()]
