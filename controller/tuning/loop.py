"""The tuning loop: the one thread that changes a generation's knobs. It never waits for the engine."""

import functools
import queue
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol

from tidegate.adapters.domain.steps import Measurement
from tidegate.adapters.protocol.messages import Knobs, Sample
from tidegate.controller.errors import EngineFailure, NotReady, Refusal, TidegateError
from tidegate.controller.state.board import Board
from tidegate.controller.tuning.cache_control import States
from tidegate.controller.tuning.control import KnobControl
from tidegate.controller.tuning.knobs import KV_TOKENS
from tidegate.controller.tuning.learning import Learning
from tidegate.controller.tuning.rule import Readings
from tidegate.workers.spec import WorkerView

APPLY_TIMEOUT_S = 120  # knobs wait for the running step, and a long chunk on a CPU is slow
TICK_S = 0.25  # as often as the ranks report
MAX_DELIVERIES = 4  # at once; each takes a thread of the first worker
_PENDING = "the change stands and is sent again"


class Workers(Protocol):
    generation: int

    def deliver(self, knobs: Knobs, timeout_s: float) -> list[WorkerView]: ...
    def steps(self) -> tuple[Measurement, ...] | None: ...
    def renew_hold(self) -> None: ...


@dataclass(frozen=True)
class KnobChange:
    knobs: Knobs | None  # None while no engine serves
    pinned: tuple[str, ...]
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Waiter:
    answer: "Future[KnobChange]"
    change: KnobChange
    version: int
    deadline: float
    resizes: bool


def _in_a_thread(work: Callable[[], None]) -> None:
    threading.Thread(target=work, name="tuning", daemon=True).start()


