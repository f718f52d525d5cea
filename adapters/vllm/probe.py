"""Run single steps on a vLLM worker before it has its real KV cache or graphs."""

import contextlib
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from tidegate.adapters.domain.steps import ProbeShape, Reach
from tidegate.adapters.memory.probe import RunStep, prompts_of
from tidegate.adapters.vllm import targets
from tidegate.adapters.vllm.blocks import BlockPlan

# The costly kind, for the requests that make a batch wide.
_SAMPLING = {"temperature": 0.7, "top_p": 0.9, "top_k": 50, "presence_penalty": 0.1}
_LOGPROBS = 5


class ProbeCache:
    """Each cache group gets a ring of blocks that holds one chunk. A long prefix goes round the ring."""

    def __init__(self, worker: Any, plan: BlockPlan) -> None:
        self._worker = worker
        self._runner = worker.model_runner
        self._config = config = worker.vllm_config
        self._plan = plan
        self._old_runner = hasattr(self._runner, "_cleanup_profiling_kv_cache")
        self._pools = config.model_config.runner_type == "pooling"
        self._drafts: int = getattr(config, "num_scheduled_spec_tokens", 0)
        # A separate draft model adds tokens of its own to each request's part of a step.
        self._draft_slots: int = getattr(config.speculative_config, "max_num_new_slots_for_drafting", 0)
        self._decode_tokens = 1 + self._drafts + self._draft_slots
        self._step_tokens: int = config.scheduler_config.max_num_batched_tokens
        chunk_tokens = min(self._step_tokens, self._runner.max_model_len)
        edges = [*itertools.accumulate((self._count(chunk_tokens, group) + 1 for group in plan.groups), initial=1)]
        self._rings = [range(start, stop) for start, stop in itertools.pairwise(edges)]
        self.blocks = edges[-1]
        self._undo = contextlib.ExitStack()

    def reach(self, context_tokens: int) -> Reach:
        decode_tokens = self._decode_tokens
        requests = max(1, min(self._config.scheduler_config.max_num_seqs, self._step_tokens // (decode_tokens + 1)))
        if self._pools:
            return Reach(context_tokens, self._plan.page_tokens, requests)
        logprobs = self._config.model_config.max_logprobs != 0
        return Reach(context_tokens, self._plan.page_tokens, requests, decode_tokens, True, logprobs)

    def set_up(self) -> RunStep:
        if hasattr(getattr(self._runner, "eplb", None), "suppress"):  # made-up steps must move no experts
            self._undo.enter_context(self._runner.eplb.suppress())
        with targets.CURRENT_CONFIG.load()(self._config):
            self._runner.initialize_kv_cache(self._plan.cache_config(self.blocks), is_profiling=True)
        self._runner.cache_config.num_gpu_blocks = self.blocks
        if getattr(self._runner, "adaptive_verification", None):  # it has no costs to go by until graphs are captured
            self._undo.enter_context(targets.FIXED_DRAFTS.load()(self._runner))
        return self._run

    def tear_down(self) -> None:
        self._undo.close()
        if hasattr(getattr(self._runner, "speculator", None), "reset_state"):
            self._runner.speculator.reset_state()
        if self._old_runner:
            self._runner._cleanup_profiling_kv_cache()
        else:
            targets.TEAR_DOWN.load()(self._runner)

    def _run(self, shape: ProbeShape) -> None:
        """Requests that are to decode get their prompts in a step before. Each prompt looks like a cache hit."""
        prefixes = [0] * shape.decodes
        if prefixes and not shape.chunk_tokens:
            prefixes[0] = shape.prefix_tokens
        decoding = [self._request(f"d{n}", prefix, self._drafts + 2, shape) for n, prefix in enumerate(prefixes)]
        free_tokens = self._step_tokens - shape.decodes * self._decode_tokens
        prompts = prompts_within(shape, self._runner.max_model_len, free_tokens, self._draft_slots)
        prefilling = [self._request(f"p{index}", *prompt, shape) for index, prompt in enumerate(prompts)]
        try:
            if decoding:
                self._execute(self._step(decoding, ()))
            self._execute(self._step(prefilling, decoding))
        finally:
            finished = targets.EMPTY_STEP.load()()
            finished.finished_req_ids = {request.req_id for request in (*decoding, *prefilling)}
            self._worker.execute_model(finished)

    def _execute(self, step: Any) -> None:
        import torch

        if self._worker.execute_model(step) is None and not self._pools:
            self._worker.sample_tokens(None)
        torch.accelerator.synchronize()  # the next step reuses this one's staging buffers

    def _step(self, new: Sequence[Any], decoding: Sequence[Any]) -> Any:
        step = targets.EMPTY_STEP.load()()
        step.scheduled_new_reqs = list(new)
        running = step.scheduled_cached_reqs
        running.req_ids = [request.req_id for request in decoding]
        running.num_computed_tokens = [len(request.prompt_token_ids) for request in decoding]
        running.num_output_tokens = [1] * len(decoding)
        running.new_block_ids = [None] * len(decoding)
        step.num_scheduled_tokens = dict.fromkeys(running.req_ids, 1 + self._drafts) | {
            request.req_id: len(request.prompt_token_ids) - request.num_computed_tokens for request in new
        }
        step.scheduled_spec_decode_tokens = {name: [0] * self._drafts for name in running.req_ids if self._drafts}
        step.total_num_scheduled_tokens = sum(step.num_scheduled_tokens.values())
        step.num_common_prefix_blocks = [0] * len(self._rings)
        step.num_spec_tokens_to_schedule = self._drafts
        return step

    def _request(self, name: str, prefix_tokens: int, new_tokens: int, shape: ProbeShape) -> Any:
        length = prefix_tokens + new_tokens
        tokens = _round(range(min(self._config.model_config.get_vocab_size(), 1000)), length)
        output_tokens = 1 + self._drafts if shape.decodes else 0
        total_tokens = min(self._runner.max_model_len, length + output_tokens)
        groups = zip(self._rings, self._plan.groups, strict=True)
        return targets.NEW_REQUEST.load()(
            req_id=f"tidegate-probe-{name}",
            prompt_token_ids=tokens,
            prefill_token_ids=tokens,
            mm_features=[],
            sampling_params=None if self._pools else self._sampling(shape),
            pooling_params=self._pooling() if self._pools else None,
            block_ids=tuple(_round(ring, self._count(total_tokens, group)) for ring, group in groups),
            num_computed_tokens=prefix_tokens,
            lora_request=None,
        )

    def _sampling(self, shape: ProbeShape) -> Any:
        most = self._config.model_config.max_logprobs
        logprobs = None
        if most:
            logprobs = min(_LOGPROBS, most) if most > 0 else _LOGPROBS
        wide = {**_SAMPLING, "logprobs": logprobs} if shape.requests + shape.decodes > 1 else {"temperature": 0.7}
        return targets.SAMPLING_PARAMS.load()(
            max_tokens=2 * (1 + self._drafts), prompt_logprobs=logprobs if shape.logprobs else None, **wide
        )

    def _pooling(self) -> Any:
        model = self._config.model_config
        pooling = targets.POOLING_PARAMS.load()(task=model.get_pooling_task(self._worker.get_supported_tasks()))
        pooling.verify(model)
        return pooling

    def _count(self, tokens: int, group: Any) -> int:
        """Return the length of a request's block table in that group."""
        if self._old_runner:
            return int(group.kv_cache_spec.max_num_blocks_per_req(self._config, tokens))
        return int(targets.BLOCK_COUNTER.load()(self._runner)(tokens, group))


def prompts_within(shape: ProbeShape, context_tokens: int, free_tokens: int, draft_slots: int) -> list[tuple[int, int]]:
    """Return the shape's prompts, cut as the scheduler would so that a draft model's slots fit into the step too."""
    count = len(prompts_of(shape, context_tokens))
    chunk_tokens = min(shape.chunk_tokens, max(count, free_tokens - count * draft_slots))
    return prompts_of(dataclasses.replace(shape, chunk_tokens=chunk_tokens), context_tokens)


def _round(ring: range, count: int) -> list[int]:
    return list(itertools.islice(itertools.cycle(ring), count))
