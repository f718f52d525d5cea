"""Carry out the scheduling policy on vLLM, whose one scheduler decides for all ranks."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

from tidegate.adapters.protocol.levers import Levers
from tidegate.adapters.protocol.messages import Knobs
from tidegate.adapters.scheduling.backlog import MOST_WAITING
from tidegate.adapters.scheduling.pacer import Pacer
from tidegate.adapters.scheduling.policy import Prompt, Turn
from tidegate.adapters.vllm import builds
from tidegate.adapters.vllm.disk.tier import DiskTier


def _in_queue_order(turn: Turn, queue: list[Any]) -> tuple[Prompt, ...]:
    """vLLM admits in the order of its queue, so a prompt may fill the step only if it stands behind the others."""
    *whole, last = turn.prompts
    if not whole or last.request not in queue or sum(prompt.left_tokens for prompt in turn.prompts) <= turn.tokens:
        return turn.prompts
    behind = queue[queue.index(last.request) + 1 :]
    return tuple(whole) if any(prompt.request in behind for prompt in whole) else turn.prompts


class Pacing:
    def __init__(self, scheduler: Any, levers: Levers, disk: DiskTier | None = None) -> None:
        self._disk = disk
        self._scheduler = scheduler
        self.pacer = Pacer(levers, self._look_up)
        self._is_ready = builds.readiness(scheduler)
        self._update: Callable[..., Any] = scheduler.update_from_output
        scheduler.update_from_output = self._update_from_output

    def choose(self, knobs: Knobs, started: list[Any], waiting: Iterable[Any]) -> tuple[int, list[Any], list[Any]]:
        """Return the most tokens of prefill in this step, and those of the requests that may have them."""
        ready = list(itertools.islice(filter(self._is_ready, waiting), MOST_WAITING))
        prompts = [self._prompt(request, request.num_computed_tokens, is_started=True) for request in started]
        others_decode = not all(request.is_prefill_chunk for request in self._scheduler.running)
        turn = self.pacer.plan(knobs, prompts, ready, others_decode)
        if not turn.prompts:
            return knobs.chunk_tokens, [], []
        if not self.pacer.orders:
            return turn.tokens, started, ready
        chosen = {prompt.request for prompt in _in_queue_order(turn, ready) if self._has_room(prompt, turn, prompts)}
        return turn.tokens, [r for r in started if r in chosen], [r for r in ready if r in chosen]

    def launched(self, step: Any, candidates: Iterable[Any]) -> None:
        """`candidates` are the prompts that could have got into the step."""
        scheduled = step.num_scheduled_tokens
        chunks = {
            request: (request.num_computed_tokens - tokens, tokens)
            for request in candidates
            if (tokens := scheduled.get(request.request_id))
        }
        self.pacer.launched(step, self.pacer.clock(), chunks, len(scheduled) - len(chunks))
        if self._disk is not None and (restoring := builds.restoring(self._scheduler)):
            self.pacer.look_up_again(restoring)

    def _update_from_output(self, step: Any, *args: Any, **kwargs: Any) -> Any:
        self.pacer.finished(step)
        return self._update(step, *args, **kwargs)

    def _has_room(self, prompt: Prompt, turn: Turn, started: list[Prompt]) -> bool:
        """vLLM keeps no blocks for the rest of a started prompt, so a second long one could cost it all its work."""
        if prompt.is_started or not started or prompt.left_tokens <= turn.tokens:
            return True
        scheduler = self._scheduler
        free_tokens: int = scheduler.kv_cache_manager.block_pool.get_num_free_blocks() * scheduler.block_size
        return prompt.done_tokens + prompt.left_tokens + sum(other.left_tokens for other in started) <= free_tokens

    def _look_up(self, request: Any) -> Prompt:
        if request.num_computed_tokens:  # a connector has loaded them, so it holds blocks while it waits
            return self._prompt(request, request.num_computed_tokens, is_started=True)
        hit_tokens = builds.local_hit_tokens(self._scheduler, request)
        if self._disk is not None:  # or a load would wait its turn as a long prompt
            hit_tokens = self._disk.likely_hit_tokens(request, hit_tokens)
        return self._prompt(request, hit_tokens)

    def _prompt(self, request: Any, done_tokens: int, is_started: bool = False) -> Prompt:
        """Within a priority, a request that was preempted comes back first: its stream stands still."""
        priority = request.priority if self._scheduler.policy.name == "PRIORITY" else 0
        rank = 2 * priority - (request.status.name == "PREEMPTED")
        return Prompt(request, done_tokens, max(1, request.num_tokens - done_tokens), is_started, rank)
