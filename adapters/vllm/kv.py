"""Size vLLM's KV cache by the controller's agreement.

With extensible KV, vLLM reserves addresses first, warms up, measures, and only then commits the cache. That is kept:
the first agreement is its ceiling, and a second one follows its measurement. Without it, there is only the first.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from tidegate.adapters.disk.budget import buffers_bytes
from tidegate.adapters.domain.cache import EngineFigures
from tidegate.adapters.domain.steps import Probed
from tidegate.adapters.memory.weights import weights_bytes
from tidegate.adapters.patching.hooks import Hooks
from tidegate.adapters.protocol.levers import Lever, sizes_cache
from tidegate.adapters.protocol.messages import Offer
from tidegate.adapters.rank import Rank
from tidegate.adapters.vllm import ceiling, chunking, extensible, reserving, targets
from tidegate.adapters.vllm.blocks import BlockPlan
from tidegate.adapters.vllm.keeping.entries import ENTRY_WORDS
from tidegate.adapters.vllm.probe import ProbeCache


class KvSizing:
    _plan: BlockPlan
    _offer: Offer

    def __init__(self, rank: Rank, worker: Any) -> None:
        self._rank = rank
        self._worker = worker
        self._frontend_bytes = 0
        self._chunk_tokens: int | None = None
        self._most_tokens = self._blocks = 0  # the latter if the engine has addresses for more

    def hooks(self) -> Hooks:
        start_up: Hooks = {targets.REQUEST_MEMORY: _request_what_is_free, targets.PROFILING: _profile_among_others}
        return {
            **(start_up if sizes_cache(self._rank.settings.levers) else {}),
            targets.GPU_AVAILABLE_MEMORY: self._size,
            targets.CPU_AVAILABLE_MEMORY: self._size,
            targets.WARM_UP: self._size_after_warm_up,
            targets.ALLOCATE: self._allocate,
            targets.EXTEND_KV: self._extend,
        }

    def blocks_for(self, kv_tokens: int) -> int:
        return self._plan.blocks_for(kv_tokens)

    def allocated_tokens(self, its_tokens: int) -> int:
        self._count_mapped_bytes()
        return self._plan.tokens_in(self._agreed_blocks) if self._rank.capabilities.budgets else its_tokens

    @property
    def _agreed_blocks(self) -> int:
        return self._blocks or int(self._worker.cache_config.num_gpu_blocks)

    @property
    def _beside_cache_bytes(self) -> int:
        return self._frontend_bytes + buffers_bytes(self._rank.settings, self._rank.meter, self._plan.block_bytes)

    @property
    def _extensible(self) -> bool:
        return reserving.is_extensible(self._worker)

    def _size(self, profile: Callable[..., int], worker: Any) -> int:
        rank = self._rank
        with rank.reporting_errors():
            if not rank.capabilities.budgets:
                return ceiling.cache_bytes(rank, profile, worker)
            allowance = rank.loaded(worker.scheduler_config.max_num_batched_tokens)
            its_kv_bytes = profile(worker)
            rule = ceiling.fraction_rule(rank, worker, its_kv_bytes)
            plan = self._plan = BlockPlan(worker)
            if rank.uses(Lever.PROBE) and rank.uses(Lever.RELEASE):
                rank.steps_may_expand = reserving.steps_may_expand(worker.vllm_config)
            probes = rank.uses(Lever.PROBE) and not rank.capabilities.standby
            probed = self._probe(allowance.cache_bytes) if probes else None
            figures = self._engine_figures(its_kv_bytes, allowance.stored or probed)
            backend_bytes = max((known.backend_bytes for known in (probed, allowance.stored) if known), default=0)
            self._offer = Offer(
                rank.measure(),
                weights_bytes(*filter(None, (worker.get_model(), getattr(worker, "get_draft_model", list)()))),
                plan.cost(backend_bytes + self._beside_cache_bytes),
                worker.model_config.max_model_len,
                probed,
                figures,
                provisional=self._extensible,
                fraction_rule=plan.without_fixed_blocks(rule) if rule else None,
            )
            agreement = rank.offer(self._offer)
            if agreement.kv_tokens is None:
                return its_kv_bytes
            self._chunk_tokens, self._most_tokens = agreement.chunk_tokens, agreement.most_kv_tokens
            if self._extensible:  # it plans its margin and its cap on the allocator from this figure
                more_bytes = max(0, agreement.transient_bytes - worker.peak_activation_memory)
                worker.peak_activation_memory += more_bytes
                worker.requested_memory += more_bytes  # a fraction pays only for the peak that vLLM itself has seen
            return plan.blocks_for(agreement.kv_tokens) * plan.block_bytes

    def _allocate(self, allocate: Callable[..., None], worker: Any, cache_config: Any) -> None:
        with self._rank.reporting_errors(lever=Lever.RESIZE):
            reserving.allocate(self._rank, self._plan, self._most_tokens, allocate, worker, cache_config)
            self._blocks = 0 if self._rank.why_fixed else cache_config.num_blocks

    def _extend(self, extend: Callable[..., None], worker: Any, blocks: int) -> None:
        rank = self._rank
        if not self._blocks:
            extend(worker, blocks)
            return
        with rank.reporting_errors(lever=Lever.RESIZE):
            self._blocks = blocks
            backing = extensible.take_over(worker, rank.kept.new_backing)
            rank.cache = rank.kept.new_cache(backing, blocks, self._plan.tokens_in, ENTRY_WORDS)
            extensible.finish(extend, worker, blocks)

    def _engine_figures(self, its_kv_bytes: int, probed: Probed | None) -> EngineFigures:
        worker, model = self._worker, self._worker.model_config
        figures = EngineFigures(
            whole_tokens=chunking.whole_tokens(worker.vllm_config),
            max_requests=worker.scheduler_config.max_num_seqs,
            skips_sizes=chunking.skips_sizes(worker.vllm_config),
        )
        if self._rank.settings.device == "cpu" or worker.cache_config.kv_cache_memory_bytes:  # it measures nothing
            return figures
        # For multimodal input: the API server's buffers, and the encoder's outputs until their chunks have run.
        encodes = bool(getattr(worker.model_runner, "supports_mm_inputs", False))
        outputs_bytes = worker.scheduler_config.encoder_cache_size * model.get_hidden_size() * model.dtype.itemsize
        self._frontend_bytes = max(0, int(worker.available_kv_cache_memory_bytes - its_kv_bytes))
        self._frontend_bytes += outputs_bytes * encodes
        graphs_bytes = int(worker.cudagraph_memory_estimate)
        # Its profile holds stand-ins for the largest buffers at the launch chunk. The probe has run the real ones.
        batches = [m for m in probed.measured if not m.shape.is_alone] if probed else []
        superseded = bool(batches) and not encodes and not any(m.error for m in batches)
        return dataclasses.replace(
            figures,
            peak_bytes=0 if superseded else int(worker.peak_activation_memory) - graphs_bytes,
            graphs_bytes=graphs_bytes,
            native=("start-up profile", "extensible KV") if self._extensible else ("start-up profile",),
        )

    def _probe(self, cache_bytes: int) -> Probed:
        plan, worker = self._plan, self._worker
        cache = ProbeCache(worker, plan)
        reach = cache.reach(min(worker.model_config.max_model_len, plan.tokens_in(cache_bytes // plan.block_bytes)))
        probed, freed_bytes = self._rank.probe(cache.set_up, cache.tear_down, reach, reach.requests)
        return dataclasses.replace(probed, backend_bytes=max(0, freed_bytes - cache.blocks * plan.block_bytes))

    def _size_after_warm_up(self, warm_up: Callable[..., Any], worker: Any) -> Any:
        with self._rank.reporting_errors():
            with self._launched_with(self._chunk_tokens):
                result = warm_up(worker)
            if not self._extensible:
                return result
            mapped_bytes, first, plan = self._count_mapped_bytes(), self._offer, self._plan
            reading = self._rank.measure()
            its_blocks = self._rank.kept.measured_blocks(result.num_kv_blocks)
            limited = its_blocks < self._agreed_blocks  # or that is just our own ceiling
            figures = dataclasses.replace(
                first.engine,
                graphs_bytes=max(0, reading.reserved_bytes - mapped_bytes - first.reading.reserved_bytes),
                most_kv_tokens=plan.tokens_in(its_blocks) if limited else None,
            )
            cost = plan.cost(self._beside_cache_bytes - mapped_bytes)  # the mapped blocks become part of the cache
            offer = dataclasses.replace(
                first, reading=reading, kv=cost, engine=figures, provisional=False, warmed_up=True
            )
            kv_tokens = self._rank.offer(offer).kv_tokens
            return result if kv_tokens is None else result._replace(num_kv_blocks=plan.blocks_for(kv_tokens))

    @contextlib.contextmanager
    def _launched_with(self, chunk_tokens: int | None) -> Iterator[None]:
        """vLLM warms up with a step of the launch size, for which there may be no room."""
        config, graphs = self._worker.scheduler_config, self._worker.vllm_config.compilation_config
        own_tokens = config.max_num_batched_tokens
        least_tokens = max(config.max_num_seqs, graphs.max_cudagraph_capture_size or 0)
        config.max_num_batched_tokens = min(own_tokens, max(chunk_tokens or own_tokens, least_tokens))
        try:
            yield
        finally:
            config.max_num_batched_tokens = own_tokens

    def _count_mapped_bytes(self) -> int:
        if self._extensible and self._rank.cache is None:
            self._rank.meter.mapped_bytes = self._worker.model_runner.extensible_kv_cache.physical_bytes
        return self._rank.meter.mapped_bytes


def _request_what_is_free(request: Callable[..., int], init_snapshot: Any, *args: Any, **kwargs: Any) -> int:
    """vLLM refuses a device on which less than its default fraction is free. Tidegate goes by the floor instead."""
    try:
        return request(init_snapshot, *args, **kwargs)
    except ValueError:
        return int(init_snapshot.free_memory)


@contextlib.contextmanager
def _profile_among_others(profiling: Callable[..., Any], baseline: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
    """vLLM asserts that no other process has freed memory since it started. The budget has readings of its own."""
    with profiling(baseline, *args, **kwargs) as result:
        yield result
    result.after_profile.free_memory = min(result.after_profile.free_memory, baseline.free_memory)
