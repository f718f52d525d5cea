"""An engine's process tree, and its output."""

import collections
import contextlib
import fcntl
import io
import logging.handlers
import os
import shutil
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import psutil

from tidegate.workers.runtimes import clients, reaper
from tidegate.workers.runtimes.guard import KILL_TIMEOUT_S, Guarded
from tidegate.workers.spec import EngineHandle

KEPT_LINES = 10_000
MAX_LINE_CHARS = 16_384  # a longer line is split
CONTINUED = "(continued) "
MAX_SPLIT_CHARS = 1 << 20  # the rest of a line that is longer still is dropped
LOG_FILE_BYTES = 32 << 20
SEGMENTS_EVERY_S = 30
OUTPUT_PIPE_BYTES = 1 << 20  # the engine blocks once this is full, as under a frozen agent


def open_log(path: Path) -> io.TextIOWrapper:
    """Open a log that no other user can read, since an engine may print its clients' prompts."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    with contextlib.suppress(OSError):  # some file systems have no modes
        os.fchmod(descriptor, 0o600)
    return os.fdopen(descriptor, "a", encoding="utf-8")


class _PrivateLog(logging.handlers.RotatingFileHandler):
    def _open(self) -> io.TextIOWrapper:
        return open_log(Path(self.baseFilename))


class EngineProcess:
    def __init__(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        folder: Path,
        log_path: Path,
        scrub: Callable[[str], str] = str,
        scratch: Path | None = None,
        removal: tuple[str, ...] = (),
    ) -> None:
        """If the agent dies, the folder `scratch` is removed, and so is a container by the command `removal`."""
        self._scrub = scrub
        self._file = _PrivateLog(log_path, maxBytes=LOG_FILE_BYTES, backupCount=1)
        self._lines: collections.deque[str] = collections.deque(maxlen=KEPT_LINES)
        self._copy: Callable[[str], None] = lambda line: None
        self._adding = threading.Lock()
        self._segments: frozenset[str] = frozenset()
        self._segments_due_at = 0.0
        self._guarded = Guarded(
            command,
            scratch,
            removal,
            env=env,
            cwd=folder if folder.is_dir() else None,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )
        self._process = self._guarded.popen
        assert self._process.stdout is not None
        with contextlib.suppress(OSError):  # the host may allow less
            fcntl.fcntl(self._process.stdout, fcntl.F_SETPIPE_SZ, OUTPUT_PIPE_BYTES)
        started_ticks = reaper.started_ticks(self._process.pid) or 0
        self.handle = EngineHandle(_host(), self._process.pid, started_ticks, removal, str(scratch or ""))
        self._reader = threading.Thread(target=self._read, name="engine-output", daemon=True)
        self._reader.start()

    def ending(self) -> str | None:
        """Say how the launcher has ended, or return None while it runs."""
        ending = self._guarded.ending()
        if ending is None and time.monotonic() >= self._segments_due_at:
            self._note_segments()
        return ending

    def await_launcher(self) -> None:
        """Return once it has ended. Its status stays for `ending`."""
        with contextlib.suppress(ChildProcessError):
            os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOWAIT)

    def pids(self) -> list[int]:
        """Return the ids of processes in the engine's cgroup that outlast its ranks."""
        return [os.getpid()]

    def launcher_pid(self) -> int | None:
        """Return the process from which all of the engine's descend, if it is known."""
        return self._process.pid

    def output(self) -> list[str]:
        return list(self._lines)

    def copy_output_to(self, add: Callable[[str], None]) -> None:
        """Pass every line to `add`, the ones so far too."""
        with self._adding:
            self._copy = add
            for line in self._lines:
                add(line)

    def move_log(self, path: Path) -> None:
        """Write to that file from now on, the lines so far too."""
        with self._adding, contextlib.suppress(OSError):  # a full disk
            former, self._file = self._file, _PrivateLog(path, maxBytes=LOG_FILE_BYTES, backupCount=1)
            for line in self._lines:
                self._file.handle(logging.makeLogRecord({"msg": line}))
            former.close()
            Path(former.baseFilename).unlink()

    def terminate(self) -> None:
        """Ask the engine to finish its requests and leave."""
        if self._process.poll() is None:
            self._note_segments()
        self._process.terminate()

    def kill(self) -> bool:
        """Kill every process and wait for them. Return false if some outlast the wait, as in a stuck driver."""
        gone = self._guarded.kill(self._segments)
        self._reader.join(2)
        with contextlib.suppress(OSError):  # a full disk
            self._file.close()
        return gone

    def _note_segments(self) -> None:
        """Note the engine's shared memory. If it ends itself and leaves some, nothing shows whose that was."""
        self._segments_due_at = time.monotonic() + SEGMENTS_EVERY_S
        with contextlib.suppress(psutil.Error):
            launcher = psutil.Process(self._process.pid)
            for process in (launcher, *launcher.children(recursive=True)):
                self._segments |= frozenset(reaper.segments_of(process.pid))

    def _read(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as output:
            while line := output.readline(MAX_SPLIT_CHARS):
                text = self._scrub(line.rstrip())  # before it is split, which could cut a secret in two
                if len(line) == MAX_SPLIT_CHARS and not line.endswith("\n"):
                    text = text[:-MAX_LINE_CHARS] + " (cut)"  # it may end in the first half of a secret
                    while (rest := output.readline(MAX_SPLIT_CHARS)) and not rest.endswith("\n"):
                        pass
                for start in range(0, len(text), MAX_LINE_CHARS):
                    self._add((CONTINUED if start else "") + text[start : start + MAX_LINE_CHARS])

    def _add(self, line: str) -> None:
        with self._adding:
            self._lines.append(line)
            self._copy(line)
            self._file.handle(logging.makeLogRecord({"msg": line}))


def clear_engine(handle: EngineHandle) -> bool:
    """Kill an engine that another agent started. Its session's number may be someone else's by now."""
    ours = handle.host == _host() and reaper.started_ticks(handle.session) in (None, handle.started_ticks)
    gone = not ours or reaper.reap(handle.session, KILL_TIMEOUT_S)
    if handle.scratch:  # its guard may have been killed too
        shutil.rmtree(handle.scratch, ignore_errors=True)
    return (not handle.removal or clients.remove(handle.removal)) and gone


def _host() -> str:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot} {Path('/proc/self/ns/pid').readlink()} {reaper.started_ticks(1)}"


def kill_all(processes: Sequence[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    await_end(processes, KILL_TIMEOUT_S)


def await_end(processes: Sequence[psutil.Process], timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    while any(map(_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.02)


def _alive(process: psutil.Process) -> bool:
    try:
        # A leader shows as a zombie while its other threads still have the memory and the device.
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.NoSuchProcess:
        return False
