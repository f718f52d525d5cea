"""Carry out the scheduling policy on SGLang, where every rank has a scheduler of its own."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from tidegate.adapters.memory.admission import chunk_at, for_step, is_held
from tidegate.adapters.patching.hooks import Hooks
from tidegate.adapters.protocol.levers import Lever, Levers
from tidegate.adapters.protocol.messages import Knobs
from tidegate.adapters.scheduling.backlog import MOST_WAITING
from tidegate.adapters.scheduling.pacer import Pacer
from tidegate.adapters.scheduling.policy import Prompt, Turn
from tidegate.adapters.sglang import builds, targets
from tidegate.adapters.sglang.started import StartedPrompts

DEADLOCK_REFUSALS = 100  # with nothing running, so many mean that the started prompts hold each other's memory


def install(scheduler: Any, levers: Levers, read_knobs: Callable[[], Knobs]) -> None:
    pacing = Pacing(scheduler, levers, read_knobs, _first_ranks_figure(scheduler))
    for target, around in pacing.hooks().items():
        target.wrap(around)
    if Lever.ORDERING in levers:
        pacing.started.install()


class Pacing:
    """Without the lever for ordering, it only sizes and defers the prefill steps that SGLang makes."""

    def __init__(
        self, scheduler: Any, levers: Levers, read_knobs: Callable[[], Knobs], agree: Callable[[float], float]
    ) -> None:
        self.started = StartedPrompts(scheduler)
        self._scheduler, self._read_knobs = scheduler, read_knobs
        self._pacer = Pacer(levers, self._look_up, scheduler.page_size, agree)
        self._planned: list[Any] = []
        self._eligible: list[Any] = []
        self._reserved_tokens = 0  # for the rest of the paused prompts, and not yet charged in this step
        self._least_tokens = 0  # a smaller chunk was too small for the waiting prompt that is next

    def hooks(self) -> Hooks:
        ordering: Hooks = {targets.RANK_QUEUE: self._rank_queue, targets.ADD_REQUEST: self._add_request}
        return {
            targets.NEW_PREFILL: self._new_prefill,
            targets.RUN_BATCH: self._run_batch,
            targets.BATCH_RESULT: self._process_result,
            **(ordering if self._pacer.orders else {}),
        }

    def _new_prefill(self, original: Callable[..., Any], scheduler: Any, running_batch: Any) -> Any:
        has_grammars = scheduler.grammar_manager.has_waiting_grammars()  # the original moves them to the queue
        if not (scheduler.waiting_queue or scheduler.chunked_req or has_grammars):
            self._pacer.rest()
            return original(scheduler, running_batch)
        others_decode = not (running_batch.is_empty() or running_batch.is_prefill_only)
        turn = self._plan(running_batch, others_decode)
        polls_grammars = has_grammars and (self._pacer.orders or not self._eligible)  # without admitting anyone else
        if others_decode and not turn.prompts and not polls_grammars:
            return targets.BATCH_PLAN.load()(batch_to_run=None, running_batch=running_batch)
        full_tokens = scheduler.chunked_prefill_size
        if full_tokens and turn.prompts:
            tokens = turn.tokens if turn.prompts[0].is_started else max(turn.tokens, self._least_tokens)
            mixed_tokens = len(running_batch.reqs) if scheduler.is_mixed_chunk else 0
            scheduler.chunked_prefill_size = min(full_tokens, tokens + mixed_tokens)
        try:
            build = functools.partial(original, scheduler, running_batch)
            plan = self._in_order(turn, build) if self._pacer.orders else build()
        finally:
            scheduler.chunked_prefill_size = full_tokens
        if plan.batch_to_run is None and turn.prompts:
            self._pacer.refused()
        return plan

    def _plan(self, running_batch: Any, others_decode: bool) -> Turn:
        scheduler, knobs = self._scheduler, self._read_knobs()
        if self._pacer.orders:
            is_stuck = self._pacer.state.refusals > DEADLOCK_REFUSALS and running_batch.is_empty()
            if is_stuck and len(scheduler.chunked_reqs) > 1:
                self.started.retract_newest()
            started = list(scheduler.chunked_reqs)
        else:
            started = [scheduler.chunked_req] if scheduler.chunked_req else []
        waiting: Iterator[Any] = (one for one in scheduler.waiting_queue if not builds.is_loading(scheduler, one))
        if knobs.hold:
            waiting = (request for request in waiting if not _is_held(knobs, request))
        if self._pacer.orders and scheduler.enable_lora:
            waiting = self._within_loras(waiting, [*running_batch.reqs, *started])
        going_on = [request for request in started if not knobs.hold or self._may_go_on(knobs, request)]
        prompts = [self._prompt(request, builds.prefix_tokens(request), is_started=True) for request in going_on]
        self._eligible = [*going_on, *itertools.islice(waiting, MOST_WAITING)]
        return self._pacer.plan(knobs, prompts, self._eligible[len(going_on) :], others_decode)

    def _in_order(self, turn: Turn, build: Callable[[], Any]) -> Any:
        """A step has room for one prompt that has started."""
        self._planned = [prompt.request for prompt in turn.prompts]
        with self.started.showing(next((prompt.request for prompt in turn.prompts if prompt.is_started), None)):
            self._reserved_tokens = sum(map(_left_tokens, self.started.paused))
            return build()

    def _rank_queue(self, original: Callable[..., list[Any]], *args: Any, **kwargs: Any) -> list[Any]:
        places = {request: place for place, request in enumerate(self._planned)}
        return sorted(original(*args, **kwargs), key=lambda request: places.get(request, len(places)))

    def _add_request(self, original: Callable[..., Any], adder: Any, req: Any, *args: Any, **kwargs: Any) -> Any:
        """If SGLang has passed over all that were planned, as while their caches load, another may take the step."""
        not_now = targets.NOT_NOW.load()
        if req not in self._planned and (adder.can_run_list or not self._planned or req not in self._eligible):
            return not_now
        if self.started.need_all_places(len(adder.running_batch.reqs) + len(adder.can_run_list)):
            return not_now
        adder.memory_budget.total_offset += self._reserved_tokens
        self._reserved_tokens = 0
        verdict = original(adder, req, *args, **kwargs)
        if adder.can_run_list:
            self._least_tokens = 0
        elif verdict is not_now:  # some prompts cannot be cut just anywhere
            self._least_tokens = 2 * (self._scheduler.chunked_prefill_size or 0)
        return verdict

    def _run_batch(self, original: Callable[..., Any], scheduler: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        launched_at, chunks, decodes = self._pacer.clock(), {}, 0
        if builds.is_prefill(batch.forward_mode):
            decodes = len(getattr(batch, "decoding_reqs", None) or ())  # in a mixed batch, they come last
            spans = zip(batch.prefix_lens, batch.extend_lens, strict=True)
            chunks = dict(zip(batch.reqs[: len(batch.reqs) - decodes], spans, strict=False))
        result = original(scheduler, batch, *args, **kwargs)
        self._pacer.launched(result, launched_at, chunks, decodes)
        return result

    def _process_result(self, original: Callable[..., None], scheduler: Any, batch: Any, result: Any) -> None:
        original(scheduler, batch, result)
        self._pacer.finished(result)

    def _look_up(self, request: Any) -> Prompt:
        tree_cache = self._scheduler.tree_cache
        if not self._pacer.orders:  # only some of SGLang's own orders look it up
            if hit_tokens := getattr(request, "num_matched_prefix_tokens", 0):
                return self._prompt(request, hit_tokens)
            return Prompt(request, builds.prompt_tokens(request), builds.prompt_tokens(request))  # the worst of both
        if tree_cache.disable:
            return self._prompt(request, 0)
        targets.MATCH_PREFIX.load()(request, tree_cache, probe_external=False)
        return self._prompt(request, request.num_matched_prefix_tokens)

    def _prompt(self, request: Any, done_tokens: int, is_started: bool = False) -> Prompt:
        scheduler, priority = self._scheduler, 0
        if self._pacer.orders and scheduler.enable_priority_scheduling:
            priority = request.priority if scheduler.schedule_low_priority_values_first else -request.priority
        return Prompt(request, done_tokens, max(1, builds.prompt_tokens(request) - done_tokens), is_started, priority)

    def _may_go_on(self, knobs: Knobs, request: Any) -> bool:
        limits = for_step(knobs, builds.wants_prompt_logprobs(request), not self._scheduler.is_mixed_chunk)
        return chunk_at(limits, builds.prefix_tokens(request)) > 0

    def _within_loras(self, waiting: Iterator[Any], admitted: list[Any]) -> Iterator[Any]:
        """SGLang counts only those of the requests in a step, and would not see a paused prompt's."""
        manager = self._scheduler.tp_worker.model_runner.lora_manager
        loras = {request.lora_id for request in admitted if not request.finished()}
        for request in waiting:
            if request.lora_id in loras or manager.validate_lora_batch(loras | {request.lora_id}):
                loras.add(request.lora_id)
                yield request


def _is_held(knobs: Knobs, request: Any) -> bool:
    return is_held(for_step(knobs, builds.wants_prompt_logprobs(request)), builds.prompt_tokens(request))


def _left_tokens(request: Any) -> int:
    return builds.prompt_tokens(request) - builds.prefix_tokens(request)


def _first_ranks_figure(scheduler: Any) -> Callable[[float], float]:
    import torch

    group = scheduler.tp_group

    def broadcast(figure: float) -> float:
        tensor = torch.tensor([figure], dtype=torch.float64, device="cpu")
        torch.distributed.broadcast(tensor, group.ranks[0], group=scheduler.tp_cpu_group)
        return float(tensor)

    return broadcast if group.world_size > 1 else float
