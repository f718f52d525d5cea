"""Run single steps on SGLang with no prefix cache: on a small pool of their own, or on the real one."""

from array import array
from typing import Any

from tidegate.adapters.domain.steps import ProbeShape
from tidegate.adapters.memory.probe import RunStep, prompts_of
from tidegate.adapters.sglang import nans, targets

DECODE_PROMPT_TOKENS = 2
TOP_LOGPROBS = 5


class ProbePool:
    """For the target model alone, before it has its real pool or graphs."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._worker = scheduler.tp_worker
        self._runner = self._worker.model_runner
        # Pools, backends and their buffers all hang off these two, so putting their attributes back frees everything.
        self._before = [(owner, dict(vars(owner))) for owner in (self._worker, self._runner)]

    def set_up(self) -> RunStep:
        runner = self._runner
        self._worker.alloc_memory_pool()
        self._worker.init_attention_backends()
        runner.prefill_cuda_graph_runner = runner.decode_cuda_graph_runner = None
        runner.eager_runner = targets.EAGER_RUNNER.load()(runner, run_warmup=False)
        return MadeUpSteps(self._scheduler, self._worker, targets.NO_SPECULATION.load()).run

    def tear_down(self) -> None:
        for owner, attributes in self._before:
            vars(owner).clear()
            vars(owner).update(attributes)


class MadeUpSteps:
    """`worker` is the target's, or the speculative one that runs it."""

    def __init__(self, scheduler: Any, worker: Any, speculation: Any) -> None:
        self._runner = scheduler.tp_worker.model_runner
        self._worker = worker
        self._speculation = speculation
        self._generates = self._runner.is_generation

    def run(self, shape: ProbeShape) -> None:
        import torch

        runner = self._runner
        try:
            with torch.no_grad(), nans.ignoring():
                batch = self._batch(shape)
                batch.prepare_for_extend()
                runner.sampling_params_pool.write(batch.reqs)
                if batch.input_ids is None:
                    batch.input_ids = batch.prefill_input_ids_cpu.to(runner.device)
                    batch.prefill_input_ids_cpu = None
                result = self._forward(batch)
                if shape.decodes:
                    self._go_on(batch, result)
                    del result
                    self._forward(batch)
        finally:
            runner.req_to_token_pool.clear()
            runner.token_to_kv_pool_allocator.clear()
            if not self._speculation.is_none():
                self._worker.clear_cache_pool()

    def _forward(self, batch: Any) -> Any:
        if not self._generates:
            return self._worker.forward_batch_embedding(batch)
        batch.forward_iter = 0
        targets.PREPARE_LAUNCH.load()(batch, self._runner)
        return self._worker.forward_batch_generation(batch)

    def _go_on(self, batch: Any, result: Any) -> None:
        """Hand a prefill's result to the decode step, as the scheduler would."""
        if self._speculation.is_none():
            batch.input_ids = result.next_token_ids.long()
        else:
            batch.input_ids = None
            batch.spec_info = result.next_draft_input
            if (lengths := result.new_seq_lens) is not None:
                batch.seq_lens = lengths
                batch.seq_lens_cpu = lengths.cpu()
                batch.seq_lens_sum = int(batch.seq_lens_cpu.sum())
        batch.prepare_for_decode()

    def _batch(self, shape: ProbeShape) -> Any:
        runner = self._runner
        allocator = self._runner.token_to_kv_pool_allocator
        pools = {"req_to_token_pool": runner.req_to_token_pool, "token_to_kv_pool_allocator": allocator}
        tree = targets.NO_TREE.load()(page_size=allocator.page_size, device=runner.device, **pools)

        def new_batch(requests: list[Any]) -> Any:
            return targets.NEW_BATCH.load()(requests, *pools.values(), tree, runner.model_config, self._speculation)

        if shape.prefix_tokens:  # one real page, over and over
            page = new_batch([self._request("page", 0, allocator.page_size, shape.plain)])
            page.prepare_for_extend()
            runner.req_to_token_pool.clear()  # the page stays taken, and its request's row may be the only one
            tree.prefix_device_indices = lambda _: page.out_cache_loc.repeat(shape.prefix_tokens // allocator.page_size)
        prompts = prompts_of(shape, runner.model_config.context_len) or [
            (shape.prefix_tokens if index == 0 else 0, DECODE_PROMPT_TOKENS) for index in range(shape.decodes)
        ]
        return new_batch([self._request(str(n), *prompt, shape) for n, prompt in enumerate(prompts)])

    def _request(self, name: str, prefix_tokens: int, new_tokens: int, shape: ProbeShape) -> Any:
        vocabulary = array("q", range(min(self._runner.model_config.vocab_size, 1000)))
        length = prefix_tokens + new_tokens
        sampling = targets.SAMPLING_PARAMS.load()(temperature=0.7, top_p=0.9, max_new_tokens=64)  # the costly kind
        request = targets.REQUEST.load()(
            rid=f"tidegate-probe-{name}",
            origin_input_text="",
            origin_input_ids=(vocabulary * (length // len(vocabulary) + 1))[:length],
            sampling_params=sampling,
            return_logprob=shape.logprobs,
            top_logprobs_num=TOP_LOGPROBS * shape.logprobs,
        )
        request.full_untruncated_fill_ids = request.origin_input_ids
        request.logprob_start_len = 0 if shape.logprobs else -1
        request.prefix_len = prefix_tokens
        request.extend_end = length
        return request
