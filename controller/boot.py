"""The controller's side of a boot, from started workers to a serving engine."""

import time
from collections.abc import Callable, Mapping
from typing import TypeVar

from tidegate.adapters.messages import Agreement, Allowance, Confirmation, Hello, Loaded, Offer, Proceed, Question
from tidegate.controller import stacks
from tidegate.controller.budget import Budget, Wishes, agree, shares
from tidegate.controller.deployment import Deployment
from tidegate.controller.errors import EngineFailure, Refusal
from tidegate.controller.group import Group
from tidegate.controller.knobs import knob_ranges
from tidegate.controller.steering import Steering
from tidegate.controller.tuner import SMALLEST_TOKENS, Scale
from tidegate.controller.units import show_bytes
from tidegate.workers.spec import WorkerView

POLL_S = 0.25
PROGRESS_EVERY_S = 20

Asked = TypeVar("Asked", bound=Question)


class Boot:
    def __init__(self, deployment: Deployment, group: Group, device: str, check_stop: Callable[[], None]) -> None:
        self._deployment = deployment
        self._config = config = deployment.config
        self._group = group
        self._check_stop = check_stop
        self._wishes = Wishes(config.memory.floor, config.memory.kv, config.max_context_tokens, device == "cpu")
        self._started = time.monotonic()

    def run(self) -> Steering:
        self._check_adapters()
        self._await_weights()
        budget = self._agree()
        steering = self._confirm(budget)
        self._phase("warming up")
        self._until(lambda views: views[0].serving and len(self._deployment.samples()) == self._config.parallel.tp)
        return steering

    def _check_adapters(self) -> None:
        self._phase(f"starting {self._config.engine} and loading the adapters")
        hellos = self._deployment.hellos = self._gather(Hello)
        stacks.require_alike(hellos, self._config.engine)
        names, version = ", ".join(stacks.adapter_names(hellos[0])), hellos[0].engine_version
        self._deployment.events.add("adapters", f"every rank of {self._config.engine} {version} applied {names}")
        self._group.answer(Proceed())

    def _await_weights(self) -> None:
        self._phase("loading the weights")
        readings = {rank: loaded.reading for rank, loaded in self._gather(Loaded).items()}
        rank, share = min(shares(readings, self._wishes.floor_bytes).items(), key=lambda item: item[1].free_bytes)
        if share.free_bytes <= 0:
            raise Refusal(
                f"with the weights loaded, rank {rank} is {show_bytes(-share.free_bytes)} past its floor: of "
                f"{show_bytes(share.total_bytes)}, it holds {show_bytes(readings[rank].reserved_bytes)}, others hold "
                f"{show_bytes(share.non_torch_bytes)}, and memory.floor keeps {show_bytes(share.floor_bytes)} free"
            )
        self._group.answer(Allowance(share.free_bytes))

    def _agree(self) -> Budget:
        self._phase("agreeing on the KV cache")
        budget = self._deployment.budget = agree(self._gather(Offer), self._wishes)
        self._deployment.events.add("budget", f"a KV cache of {budget.kv_tokens:,} tokens: {budget.reason}")
        self._group.answer(Agreement(budget.kv_tokens, budget.context_tokens))
        return budget

    def _confirm(self, budget: Budget) -> Steering:
        self._phase("allocating the KV cache")
        confirmations = self._gather(Confirmation)
        for rank, confirmed in confirmations.items():
            if confirmed.kv_tokens != budget.kv_tokens:
                raise EngineFailure(
                    f"rank {rank} allocated {confirmed.kv_tokens:,} KV tokens, not the agreed {budget.kv_tokens:,}"
                )
        self._deployment.kv_tokens = {rank: confirmed.kv_tokens for rank, confirmed in confirmations.items()}
        steering = self._steering(confirmations)
        self._group.answer(steering.knobs)
        return steering

    def _steering(self, confirmations: Mapping[int, Confirmation]) -> Steering:
        ranks, smallest = confirmations.values(), self._config.prefill.min_chunk_tokens
        ranges = knob_ranges(
            min(rank.max_chunk_tokens for rank in ranks),
            smallest,
            max(rank.chunk_alignment_tokens for rank in ranks),
            min(rank.reading.limit_bytes or rank.reading.total_bytes for rank in ranks),
        )
        idle_bytes = min(rank.reading.usable_bytes for rank in ranks)
        scale = Scale(ranges["chunk_tokens"], smallest or SMALLEST_TOKENS, len(ranks), idle_bytes)
        return Steering(self._deployment, self._group, ranges, scale)

    def _phase(self, detail: str) -> None:
        self._deployment.enter("starting", detail)

    def _gather(self, kind: type[Asked]) -> dict[int, Asked]:
        def complete(views: list[WorkerView]) -> bool:
            if views[0].serving:
                raise EngineFailure("the engine came up without Tidegate's adapters; does `python:` ignore PYTHONPATH?")
            return not self._silent_ranks(views)

        asked = {}
        for view in self._until(complete):
            for rank, question in view.questions.items():
                if not isinstance(question, kind):
                    raise EngineFailure(
                        f"rank {rank} is out of step: it sent {type(question).__name__}, not {kind.__name__}"
                    )
                asked[rank] = question
        return asked

    def _silent_ranks(self, views: list[WorkerView]) -> list[int]:
        return sorted(set(range(self._config.parallel.tp)).difference(*(view.questions for view in views)))

    def _until(self, done: Callable[[list[WorkerView]], bool]) -> list[WorkerView]:
        phase, reported = self._deployment.detail, time.monotonic()
        while True:
            self._check_stop()
            views = self._group.observe(POLL_S)
            self._deployment.record(views)
            self._group.raise_on_trouble(views)
            if done(views):
                return views
            now = time.monotonic()
            if now - self._started > self._config.boot_timeout_s:
                silent = self._silent_ranks(views)
                worker = next(
                    index
                    for index, view in enumerate(views)
                    if len(view.questions) < self._config.parallel.tp // len(views)
                )
                raise EngineFailure(
                    f"boot_timeout_s ({self._config.boot_timeout_s:g}) ran out while {phase}; waiting for rank "
                    f"{', '.join(map(str, silent))}\n{self._group.last_output(worker)}"
                )
            if now - reported > PROGRESS_EVERY_S:
                reported = now
                self._deployment.events.add("progress", f"still {phase}, {now - self._started:.0f} s into the boot")
