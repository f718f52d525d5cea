"""A rank's last prefill steps, in a file that outlives it. A step that kills the rank ends before any sample of it."""

import contextlib
import os
import struct
from pathlib import Path
from typing import NamedTuple

KEPT_STEPS = 8
_RECORD = struct.Struct("d4q")


class Step(NamedTuple):
    """A prefill step, with the rank's memory as it began."""

    time: float
    chunk_tokens: int
    prefix_tokens: int  # summed over its requests
    headroom_bytes: int
    reserved_bytes: int


class Recorder:
    def __init__(self, path: str) -> None:
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
        self._count = 0

    def record(self, step: Step) -> None:
        with contextlib.suppress(OSError):  # a full disk must not cost the step its workspace
            os.pwrite(self._file, _RECORD.pack(*step), self._count % KEPT_STEPS * _RECORD.size)
        self._count += 1


def read_steps(path: str) -> tuple[Step, ...]:
    """Return the recorded steps, the oldest first."""
    try:
        return tuple(sorted(map(Step._make, _RECORD.iter_unpack(Path(path).read_bytes()))))
    except (OSError, struct.error):
        return ()
