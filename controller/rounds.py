"""The rounds of a boot: wait until every rank has asked, under one deadline, and answer all at once."""

import time
from collections.abc import Callable
from typing import TypeVar

from tidegate.adapters.messages import Barrier, Message, Proceed, Question
from tidegate.controller.deployment import Deployment
from tidegate.controller.errors import EngineFailure
from tidegate.controller.group import Group
from tidegate.workers.spec import WorkerView

POLL_S = 0.25
PROGRESS_EVERY_S = 20

Asked = TypeVar("Asked", bound=Question)


class Rounds:
    def __init__(self, deployment: Deployment, group: Group) -> None:
        self._deployment = deployment
        self._config = deployment.config
        self._group = group
        self._started = self._reported = time.monotonic()

    def enter(self, phase: str) -> None:
        self._deployment.booting(phase)
        self._reported = time.monotonic()

    def gather(self, kind: type[Asked], unless: type[Question] | None = None) -> dict[int, Asked]:
        """Lets the ranks through any barriers on the way. Empty if they all ask the other kind, which stays open."""
        while True:
            asked = {
                rank: question for view in self.until(self._all_asked) for rank, question in view.questions.items()
            }
            if not all(isinstance(question, Barrier) for question in asked.values()):
                break
            self.answer(Proceed())
        if unless and all(isinstance(question, unless) for question in asked.values()):
            return {}
        wanted = {rank: question for rank, question in sorted(asked.items()) if isinstance(question, kind)}
        if astray := sorted(set(asked) - set(wanted)):
            sent = type(asked[astray[0]]).__name__
            raise EngineFailure(f"rank {astray[0]} is out of step: it sent {sent}, not {kind.__name__}")
        return wanted

    def answer(self, message: Message) -> None:
        self._group.answer(message)

    def until(self, done: Callable[[list[WorkerView]], bool]) -> list[WorkerView]:
        while True:
            self._deployment.check_stop()
            views = self._group.check(self._deployment.record, POLL_S)
            phase, now = self._deployment.detail, time.monotonic()
            if now - self._reported > PROGRESS_EVERY_S:
                self._reported = now
                self._deployment.events.add("progress", f"still {phase}, {now - self._started:.0f} s into the boot")
            if done(views):
                return views
            if now - self._started > self._config.boot_timeout_s:
                silent = self._silent_ranks(views) or [0]
                worker = next(index for index in range(len(views)) if silent[0] in self._config.layout.ranks_of(index))
                raise EngineFailure(
                    f"boot_timeout_s ({self._config.boot_timeout_s:g}) ran out while {phase}; waiting for rank "
                    f"{', '.join(map(str, silent))}\n{self._group.last_output(worker)}"
                )

    def _all_asked(self, views: list[WorkerView]) -> bool:
        if views[0].serving:
            raise EngineFailure("the engine came up without Tidegate's adapters; does `python:` ignore PYTHONPATH?")
        return not self._silent_ranks(views)

    def _silent_ranks(self, views: list[WorkerView]) -> list[int]:
        return sorted(set(range(self._config.parallel.tp)).difference(*(view.questions for view in views)))
