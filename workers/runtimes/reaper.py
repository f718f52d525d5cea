"""Kill a session and all that descends from it. This also runs as a script, with the standard library alone."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

# Shared memory that its makers remove only if they end in good order. By name, since a model may lie there too.
_SEGMENT = re.compile(r" rw-s .* (/dev/shm/(?:psm_|sgl_shm_|sglang_loads_|nccl-|torch_)[^/\s]*)$", re.MULTILINE)
# So are Python's semaphores. Once their process is dead only a name can tell whose they are, so an engine runs this.
NAME_SEMAPHORES = """
import multiprocessing.process, os
_owner = f"{os.stat('/proc/self/ns/pid').st_ino}-{os.getsid(0)}"
multiprocessing.process.current_process()._config["semprefix"] = f"/tidegate-{_owner}"
"""


class _Stat(NamedTuple):
    alive: bool
    parent: int
    session: int
    started_ticks: int


def started_ticks(pid: int) -> int | None:
    return stat.started_ticks if (stat := _stat(pid)) else None


def is_alive(pid: int) -> bool:
    return (stat := _stat(pid)) is not None and stat.alive


def segments_of(pid: int) -> list[str]:
    try:
        return _SEGMENT.findall(Path(f"/proc/{pid}/maps").read_text(errors="replace"))
    except OSError:
        return []


def reap(session: int, timeout_s: float, known_segments: Iterable[str] = ()) -> bool:
    """Kill the session, which has the orphans too, and return whether all its processes are gone."""
    deadline = time.monotonic() + timeout_s
    doomed: dict[int, int] = {}  # with their starts, since a number can be used again
    segments = set(known_segments)
    while True:
        pids = (int(entry.name) for entry in os.scandir("/proc") if entry.name.isdigit())
        living = {pid: stat for pid in pids if pid != os.getpid() and (stat := _stat(pid)) and stat.alive}
        doomed = {pid: start for pid, start in doomed.items() if pid in living and living[pid].started_ticks == start}
        while more := {
            pid: stat.started_ticks
            for pid, stat in living.items()
            if pid not in doomed and (stat.session == session or stat.parent in doomed)
        }:
            doomed |= more
        if not doomed or time.monotonic() > deadline:
            break
        for pid in doomed:
            segments.update(segments_of(pid))
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.01)
    semaphores = Path("/dev/shm").glob(f"sem.tidegate-{Path('/proc/self/ns/pid').stat().st_ino}-{session}-*")
    for segment in (*map(Path, segments), *semaphores):
        with contextlib.suppress(OSError):
            segment.unlink()
    return not doomed


def _stat(pid: int) -> _Stat | None:
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        # A leader shows as a zombie while its other threads still have the memory and the device.
        return _Stat(fields[0] != b"Z" or int(fields[17]) > 1, int(fields[1]), int(fields[3]), int(fields[19]))
    except (OSError, IndexError):
        return None


if __name__ == "__main__":
    reap(int(sys.argv[1]), 30)
    if sys.argv[3]:
        time.sleep(1)  # in which a container that is not frozen ends by itself, and in good order
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            subprocess.run(sys.argv[3].split("\n"), timeout=float(sys.argv[4]) or None)
    if sys.argv[2]:
        shutil.rmtree(sys.argv[2], ignore_errors=True)
