"""What the processes of one `tidegate serve` share. The parent imports this, so it keeps to the standard library."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HURRY_SIGNAL = signal.SIGUSR1


def stop_signals() -> list[signal.Signals]:
    hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]  # as under nohup
    return [signal.SIGINT, signal.SIGTERM, *hang_up]


def program(name: str) -> list[str]:
    return [sys.executable, "-P", "-m", f"{__package__}.{name}"]


@dataclass(frozen=True)
class Family:
    folder: Path
    lifeline: int  # a pipe that closes when the parent ends
    news: int  # a pipe to the parent, which no disk can fail

    @classmethod
    def from_arguments(cls) -> tuple["Family", list[str]]:
        """With the program's own arguments."""
        return cls(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])), sys.argv[4:]

    def start(self, name: str, *arguments: str, **options: Any) -> "subprocess.Popen[bytes]":
        command = [*program(name), str(self.folder), str(self.lifeline), str(self.news), *arguments]
        return subprocess.Popen(command, pass_fds=[self.lifeline, self.news], **options)

    def await_parents_end(self) -> None:
        os.read(self.lifeline, 1)

    def tell(self, **facts: object) -> None:
        """The parent acts on these, and hands them to the next controller."""
        with contextlib.suppress(OSError):
            os.write(self.news, json.dumps(facts).encode() + b"\n")
