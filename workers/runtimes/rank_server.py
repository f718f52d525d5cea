"""The worker's end of the local socket: the latest word from each of its ranks."""

import contextlib
import dataclasses
import socket
import struct
import threading
import time
from collections.abc import Callable
from pathlib import Path

from tidegate.adapters.domain.steps import Measurement
from tidegate.adapters.memory.profile import highest
from tidegate.adapters.protocol.messages import (
    Activity,
    Failure,
    Heartbeat,
    Hello,
    IgnoredAborts,
    Learned,
    Message,
    Question,
    Sample,
    decode,
    encode,
)
from tidegate.workers.runtimes import reaper
from tidegate.workers.spec import Trouble, WorkerView

EXIT_LOOK_S = 0.002


class RankServer:
    def __init__(self, path: Path, ranks: range) -> None:
        self._ranks = ranks
        self._changed = threading.Condition()
        self._links: dict[int, socket.socket] = {}
        self._questions: dict[int, Question] = {}
        self._samples: dict[int, tuple[Sample, float]] = {}
        self._hellos: dict[int, Hello] = {}  # by pid as this process sees it, which a container may not
        self._learned: dict[int, Learned] = {}
        self._alive_at: dict[str, float] = {}  # when each process that is no rank was last seen to make progress
        self._activities: dict[int, tuple[Activity, float]] = {}
        self._ignored_aborts_s = 0.0
        self._troubles: list[Trouble] = []
        self._closed_links: set[int] = set()  # by rank
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(path))
        self._listener.listen(4096)
        threading.Thread(target=self._accept, name="rank-server", daemon=True).start()

    def await_questions(self, timeout_s: float) -> None:
        self._wait(lambda: len(self._questions) == len(self._ranks), timeout_s)

    def await_knobs(self, version: int, timeout_s: float) -> None:
        def applied() -> bool:
            return sum(sample.knobs.version >= version for sample, _ in self._samples.values()) == len(self._ranks)

        self._wait(applied, timeout_s)

    def await_end(self, timeout_s: float) -> bool:
        """Tell whether the ranks are known to be gone, and any child that one has forked, which would have its link."""
        deadline = time.monotonic() + timeout_s
        with self._changed:
            if not self._changed.wait_for(lambda: self._closed_links >= set(self._ranks), timeout_s):
                return False
        pids = self.pids()
        while any(map(reaper.is_alive, pids.values())):  # the driver lets go of a process only at its very end
            if time.monotonic() > deadline:
                return False
            time.sleep(EXIT_LOOK_S)
        return len(pids) == len(self._ranks)

    def view(self, serving: bool) -> WorkerView:
        with self._changed:
            samples = {rank: (sample, time.monotonic() - at) for rank, (sample, at) in self._samples.items()}
            stuck_s = {process: time.monotonic() - at for process, at in list(self._alive_at.items())}
            activities = tuple((activity, time.monotonic() - at) for activity, at in list(self._activities.values()))
            return WorkerView(
                dict(self._questions),
                samples,
                tuple(self._troubles),
                serving,
                stuck_s=stuck_s,
                activities=activities,
                ignored_aborts_s=self._ignored_aborts_s,
            )

    def pids(self) -> dict[int, int]:
        """Return the ranks' process ids, by rank."""
        return {hello.rank: pid for pid, hello in list(self._hellos.items()) if pid}

    def steps(self) -> tuple[Measurement, ...]:
        return highest(*(log.steps for log in list(self._learned.values())))

    def shown_pids(self) -> dict[int, int]:
        """Return the same, with a rank's own word where this process cannot see it."""
        return {hello.rank: hello.pid for hello in list(self._hellos.values())}

    def check_ranks(self) -> None:
        """Report the ranks that have died. A child that one has forked may keep its link open."""
        for pid, hello in list(self._hellos.items()):
            if pid and not reaper.is_alive(pid):
                self._report_end(hello)

    def answer(self, message: Message) -> None:
        with self._changed:
            for rank in self._questions:
                with contextlib.suppress(OSError):  # its reader reports a rank that is gone
                    self._links[rank].sendall(encode(message))
            self._questions.clear()

    def report(self, failure: Failure) -> None:
        """Keeps the first failure of each rank: the later ones follow from it."""
        with self._changed:
            if all(trouble.failure.rank != failure.rank for trouble in self._troubles):
                self._troubles.append(Trouble(time.time(), failure))
                self._changed.notify_all()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _wait(self, done: Callable[[], bool], timeout_s: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._troubles or done(), timeout_s)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                link, _ = self._listener.accept()
                threading.Thread(target=self._listen, args=(link,), name="rank-link", daemon=True).start()

    def _listen(self, link: socket.socket) -> None:
        hello: Hello | None = None
        with link, link.makefile("rb") as lines, contextlib.suppress(OSError, ValueError):  # killed in mid-line
            for message in map(decode, lines):
                if isinstance(message, Hello):
                    (pid, _, _) = struct.unpack("3i", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
                    if reaper.started_ticks(pid) is None:  # /proc may hide another user's processes
                        pid = 0
                    message = hello = dataclasses.replace(message, pid=pid or message.pid)
                    self._hellos[pid] = hello
                if isinstance(message, Failure):
                    self.report(message)
                elif isinstance(message, Heartbeat):
                    self._alive_at[message.process] = time.monotonic() - message.busy_s
                elif isinstance(message, IgnoredAborts):
                    self._ignored_aborts_s = max(self._ignored_aborts_s, message.decoding_s)
                elif isinstance(message, Activity):
                    self._activities[message.rank] = (message, time.monotonic())
                elif hello is not None:
                    self._record(hello.rank, link, message)
        if hello is not None:
            self._report_end(hello)
            with self._changed:
                self._closed_links.add(hello.rank)
                self._changed.notify_all()

    def _report_end(self, hello: Hello) -> None:
        self.report(Failure(hello.rank, f"its process (pid {hello.pid}) ended"))

    def _record(self, rank: int, link: socket.socket, message: Message) -> None:
        with self._changed:
            if rank not in self._ranks:
                self.report(Failure(None, f"the engine started rank {rank}, which is not one of this worker's"))
            elif isinstance(message, Sample):
                self._samples[rank] = (message, time.monotonic())
            elif isinstance(message, Learned):
                self._learned[rank] = message
            elif isinstance(message, Question):
                self._links[rank] = link
                self._questions[rank] = message
            self._changed.notify_all()
