"""The governor around vLLM's steps."""

from collections.abc import Callable
from typing import Any

from tidegate.adapters.memory.profile import DECODING, Span
from tidegate.adapters.patching.hooks import Hooks
from tidegate.adapters.rank import Rank
from tidegate.adapters.vllm import targets
from tidegate.adapters.vllm.keeping.rank import publish
from tidegate.adapters.vllm.scheduling import wants_prompt_logprobs


class Steps:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._prompts: dict[str, tuple[int, bool]] = {}  # of unfinished requests: the length, and whether logprobs
        self._unsampled = False  # a step keeps its hidden states until its tokens are sampled

    def hooks(self) -> Hooks:
        return {
            targets.EXECUTE: self._execute,
            targets.SAMPLE: self._sample,
            targets.SLEEP: self._sleep,
            targets.WAKE: self._wake,
        }

    def _execute(
        self, original: Callable[..., Any], worker: Any, scheduler_output: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if (governor := self._rank.governor) is None:  # the probe and the warm-up run steps too
            return original(worker, scheduler_output, *args, **kwargs)
        step = scheduler_output
        for name in step.finished_req_ids:
            self._prompts.pop(name, None)
        if step.total_num_scheduled_tokens:  # while prefills are held, it sends empty steps
            governor.steps += 1
            if has_prefill(step):
                self._unsampled = True
                governor.before_prefill(lambda: self._spans(step))
        try:
            self._rank.kept.require_memory()
            output = original(worker, step, *args, **kwargs)
            if published := getattr(step, "tidegate_published", None):  # a GPU is busy with the step meanwhile
                publish(self._rank.kept, *published)
        except Exception:
            with self._rank.reporting_errors():  # on all ranks but one vLLM only logs it, and the others hang
                raise
        if output is not None:
            self._finish()
        return output

    def _sample(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._rank.governor is None:  # the probe goes on without a batch that fails
            return original(*args, **kwargs)
        try:
            output = original(*args, **kwargs)
        except Exception:  # the draft model runs in here
            with self._rank.reporting_errors():
                raise
        self._finish()
        return output

    def _sleep(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self._rank.governor is not None:
            self._rank.governor.sleep()
        original(*args, **kwargs)

    def _wake(self, original: Callable[..., None], worker: Any, tags: list[str] | None = None) -> None:
        original(worker, tags)
        if self._rank.governor is not None and (tags is None or "kv_cache" in tags):
            self._rank.governor.wake()

    def _finish(self) -> None:
        if self._unsampled and self._rank.governor is not None:
            self._unsampled = False
            self._rank.governor.after_prefill()

    def _spans(self, step: Any) -> list[Span]:
        running, drafts = step.scheduled_cached_reqs, step.scheduled_spec_decode_tokens
        computed = dict(zip(running.req_ids, running.num_computed_tokens, strict=True))
        for request in step.scheduled_new_reqs:
            computed[request.req_id] = request.num_computed_tokens
            logprobs = wants_prompt_logprobs(request.sampling_params)
            self._prompts[request.req_id] = len(request.prompt_token_ids or ()), logprobs
        spans = []
        for name, tokens in step.num_scheduled_tokens.items():
            done, new = computed[name], tokens - len(drafts.get(name, ()))
            prompt, logprobs = self._prompts.get(name, (0, False))
            span = Span(done, new, max(prompt, done + new), logprobs, name in step.scheduled_encoder_inputs)
            spans.append(DECODING if new == 1 and done >= prompt else span)
        return spans


def has_prefill(step: Any) -> bool:
    """A last chunk of one token passes for decoding."""
    drafts = sum(map(len, step.scheduled_spec_decode_tokens.values()))
    return bool(step.scheduled_new_reqs or step.total_num_scheduled_tokens > len(step.num_scheduled_tokens) + drafts)
