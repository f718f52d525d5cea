"""Run single prefill steps on SGLang before it has its real pool, prefix cache or graphs."""

from array import array
from typing import Any

from tidegate.adapters.messages import Rung
from tidegate.adapters.probe import RunStep
from tidegate.adapters.sglang import targets


class ProbePool:
    def __init__(self, tp_worker: Any) -> None:
        self._worker = tp_worker
        self._runner = tp_worker.model_runner
        # Pools, backends and their buffers all hang off these two, so putting their attributes back frees everything.
        self._before = [(owner, dict(vars(owner))) for owner in (self._worker, self._runner)]

    def set_up(self) -> RunStep:
        runner = self._runner
        self._worker.alloc_memory_pool()
        self._worker.init_attention_backends()
        runner.prefill_cuda_graph_runner = runner.decode_cuda_graph_runner = None
        runner.eager_runner = targets.EAGER_RUNNER.load()(runner, run_warmup=False)
        return self._run

    def tear_down(self) -> None:
        for owner, attributes in self._before:
            vars(owner).clear()
            vars(owner).update(attributes)

    def _run(self, rung: Rung) -> None:
        import torch

        runner = self._runner
        try:
            with torch.no_grad():
                batch = self._batch(rung)
                batch.prepare_for_extend()
                runner.sampling_params_pool.write(batch.reqs)
                targets.PREPARE_LAUNCH.load()(batch, runner)
                if batch.input_ids is None:
                    batch.input_ids = batch.prefill_input_ids_cpu.to(runner.device)
                    batch.prefill_input_ids_cpu = None
                self._worker.forward_batch_generation(batch)
        finally:
            runner.req_to_token_pool.clear()
            runner.token_to_kv_pool_allocator.clear()

    def _batch(self, rung: Rung) -> Any:
        runner, allocator = self._runner, self._runner.token_to_kv_pool_allocator
        pools = {"req_to_token_pool": runner.req_to_token_pool, "token_to_kv_pool_allocator": allocator}
        tree = targets.NO_TREE.load()(page_size=allocator.page_size, device=runner.device, **pools)

        def new_batch(requests: list[Any]) -> Any:
            no_speculation = targets.NO_SPECULATION.load()
            return targets.NEW_BATCH.load()(requests, *pools.values(), tree, runner.model_config, no_speculation)

        if rung.prefix_tokens:  # one real page, over and over
            page = new_batch([self._request("page", allocator.page_size, 0)])
            page.prepare_for_extend()
            tree.prefix_device_indices = lambda _: page.out_cache_loc.repeat(rung.prefix_tokens // allocator.page_size)
        share = rung.chunk_tokens // rung.requests
        return new_batch([self._request(str(n), share, rung.prefix_tokens) for n in range(rung.requests)])

    def _request(self, name: str, new_tokens: int, prefix_tokens: int) -> Any:
        vocabulary = array("q", range(min(self._runner.model_config.vocab_size, 1000)))
        length = prefix_tokens + new_tokens
        sampling = targets.SAMPLING_PARAMS.load()(temperature=0.7, top_p=0.9, max_new_tokens=1)  # the costly kind
        request = targets.REQUEST.load()(
            rid=f"tidegate-probe-{name}",
            origin_input_text="",
            origin_input_ids=(vocabulary * (length // len(vocabulary) + 1))[:length],
            sampling_params=sampling,
        )
        request.full_untruncated_fill_ids = request.origin_input_ids
        request.logprob_start_len = -1
        request.prefix_len, request.extend_end = prefix_tokens, length
        return request
