"""Run single prefill steps on a vLLM worker before it has its real KV cache or graphs."""

import itertools
from typing import Any

from tidegate.adapters.messages import Rung
from tidegate.adapters.probe import RunStep
from tidegate.adapters.vllm import targets
from tidegate.adapters.vllm.blocks import BlockPlan

_REQUEST = "tidegate-probe"


class ProbeCache:
    """Each cache group gets a ring of blocks that holds one chunk. A long prefix goes round the ring."""

    def __init__(self, worker: Any, plan: BlockPlan) -> None:
        self._worker = worker
        self._runner = worker.model_runner
        self._config = worker.vllm_config
        self._plan = plan
        self._old_runner = hasattr(self._runner, "_cleanup_profiling_kv_cache")
        chunk_tokens = min(self._config.scheduler_config.max_num_batched_tokens, self._runner.max_model_len)
        edges = [*itertools.accumulate((self._count(chunk_tokens, group) + 1 for group in plan.groups), initial=1)]
        self._rings = [range(start, stop) for start, stop in itertools.pairwise(edges)]
        self.blocks = edges[-1]

    def set_up(self) -> RunStep:
        with targets.CURRENT_CONFIG.load()(self._config):
            self._runner.initialize_kv_cache(self._plan.cache_config(self.blocks), is_profiling=True)
        self._runner.cache_config.num_gpu_blocks = self.blocks
        return self._run

    def tear_down(self) -> None:
        if self._old_runner:
            self._runner._cleanup_profiling_kv_cache()
        else:
            targets.TEAR_DOWN.load()(self._runner)

    def _run(self, rung: Rung) -> None:
        import torch

        if self._worker.execute_model(self._step(rung)) is None:
            self._worker.sample_tokens(None)
        torch.accelerator.synchronize()  # the next step reuses this one's staging buffers
        finished = targets.EMPTY_STEP.load()()
        finished.finished_req_ids = {_REQUEST}
        self._worker.execute_model(finished)

    def _step(self, rung: Rung) -> Any:
        """A new request that looks like a hit in the prefix cache."""
        length = rung.prefix_tokens + rung.chunk_tokens
        tokens = _round(range(min(self._config.model_config.get_vocab_size(), 1000)), length)
        groups = zip(self._rings, self._plan.groups, strict=True)
        step = targets.EMPTY_STEP.load()()
        step.scheduled_new_reqs = [
            targets.NEW_REQUEST.load()(
                req_id=_REQUEST,
                prompt_token_ids=tokens,
                prefill_token_ids=tokens,
                mm_features=[],
                sampling_params=targets.SAMPLING_PARAMS.load()(max_tokens=1, temperature=0.0),
                pooling_params=None,
                block_ids=tuple(_round(ring, self._count(length, group)) for ring, group in groups),
                num_computed_tokens=rung.prefix_tokens,
                lora_request=None,
            )
        ]
        step.num_scheduled_tokens = {_REQUEST: rung.chunk_tokens}
        step.total_num_scheduled_tokens = rung.chunk_tokens
        step.num_common_prefix_blocks = [0] * len(self._rings)
        step.num_spec_tokens_to_schedule = getattr(self._config, "num_scheduled_spec_tokens", 0)
        return step

    def _count(self, tokens: int, group: Any) -> int:
        """The length of a request's block table in that group."""
        if self._old_runner:
            return int(group.kv_cache_spec.max_num_blocks_per_req(self._config, tokens))
        return int(targets.BLOCK_COUNTER.load()(self._runner)(tokens, group))


def _round(ring: range, count: int) -> list[int]:
    return list(itertools.islice(itertools.cycle(ring), count))
