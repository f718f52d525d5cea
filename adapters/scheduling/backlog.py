"""The prompts that a scheduler has yet to compute: their order of arrival, and what the prefix cache has of each."""

import itertools
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from tidegate.adapters.scheduling.policy import Prompt

MOST_WAITING = 128  # only so many are looked at, from the head of the engine's queue
LOOKUPS_PER_STEP = 4  # that are made again after a prefill step, which may have computed a shared prefix


class Backlog:
    """`look_up` describes a waiting request, and asks the prefix cache for that."""

    def __init__(self, look_up: Callable[[Any], Prompt]) -> None:
        self._look_up = look_up
        self._arrivals: dict[Hashable, None] = {}
        self._waiting: dict[Hashable, Prompt] = {}  # the stalest first

    def prompts(self, started: Iterable[Prompt], waiting: Iterable[Hashable], by_arrival: bool) -> list[Prompt]:
        """Return them in the order of their arrival, or else in the engine's own."""
        prompts = {prompt.request: prompt for prompt in started}
        for request in itertools.islice(waiting, MOST_WAITING):
            if request not in self._waiting:
                self._waiting[request] = self._look_up(request)
            prompts[request] = self._waiting[request]
        self._waiting = {request: prompt for request, prompt in self._waiting.items() if prompts.get(request) is prompt}
        self._arrivals = dict.fromkeys([*(request for request in self._arrivals if request in prompts), *prompts])
        return [prompts[request] for request in (self._arrivals if by_arrival else prompts)]

    def after_prefill(self, ran: Iterable[Hashable]) -> None:
        for request in (*ran, *itertools.islice(self._waiting, LOOKUPS_PER_STEP)):
            self._waiting.pop(request, None)

    def clear(self) -> None:
        self._arrivals, self._waiting = {}, {}
