"""The barrier between a boot's phases: wait until every rank has asked, under one deadline, and answer all at once."""

import time
from collections.abc import Callable, Mapping
from typing import TypeVar

from tidegate.adapters.protocol.messages import Barrier, Message, Proceed, Question
from tidegate.controller.budget import neighbours
from tidegate.controller.cluster.group import Group, Poll
from tidegate.controller.errors import EngineFailure, Lost
from tidegate.controller.state.board import Board
from tidegate.workers.spec import WorkerView

POLL_S = 0.25
PROGRESS_EVERY_S = 20

Asked = TypeVar("Asked", bound=Question)
Views = Mapping[int, WorkerView]  # by worker


class BootBarrier:
    """`check_commands` raises if the boot is no longer wanted."""

    def __init__(
        self,
        board: Board,
        group: Group,
        timeout_s: float,
        check_commands: Callable[[], None],
        key: str = "boot_timeout_s",
    ) -> None:
        self._key = key  # of the timeout, in the config
        self._board, self._group, self._timeout_s, self._check_commands = board, group, timeout_s, check_commands
        self._started = self._reported = time.monotonic()

    def enter(self, phase: str, detail: str) -> None:
        self._board.booting(detail, phase)
        self._reported = time.monotonic()

    def gather(self, kind: type[Asked], unless: type[Question] | None = None) -> dict[int, Asked]:
        """Wait for that question, and let the ranks through any barriers on the way.

        Return nothing if they all ask the other kind, which then stays open.
        """
        while True:
            views = self.until(self._all_asked).values()
            asked = {rank: question for view in views for rank, question in view.questions.items()}
            if not all(isinstance(question, Barrier) for question in asked.values()):
                break
            self.answer(Proceed())
        if unless and all(isinstance(question, unless) for question in asked.values()):
            return {}
        wanted = {rank: question for rank, question in sorted(asked.items()) if isinstance(question, kind)}
        if astray := sorted(set(asked) - set(wanted)):
            sent = type(asked[astray[0]]).__name__
            raise EngineFailure(f"rank {astray[0]} is out of step: it sent {sent}, not {kind.__name__}")
        return neighbours.without_promised(wanted, self._board.snapshot.promised_bytes)

    def pause(self, is_over: Callable[[], bool], on_views: Callable[[Views], None] = lambda views: None) -> None:
        """Leave the ranks at their question. That time does not count towards the boot's deadline."""
        paused_at = time.monotonic()
        while not is_over():
            self._check_commands()
            on_views(self._group.check(self._board.record, 0).views)
            time.sleep(POLL_S / 2)
        self._started += time.monotonic() - paused_at
        self._reported = time.monotonic()

    def answer(self, message: Message) -> None:
        self._group.answer(message)

    def until(self, done: Callable[[Views], bool], knobs_version: int | None = None) -> Views:
        """Each worker's view is the latest that it has given since this call."""
        views: dict[int, WorkerView] = {}
        while True:
            self._check_commands()
            poll = self._group.check(self._board.record, POLL_S, knobs_version)
            views |= poll.views
            phase, now = self._board.snapshot.detail, time.monotonic()
            if now - self._reported > PROGRESS_EVERY_S:
                self._reported = now
                silent = "".join(f"; {worker}" for worker in self._silent_workers(poll))
                self._board.events.add("progress", f"still {phase}, {now - self._started:.0f} s into the boot{silent}")
            # An open call could come back after the answer, with a question that is over.
            if not poll.silent and done(views):
                return views
            if now - self._started > self._timeout_s:
                raise self._timed_out(phase, poll, views)

    def _timed_out(self, phase: str, poll: Poll, views: Views) -> EngineFailure:
        message = f"{self._key} ({self._timeout_s:g}) ran out while {phase}"
        if workers := self._silent_workers(poll):
            return Lost(f"{message}; {workers[0]}")
        ranks = self._silent_ranks(views) or [0]
        _, output = self._group.last_output(self._group.layout.node_rank_of(ranks[0]))
        return EngineFailure(f"{message}; waiting for rank {', '.join(map(str, ranks))}\n{output}")

    def _silent_workers(self, poll: Poll) -> list[str]:
        return list(self._group.describe_silent(poll, PROGRESS_EVERY_S).values())

    def _all_asked(self, views: Views) -> bool:
        if views[0].serving:
            raise EngineFailure(
                "the endpoint answers before the ranks have booted: another server has taken the port of `listen`, "
                "or the engine came up without Tidegate's adapters, as when `python:` ignores PYTHONPATH"
            )
        return not self._silent_ranks(views)

    def _silent_ranks(self, views: Views) -> list[int]:
        ranks = set(range(self._group.layout.world_size))
        return sorted(ranks.difference(*(view.questions for view in views.values())))
