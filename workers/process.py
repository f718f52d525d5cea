"""An engine's process tree, and its output."""

import collections
import contextlib
import logging.handlers
import os
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

KEPT_LINES = 10_000
MAX_LINE_CHARS = 16_384
LOG_FILE_BYTES = 32 << 20
KILL_TIMEOUT_S = 30

# The worker holds the other end of standard input. When that closes, for whatever reason, a shell that waits inside
# the engine's process group kills the group. It is forked twice so that it is nobody's child.
_LIFELINE = """exec 3<&0
( (trap '' TERM INT QUIT; read -r _ <&3; kill -s KILL 0) >/dev/null 2>&1 & )
exec "$@" </dev/null 3<&-"""


class EngineProcess:
    def __init__(self, command: Sequence[str], env: Mapping[str, str], folder: Path, log_path: Path) -> None:
        log_path.parent.mkdir(parents=True, exist_ok=True)
        self._file = logging.handlers.RotatingFileHandler(
            log_path, maxBytes=LOG_FILE_BYTES, backupCount=1, encoding="utf-8"
        )
        self._lines: collections.deque[str] = collections.deque(maxlen=KEPT_LINES)
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", _LIFELINE, "sh", *command],
            env=env,
            cwd=folder if folder.is_dir() else None,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        )
        self._reader = threading.Thread(target=self._read, name="engine-output", daemon=True)
        self._reader.start()

    def ending(self) -> str | None:
        """How the launcher ended, or None while it runs."""
        code = self._process.poll()
        if code is None:
            return None
        return f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"

    def output(self) -> list[str]:
        return list(self._lines)

    def terminate(self) -> None:
        """Ask the engine to finish its requests and leave."""
        self._process.terminate()

    def kill(self) -> None:
        """Returns once every process is gone, and its memory with it."""
        doomed = self._tree()
        assert self._process.stdin is not None
        self._process.stdin.close()
        kill_all(doomed)
        self._process.poll()
        self._reader.join(2)
        self._file.close()

    def _tree(self) -> list[psutil.Process]:
        """The session, which holds the orphans too, and descendants that have left it."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                if os.getsid(process.pid) == self._process.pid:
                    found += [process, *process.children(recursive=True)]
        return found

    def _read(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as output:
            while line := output.readline(MAX_LINE_CHARS):
                if text := line.rstrip():
                    self._lines.append(text)
                    self._file.handle(logging.makeLogRecord({"msg": text}))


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
        # A leader shows as a zombie while its other threads still hold the memory and the device.
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.NoSuchProcess:
        return False
