"""What the operator asks of the supervisor, through the admin API or by a signal."""

import threading
from collections.abc import Callable

from tidegate.controller.errors import Interrupted

ReadLogs = Callable[[int, int | None], dict[int, list[str]]]  # from the lines and the rank to the output by worker


class Commands:
    def __init__(self) -> None:
        self.stop = threading.Event()
        self.hurry = threading.Event()  # drop the running requests
        self.restart = threading.Event()
        self.stopped = threading.Event()  # the answer to `stop`
        self.read_logs: ReadLogs | None = None  # once there are workers

    def check_stop(self) -> None:
        if self.stop.is_set():
            raise Interrupted

    def check(self) -> None:
        """For work that a restart makes pointless too."""
        if self.stop.is_set() or self.restart.is_set():
            raise Interrupted

    def take_restart(self) -> bool:
        if asked := self.restart.is_set():
            self.restart.clear()
        return asked
