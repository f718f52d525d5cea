"""Size SGLang's KV cache by the controller's agreement instead of by a memory fraction.

SGLang has no pool yet when it sizes its cache. So the pool is made twice: a small one for the probe, then the real one.
Graphs and the draft model need the real one, so what they change is measured on it, in a rehearsal.
A stored profile needs no small pool, and is checked in the rehearsal.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from tidegate.adapters.disk.budget import buffers_bytes
from tidegate.adapters.domain.cache import EngineFigures, FractionRule, KvCost
from tidegate.adapters.domain.steps import Probed, Reach
from tidegate.adapters.memory.weights import weights_bytes
from tidegate.adapters.patching.hooks import Hooks
from tidegate.adapters.protocol.levers import Lever
from tidegate.adapters.protocol.messages import Offer
from tidegate.adapters.rank import Rank
from tidegate.adapters.sglang import graphs, reserving, targets
from tidegate.adapters.sglang.logits import LogitsBudget
from tidegate.adapters.sglang.pool_shape import GIB, PAGE_TABLE_ENTRY_BYTES, PoolShape, settings
from tidegate.adapters.sglang.probe import MadeUpSteps, ProbePool

PROBE_REQUESTS = (32, 8, 1)  # the widest batch for which the small pool takes no more than half of the room
MOST_UNSTATED_REQUESTS = 1024  # as vLLM has; their sampling fits into what SGLang's default fraction leaves free
SPARE_PAGES = 3  # with fewer left over, SGLang may take a request and never run it
INDEX_BYTES_PER_ROW = 64  # the free list and the eager runner's input buffers grow with the pool
REPLAY_TOKENS = 128  # with bounded replay, a cache hit's first chunk runs so many again
USUAL_MARGIN = 0.2  # of the memory: about what SGLang's default fraction leaves to the steps
ENCODER_FRACTION = 0.05  # of the memory: what SGLang itself keeps free for a vision encoder


class KvSizing:
    def __init__(self, rank: Rank, logits: LogitsBudget) -> None:
        self._rank, self._logits = rank, logits
        self._pool: tuple[int, int] | None = None  # the bytes and the rows of the pool to make next
        self._sampling = self._rehearses = False

    def hooks(self) -> Hooks:
        return {
            targets.INIT_WORKERS: self._rehearse,
            targets.INIT_POOLS: self._init_pools,
            targets.AVAILABLE_BYTES: lambda profile, *args: self._pool[0] if self._pool else profile(*args),
            targets.TOKEN_CONSTRAINTS: self._constrain,
            targets.MAX_REQUESTS: self._max_requests,
        }

    def _max_requests(self, resolve: Callable[..., int], *args: Any, **kwargs: Any) -> int:
        """SGLang would run up to 4,096, and the memory for sampling them all at once would come out of the cache."""
        requests = resolve(*args, **kwargs)
        is_stated = targets.SCHEDULE.load()().max_running_requests is not None
        is_managed = self._rank.capabilities.mode == "manage"
        return min(requests, MOST_UNSTATED_REQUESTS) if is_managed and not is_stated else requests

    def _constrain(self, constrain: Callable[..., int], configurator: Any, rows: int) -> int:
        if self._sampling:  # in observe mode, the operator's own cap would hide the cost of a row
            return rows
        return constrain(configurator, min(rows, self._pool[1]) if self._pool else rows)

    def _init_pools(self, init_pools: Callable[..., None], scheduler: Any) -> None:
        rank, runner = self._rank, scheduler.tp_worker.model_runner
        runner.init_kv_cache_configurator()
        allowance = rank.loaded(_chunk_tokens())
        cache_bytes, probed = allowance.cache_bytes, allowance.stored
        shape = self._shape(scheduler, cache_bytes)
        rule = _fraction_rule(runner, shape, rank.kept.held_bytes, rank.weights.adopted_bytes)
        if probed is None and rank.uses(Lever.PROBE):
            probed = self._probe(scheduler, shape, cache_bytes)
        block_bytes = max(round(shape.row_bytes * shape.page_tokens), shape.states.slot_bytes if shape.states else 0)
        cost = KvCost(
            (shape.row_bytes + INDEX_BYTES_PER_ROW) / shape.tokens_per_row,
            shape.fixed_bytes
            + (probed.backend_bytes if probed else 0)
            + buffers_bytes(rank.settings, rank.meter, block_bytes),
            shape.page_tokens,
            spare_tokens=SPARE_PAGES * shape.page_tokens,
            bytes_per_context_token=(shape.max_requests + 1) * PAGE_TABLE_ENTRY_BYTES,
            states=shape.states,
        )
        differs_from_probe = rank.settings.device == "cuda" or scheduler.draft_worker is not None
        self._rehearses = allowance.stored is not None or (probed is not None and differs_from_probe)
        reading, models = rank.measure(), [runner, *_draft_runners(scheduler)]
        figures = self._engine_figures(scheduler, shape, reading.limit_bytes or reading.total_bytes)
        weights = weights_bytes(*(model_runner.model for model_runner in models))
        agreement = rank.offer(Offer(reading, weights, cost, shape.context_tokens, probed, figures, fraction_rule=rule))
        if agreement.kv_tokens is not None:
            self._pool = shape.pool(agreement.kv_tokens)
            graphs.capture_up_to(agreement.chunk_tokens or _chunk_tokens())
            if agreement.state_slots:
                targets.CONTEXT.load()().override("tidegate", max_mamba_cache_size=agreement.state_slots)
        if rank.uses(Lever.RESIZE) and agreement.kv_tokens:
            reserved = reserving.pools(rank, scheduler, models, agreement.kv_tokens, agreement.most_kv_tokens)
            with rank.reporting_errors(lever=Lever.RESIZE), reserved:
                init_pools(scheduler)
        else:
            init_pools(scheduler)

    def _shape(self, scheduler: Any, cache_bytes: int) -> PoolShape:
        with self._sampled():
            return PoolShape(scheduler.tp_worker.model_runner.kv_cache_configurator, cache_bytes)

    @contextlib.contextmanager
    def _sampled(self) -> Iterator[None]:
        self._sampling = True
        try:
            yield
        finally:
            self._sampling = False

    def _probe(self, scheduler: Any, real: PoolShape, cache_bytes: int) -> Probed:
        configurator = scheduler.tp_worker.model_runner.kv_cache_configurator
        per_request = configurator._calculate_mamba_ratio() if configurator.mambaish_config is not None else 0
        for requests in (min(count, real.max_requests) for count in PROBE_REQUESTS):
            slots = (requests + 1) * per_request or None
            small = {"max_running_requests": requests, "swa_prefix_tails": 0, "max_mamba_cache_size": slots}
            with settings(**small):
                shape = self._shape(scheduler, cache_bytes)
                with self._sampled():
                    tokens = shape.smallest_pool_tokens(_chunk_tokens())
            if shape.bytes_for(tokens) <= cache_bytes // 2:
                break
        if shape.bytes_for(tokens) > cache_bytes:
            raise MemoryError(
                f"SGLang's smallest pools for a chunk of {_chunk_tokens():,} tokens take "
                f"{shape.bytes_for(tokens) >> 20:,} MiB, and the rank is out of memory at {cache_bytes >> 20:,}"
            )
        context_tokens = min(real.context_tokens, real.most_tokens)
        generates = scheduler.tp_worker.model_runner.is_generation
        reach = Reach(
            context_tokens, real.page_tokens, requests, logprobs=generates, chunk_page_tokens=real.page_tokens
        )
        pool, self._pool = ProbePool(scheduler), shape.pool(tokens)
        try:
            with settings(**small), self._logits.filled():
                probed, freed_bytes = self._rank.probe(pool.set_up, pool.tear_down, reach, real.max_requests)
        finally:
            self._pool = None
        return dataclasses.replace(probed, backend_bytes=max(0, freed_bytes - shape.bytes_for(tokens)))

    def _rehearse(self, init_workers: Callable[..., None], scheduler: Any) -> None:
        import torch

        init_workers(scheduler)
        if not self._rehearses:
            return
        runner = scheduler.tp_worker.model_runner
        decode_tokens = (targets.DRAFT_TOKENS.load()() or 1) * runner.is_generation
        page_tokens = runner.token_to_kv_pool_allocator.page_size
        requests = min(scheduler.max_running_requests, scheduler.max_total_num_tokens // (4 * page_tokens))
        reach = Reach(
            scheduler.max_req_len,
            page_tokens,
            max(1, requests),
            decode_tokens,
            False,
            runner.is_generation,
            page_tokens,
        )
        steps = MadeUpSteps(scheduler, scheduler.model_worker, scheduler.spec_algorithm)
        # Libraries keep a workspace for each stream, and those are to be in the last reading.
        with torch.get_device_module(runner.device).stream(scheduler.forward_stream), self._logits.filled():
            self._rank.rehearse(steps.run, reach)

    def _engine_figures(self, scheduler: Any, shape: PoolShape, memory_bytes: int) -> EngineFigures:
        replays = getattr(scheduler.server_args, "enable_encoder_swa_bounded_replay", False)
        least_tokens = REPLAY_TOKENS + scheduler.page_size if replays else 1
        if not self._rank.uses(Lever.PROBE):
            margin = 1 - targets.SCHEDULE.load()().mem_fraction_static
            if self._rank.capabilities.fraction:  # what a small one leaves is for others, not for the steps
                margin = min(margin, USUAL_MARGIN)
            return EngineFigures(margin_fraction=margin, min_chunk_tokens=least_tokens, max_requests=shape.max_requests)
        on_gpu, model = self._rank.settings.device == "cuda", scheduler.tp_worker.model_runner.model_config
        return EngineFigures(
            peak_bytes=round(memory_bytes * ENCODER_FRACTION) if on_gpu and model.is_multimodal else 0,
            graphs_bytes=graphs.estimate_bytes(scheduler) if on_gpu else 0,
            min_chunk_tokens=least_tokens,
            max_requests=shape.max_requests,
            rehearses=self._rehearses,
        )


def _fraction_rule(runner: Any, shape: PoolShape, held_bytes: int, adopted_bytes: int) -> FractionRule:
    """SGLang takes its fraction of what was free before the load, and charges it with all that has gone since."""
    whole_bytes = round(runner.pre_model_load_memory * GIB) + adopted_bytes
    free_bytes = round(targets.FREE_MEMORY.load()(runner.device, runner.gpu_id) * GIB)
    return FractionRule(whole_bytes + held_bytes, whole_bytes - free_bytes + shape.side_pools_bytes)


def _chunk_tokens() -> int:
    if (chunk_tokens := targets.SCHEDULE.load()().chunked_prefill_size or 0) <= 0:
        raise NotImplementedError("SGLang has switched chunked prefill off for this model, and a budget needs it")
    return int(chunk_tokens)


def _draft_runners(scheduler: Any) -> list[Any]:
    return list(getattr(scheduler.draft_worker, "_draft_model_runners", list)())
