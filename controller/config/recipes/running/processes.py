"""Find the engines among this machine's processes."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

import psutil

from tidegate.controller.config.recipes.launchers import launcher_in

_TITLES = {"VLLM::": "vllm", "sglang::": "sglang"}


@dataclass(frozen=True)
class RunningEngine:
    process: psutil.Process
    engine: str
    python: str | None  # None where the process has replaced its command line with a title
    words: tuple[str, ...]  # after the launcher's name

    def is_related_to(self, process: psutil.Process) -> bool:
        """Tell whether the process is this engine, one of its ranks, or a script that has started it."""
        return process == self.process or self.process in process.parents() or process in self.process.parents()


def running_engines() -> list[RunningEngine]:
    """Return each engine's first process. Its children have titles of their own, or a copy of its command line."""
    engines = {}
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):  # it has ended meanwhile
            if engine := _engine_of(process):
                engines[process] = (engine, process.parents())
    return [engine for engine, parents in engines.values() if engines.keys().isdisjoint(parents)]


def mounts_of(pid: int) -> bytes | None:
    """Return what tells one container from another. Any user may read it, also of a process from `docker exec`."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/mountinfo").read_bytes()
    return None


def pid_in_container(pid: int) -> str:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(line for line in lines if line.startswith("NSpid:")).split()[-1]


def _engine_of(process: psutil.Process) -> RunningEngine | None:
    words = process.cmdline()
    if not words:
        return None
    if engine := next((engine for title, engine in _TITLES.items() if words[0].startswith(title)), None):
        return RunningEngine(process, engine, None, ())
    if not Path(words[0]).name.startswith("python"):
        return None
    script = next((index for index, word in enumerate(words) if index and not word.startswith("-")), 0)
    for start in (0, script):  # `python -m MODULE`, or `python /usr/bin/vllm serve`
        if launcher := launcher_in(words[start:]):
            engine, length = launcher
            return RunningEngine(process, engine, words[0], tuple(words[start + length :]))
    return None
