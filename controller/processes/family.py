"""What an agent shares with its controllers. The agent imports this, so it keeps to the standard library."""

import contextlib
import json
import os
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

HURRY_SIGNAL = signal.SIGUSR1
RAY_IS_UP = "ray-is-up"  # a file in the folder, while the agent's Ray takes connections


def program(name: str) -> list[str]:
    return [sys.executable, "-P", "-m", f"{__package__}.{name}"]


def is_embedded() -> bool:
    """Return whether `serve` is to start a Ray that stays on this machine."""
    return os.environ.get("RAY_ADDRESS", "local") in ("", "local")  # a Ray job sets it too


@dataclass(frozen=True)
class Family:
    folder: Path
    news: int  # a pipe to the agent, which no disk can fail

    def tell(self, **facts: object) -> None:
        """Send facts to the agent, which acts on them and hands them to the next controller."""
        with contextlib.suppress(OSError):
            os.write(self.news, json.dumps(facts).encode() + b"\n")
