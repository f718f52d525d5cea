"""Look at a serving engine: through its workers, and past them if they are silent."""

import dataclasses
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tidegate.adapters.protocol.messages import NanCounts
from tidegate.controller.cluster.group import SILENT_S, Group, Poll
from tidegate.controller.config.units import show_bytes
from tidegate.controller.errors import Lost, Stalled
from tidegate.controller.replica import clocks, leaks, progress, stalls
from tidegate.controller.replica.actions import Done, Leaking, Silent
from tidegate.controller.state.board import Board
from tidegate.workers.spec import WorkerView

WATCH_EVERY_S = 0.25
ASK_EVERY_S = 3
_KEPT = "the engine is left running for as long as its endpoint answers"


@dataclass(frozen=True)
class Timeouts:
    stall_s: float
    boot_s: float  # also for a step that compiles


class Watcher:
    """`ask_engine` goes to its endpoint, with no worker in between. `on_views` gets those of a sound engine."""

    def __init__(
        self,
        board: Board,
        group: Group,
        timeouts: Callable[[], Timeouts],
        ask_engine: Callable[[], bool | None],
        on_views: Callable[[Mapping[int, WorkerView]], None],
    ) -> None:
        self._board = board
        self._group = group
        self._timeouts = timeouts
        self._ask_engine = ask_engine
        self._on_views = on_views
        self._watch = stalls.Watch(time.monotonic())
        self._progress = progress.Watch()
        self._leaks, self._clocks = leaks.Watch(time.monotonic()), clocks.Clocks(time.monotonic())
        self._asked_at = -math.inf
        self._answers: bool | None = None
        self._nans = NanCounts()

    def await_all(self) -> Done | Silent:
        """Look at the workers, and return `Done` once every one has given a view."""
        poll = self._group.check(self._board.record, 0)
        outcome = self._silence(self._describe(poll))
        return Silent("a worker is late", None) if poll.silent and isinstance(outcome, Done) else outcome

    def look(self) -> Done | Leaking | Silent:
        """Look at the workers once, and raise if the engine has failed or is stuck."""
        poll = self._group.check(self._board.record, WATCH_EVERY_S)
        silent = self._describe(poll)
        self._note_clocks(poll)
        self._note_nans()
        if silent.keys() & self._group.layout.leading_nodes:  # no question can reach the ranks
            self._watch = stalls.Watch(time.monotonic())
        elif len(silent) == len(poll.silent):
            self._judge(poll, silent)
        if not poll.silent:
            self._require_progress()
            self._require_aborts(poll)
            self._on_views(poll.views)
        if not poll.silent and (leaking := self._leaking(poll)):
            return leaking
        return self._silence(silent)

    def _judge(self, poll: Poll, silent: dict[int, str]) -> None:
        snapshot = self._board.snapshot
        group = self._group
        now = time.monotonic()
        samples = {
            rank: sample for rank, sample in snapshot.samples().items() if group.layout.node_rank_of(rank) in poll.views
        }
        stuck_s = {name: seconds for view in poll.views.values() for name, seconds in view.stuck_s.items()}
        timeouts = self._timeouts()
        compiling = snapshot.telemetry.compiling
        verdict = stalls.judge(self._watch, now, samples, timeouts.stall_s, compiling, timeouts.boot_s, stuck_s)
        if isinstance(verdict, stalls.Watch):
            self._watch = verdict
            if verdict.ask_now and snapshot.tuning:
                group.nudge(snapshot.tuning.knobs, timeouts.stall_s / 4)
        elif verdict.unanswered and group.nudge_failed_in_worker():
            self._watch = stalls.Watch(now)
        else:
            who = "" if verdict.rank is None else f"rank {verdict.rank} on {snapshot.node_of(verdict.rank)}: "
            if silent:
                raise Lost(", and ".join([*silent.values(), who + verdict.reason]))
            raise Stalled(who + verdict.reason)

    def _require_progress(self) -> None:
        snapshot = self._board.snapshot
        verdict = progress.judge(
            self._progress,
            time.monotonic(),
            snapshot.activities(),
            [sample for sample, _ in snapshot.samples().values()],
            snapshot.engine.context_tokens,
            self._timeouts().stall_s,
            bool(snapshot.telemetry.compiling),
        )
        if isinstance(verdict, str):
            raise Stalled(verdict)
        self._progress = verdict

    def _require_aborts(self, poll: Poll) -> None:
        ignored_s = max((view.ignored_aborts_s for view in poll.views.values()), default=0)
        if reason := progress.judge_aborts(ignored_s, self._timeouts().stall_s):
            raise Stalled(reason)

    def _leaking(self, poll: Poll) -> Leaking | None:
        snapshot, untouched_bytes = self._board.snapshot, 0
        if snapshot.history.device == "cpu" and (budget := snapshot.budget):
            untouched_bytes = max(rank.kv_bytes * budget.kv_tokens // max(1, rank.kv_tokens) for rank in budget.ranks)
        verdict = leaks.judge(
            self._leaks, time.monotonic(), poll.views.values(), untouched_bytes, snapshot.room.used_bytes
        )
        if isinstance(verdict, leaks.Watch):
            self._leaks = verdict
            return None
        place = f"beside rank {verdict.rank} ({snapshot.node_of(verdict.rank)})"
        return Leaking(f"the engine has leaked {show_bytes(verdict.size_bytes)} {place}, which keeps prefills held")

    def _note_clocks(self, poll: Poll) -> None:
        board, before = self._board, self._board.snapshot.slow_gpus
        gpus = {rank: gpu for view in poll.views.values() for rank, gpu in view.gpus.items()}
        self._clocks = clocks.judge(self._clocks, time.monotonic(), gpus)

        def name(rank: int) -> str:
            return f"the GPU of rank {rank} on {board.snapshot.node_of(rank)}"

        slow_gpus = {rank: f"{name(rank)} {fault}" for rank, fault in sorted(self._clocks.slow_gpus.items())}
        for rank in slow_gpus.keys() - before.keys():
            board.events.add("warning", slow_gpus[rank])
        for rank in before.keys() - slow_gpus.keys():
            board.events.add("workers", f"{name(rank)} runs at speed again")
        if slow_gpus != before:
            board.post(slow_gpus=slow_gpus)

    def _note_nans(self) -> None:
        """Ranks that share a scheduler count the same faults, so this goes by the highest counts."""
        counts = [self._nans, *(sample.nans for sample, _ in self._board.snapshot.samples().values())]
        before, self._nans = self._nans, NanCounts(*map(max, zip(*map(dataclasses.astuple, counts), strict=True)))
        remedies = []
        if self._nans.recomputes > before.recomputes:
            remedies.append("their requests are computed anew")
        if self._nans.flushes > before.flushes:
            remedies.append("they came back, so the whole cache is flushed")
        if failed := self._nans.failed_requests - before.failed_requests:
            remedies.append(f"nothing has helped, so requests got an error: {failed}")
        if remedies:
            self._board.events.add("nan", f"NaN logits were kept from the clients; {'; '.join(remedies)}")

    def _describe(self, poll: Poll) -> dict[int, str]:
        return {index: text.splitlines()[0] for index, text in self._group.describe_silent(poll, SILENT_S).items()}

    def _silence(self, silent: dict[int, str]) -> Done | Silent:
        board = self._board
        description = board.events.scrub("; ".join(silent.values()))
        if description != board.snapshot.silence:
            board.post(silence=description)
            if description:
                board.events.add("warning", f"{description}; {_KEPT}")
            else:
                board.events.add("workers", "all workers answer again")
        if not silent:
            return Done()
        if time.monotonic() - self._asked_at > ASK_EVERY_S:
            self._answers = self._ask_engine()
            self._asked_at = time.monotonic()
        return Silent(description, self._answers)
