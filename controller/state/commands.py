"""What the operator asks of the supervisor, through the admin API or by a signal."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from tidegate.controller.config.changes import Change
from tidegate.controller.errors import Interrupted
from tidegate.controller.state.post_mortem import NodeLog
from tidegate.workers.spec import Layout, NodeRecord


class Workers(Protocol):
    """What the admin API and a post-mortem ask of the workers, from any thread."""

    layout: Layout

    def logs(self, lines: int, rank: int | None, after: Sequence[str]) -> list[NodeLog]: ...

    def records(self) -> dict[int, tuple[str, NodeRecord]]: ...


@dataclass(frozen=True)
class Wanted:
    """A config to apply."""

    text: str
    folder: str
    files: Mapping[str, bytes]
    dry_run: bool


@dataclass(frozen=True)
class Applied:
    changes: tuple[Change, ...]
    restarts: bool
    notes: tuple[str, ...]
    pauses: bool = False  # no replica serves meanwhile


class Commands:
    def __init__(self) -> None:
        self.stop = threading.Event()
        self.hurry = threading.Event()  # drop the running requests
        self.restart = threading.Event()
        self.cold = threading.Event()  # for that restart
        self.change = threading.Event()  # a new config waits for its trial
        self.stopped = threading.Event()  # the answer to `stop`
        self.report: Callable[[], bytes] | None = None
        self.workers: Workers | None = None  # both once there are workers
        self.apply: Callable[[Wanted], Applied] | None = None

    def check_stop(self) -> None:
        if self.stop.is_set():
            raise Interrupted

    def check_config(self) -> None:
        """Interrupt work that a stop or a new config makes pointless."""
        if self.stop.is_set() or self.change.is_set():
            raise Interrupted

    def check(self) -> None:
        """Interrupt work that a stop, a new config or a restart makes pointless."""
        self.check_config()
        if self.restart.is_set():
            raise Interrupted

    def ask_restart(self, is_cold: bool) -> None:
        if is_cold:
            self.cold.set()
        self.restart.set()

    def take_restart(self) -> bool:
        if asked := self.restart.is_set():
            self.restart.clear()
        return asked

    def take_cold(self) -> bool:
        if asked := self.cold.is_set():
            self.cold.clear()
        return asked
