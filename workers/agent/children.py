"""An agent's table of children, and the loop that applies each one's rule."""

import contextlib
import signal
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Protocol

from tidegate.workers.runtimes.guard import Guarded

TICK_S = 0.1


class Child(Protocol):
    def tend(self) -> None:
        """Apply the child's rule once. This is called at every tick."""

    def end(self) -> None:
        """End it for good."""


class RestartedChild(ABC):
    """A process that is started again whenever it ends or has a fault, for as long as it is wanted."""

    def __init__(self) -> None:
        self._process: Guarded | None = None
        self._start_at = 0.0

    def tend(self) -> None:
        if self._process is None:
            if self.is_wanted() and time.monotonic() >= self._start_at:
                self._process = self.start()
        elif ending := self._process.ending() or self.fault():
            self.kill()
            self._start_at = time.monotonic() + self.after_end(ending)

    def kill(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process = None

    @abstractmethod
    def is_wanted(self) -> bool: ...

    @abstractmethod
    def start(self) -> Guarded: ...

    @abstractmethod
    def fault(self) -> str | None:
        """Say why the running process must be replaced, if it must."""

    @abstractmethod
    def after_end(self, ending: str) -> float:
        """Take note of how the process has ended, and return the seconds until the next one may start."""


class StopSignals:
    """Counts how often the agent was asked to stop. The second time, running requests are dropped."""

    def __init__(self) -> None:
        self._count = 0
        for number in stop_signals():
            signal.signal(number, self._note)

    def count(self) -> int:
        return self._count

    def _note(self, *_: object) -> None:
        self._count += 1


def stop_signals() -> list[signal.Signals]:
    ignores_hang_up = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN  # as under nohup
    return [signal.SIGINT, signal.SIGTERM, *([] if ignores_hang_up else [signal.SIGHUP])]


def keep(children: Sequence[Child], exit_status: Callable[[], int | None]) -> int:
    """Tend the children until there is an exit status. Then end them, the last one first."""
    last_error = ""
    with contextlib.ExitStack() as stack:
        for child in children:
            stack.callback(child.end)
        while (status := exit_status()) is None:
            for child in children:
                try:
                    child.tend()
                except Exception as error:  # such as a fork with no memory; the engine would end with the agent
                    if repr(error) != last_error:
                        say(f"warning: the agent failed, and tries again: {error!r}")
                    last_error = repr(error)
            time.sleep(TICK_S)
    return status


def say(text: str) -> None:
    with contextlib.suppress(OSError, UnicodeError):  # a closed terminal or a full disk must not end the agent
        print(text, file=sys.stderr, flush=True)