class TuningLoop:
    def __init__(
        self,
        board: Board,
        workers: Workers,
        learning: Learning,
        control: KnobControl,
        spawn: Callable[[Callable[[], None]], None] = _in_a_thread,
    ) -> None:
        self._board, self._workers, self._learning, self._spawn = board, workers, learning, spawn
        self.control = control
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._admitting = threading.Lock()
        self._closed = False
        self._waiters: list[_Waiter] = []
        self._in_flight: set[int] = set()  # versions
        self._sent_version = self._complained_of = 0
        self._last_error = ""
        self._post()

    def start(self, read: Callable[[], Readings]) -> None:
        self._spawn(functools.partial(self._run, read))

    def submit(self, pin: Mapping[str, float], unpin: Sequence[str]) -> "Future[KnobChange]":
        """Ask for a change, from any thread. The answer comes once every rank has applied the change."""
        with self._admitting:
            if self._closed or self._board.snapshot.state != "ready":
                raise NotReady("knobs can be pinned only while it serves")
            answer: Future[KnobChange] = Future()
            self._inbox.put(functools.partial(self._pin, pin, unpin, answer))
        return answer

    def close(self) -> None:
        """End the loop, from any thread, since this generation is over."""
        with self._admitting:
            self._closed = True
            self._inbox.put(lambda: None)

    def resume(self, readings: Readings) -> None:
        """Take over running ranks. Call this before `start`."""
        if self._board.snapshot.identity.model_name and (caches := self._caches()):  # it has what it was granted
            self.control.grant(min(state.wanted_tokens for state in caches.values()))
        self.control.resume(readings, max(self._versions().values()), self._caches())
        self._post()

    def wake(self, sleeping_version: int) -> Knobs:
        """Return the knobs that sleeping ranks are to wake with. Call this before `start`."""
        self.control.wake(sleeping_version, self._board.snapshot.shares_memory)
        self._post()
        return self.control.knobs

    def tick(self, readings: Readings, now: float) -> None:
        """Take one step of the tuner, renew a hold, and send again whatever some rank has not applied yet."""
        if self.control.knobs.hold:
            self._workers.renew_hold()
        if plan := self._learning.news(self._board.snapshot.samples(), self._workers.steps):
            self.control.follow(plan)
        if granted_tokens := self._board.snapshot.granted_tokens:
            self.control.grant(granted_tokens)
        self.control.make_room(self._board.snapshot.room)
        self.control.tick(readings, now, max(self._versions().values(), default=0), self._caches())
        self._sent_version = 0
        self.work_off()

    def work_off(self) -> None:
        """Handle all that has come in."""
        self._settle()
        while not self._inbox.empty():
            self._inbox.get()()
            self._settle()

    def _run(self, read: Callable[[], Readings]) -> None:
        due = time.monotonic() + TICK_S
        while not (self._closed and self._inbox.empty()):
            try:
                if (left_s := due - time.monotonic()) <= 0 and not self._closed:
                    due = time.monotonic() + TICK_S
                    self.tick(read(), time.monotonic())
                else:
                    self._inbox.get(timeout=max(0, left_s))()
                    self._settle()
            except queue.Empty:
                pass
            except Exception as error:  # or tuning would end without a word
                if repr(error) != self._last_error:
                    self._board.events.add("warning", f"the tuner failed, and tries again: {error!r}")
                self._last_error = repr(error)
        self._fail(lambda _: True, "the engine is restarting; the pins stand, and the next launch takes them")

    def _pin(self, pin: Mapping[str, float], unpin: Sequence[str], answer: "Future[KnobChange]") -> None:
        try:
            warnings = self.control.pin(pin, unpin)
        except Exception as error:
            answer.set_exception(error)
            return
        change = KnobChange(knobs := self.control.knobs, tuple(sorted(self.control.pins)), warnings)
        if KV_TOKENS in (*pin, *unpin):
            self._fail(lambda waiter: waiter.resizes, "another size has been set before this one was reached")
        deadline = time.monotonic() + APPLY_TIMEOUT_S
        self._waiters.append(_Waiter(answer, change, knobs.version, deadline, KV_TOKENS in pin))

    def _settle(self) -> None:
        samples = self._samples()
        refusal = self.control.refusal(samples) if samples and not self._closed else ""
        self._post()
        self._fail(lambda waiter: waiter.resizes and bool(refusal), refusal, Refusal)
        if self._closed or not samples:
            return
        applied_version = min(sample.knobs.version for sample in samples.values())
        resized = self.control.is_resized(samples)
        for waiter in list(self._waiters):
            if waiter.version <= applied_version and (resized or not waiter.resizes):
                self._waiters.remove(waiter)
                waiter.answer.set_result(waiter.change)
        knobs, now = self.control.knobs, time.monotonic()
        if behind := [rank for rank, sample in samples.items() if sample.knobs.version < knobs.version]:
            delay = f"rank {', '.join(map(str, behind))} has not applied the knobs; {_PENDING}"
        elif resized:
            return
        else:  # the knobs also wake a scheduler that has gone idle
            delay = "running requests still use what the KV cache is to give up; the change stands, and waits for them"
        self._fail(lambda waiter: now > waiter.deadline, delay)
        if knobs.version not in (self._sent_version, *self._in_flight) and len(self._in_flight) < MAX_DELIVERIES:
            self._in_flight.add(knobs.version)
            self._sent_version = knobs.version
            self._spawn(functools.partial(self._deliver, knobs))

    def _deliver(self, knobs: Knobs) -> None:
        """Send the knobs to the ranks. This blocks, and so runs in a thread of its own."""
        problem = ""
        try:
            self._board.record(self._workers.deliver(knobs, APPLY_TIMEOUT_S))
        except TidegateError as error:
            problem = f"{error}; {_PENDING}"
        finally:
            self._inbox.put(functools.partial(self._delivered, knobs.version, problem))

    def _delivered(self, version: int, problem: str) -> None:
        self._in_flight.discard(version)
        if problem and not self._closed and min(self._versions().values(), default=version) < version:
            self._fail(lambda waiter: waiter.version == version, problem)
            if self._complained_of != version:
                self._complained_of = version
                self._board.events.add("warning", problem)

    def _fail(self, chosen: Callable[[_Waiter], bool], reason: str, kind: type[TidegateError] = EngineFailure) -> None:
        for waiter in [*filter(chosen, self._waiters)]:
            self._waiters.remove(waiter)
            waiter.answer.set_exception(kind("; ".join([reason, *waiter.change.warnings])))

    def _versions(self) -> dict[int, int]:
        """Return the version of the knobs that each rank has."""
        return {rank: sample.knobs.version for rank, sample in self._samples().items()}

    def _caches(self) -> States:
        return {rank: sample.cache for rank, sample in self._samples().items() if sample.cache}

    def _samples(self) -> dict[int, Sample]:
        return {rank: sample for rank, (sample, _) in self._board.snapshot.telemetry.reports.items()}

    def _post(self) -> None:
        self._board.post_tuning(self._workers.generation, self.control.view(self._learning.budget))
