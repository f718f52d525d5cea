"""Start a process so that nothing is left of it once its starter has ended, even by SIGKILL."""

import inspect
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tidegate.workers.runtimes import reaper

KILL_TIMEOUT_S = 30
CLEANUP_TIMEOUT_S = 60

# The starter has the other end of standard input. When that closes, for whatever reason, a shell that waits inside
# the new session runs the reaper on it. It is forked twice so that it is nobody's child.
_GUARD = """( exec 3<&0
(trap '' TERM INT QUIT; read -r _ <&3; "$1" -IS -c "$2" $$ "$3" "$4" "$5"; kill -s KILL 0) >/dev/null 2>&1 & )
shift 5
exec "$@" </dev/null"""


def guarded(
    command: Sequence[str], scratch: Path | None, cleanup: Sequence[str], cleanup_timeout_s: float = CLEANUP_TIMEOUT_S
) -> list[str]:
    """Wrap a command that gets a new session, and a pipe as its standard input.

    Once the pipe closes, the session is killed, the command `cleanup` runs, and the folder `scratch` is removed.
    With a timeout of 0, the cleanup keeps its own deadlines.
    """
    reaping = [sys.executable, inspect.getsource(reaper), str(scratch or ""), "\n".join(cleanup)]
    return ["/bin/sh", "-c", _GUARD, "sh", *reaping, str(cleanup_timeout_s), *command]


def capture(command: Sequence[str], timeout_s: float, **options: Any) -> subprocess.CompletedProcess[str]:
    """Run a `guarded` command to its end. `options` are those of `Popen`."""
    reading, writing = os.pipe()
    with (
        os.fdopen(reading, "rb") as stdin,
        os.fdopen(writing, "wb"),
        subprocess.Popen(
            command,
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            errors="replace",
            start_new_session=True,
            **options,
        ) as process,
    ):
        try:
            stdout, stderr = process.communicate(timeout=timeout_s)
        finally:
            reaper.reap(process.pid, KILL_TIMEOUT_S)
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


class Guarded:
    """A `guarded` command that runs. `options` are those of `Popen`."""

    def __init__(
        self,
        command: Sequence[str],
        scratch: Path | None = None,
        cleanup: Sequence[str] = (),
        cleanup_timeout_s: float = CLEANUP_TIMEOUT_S,
        **options: Any,
    ) -> None:
        wrapped = guarded(command, scratch, cleanup, cleanup_timeout_s)
        self.popen = subprocess.Popen(wrapped, stdin=subprocess.PIPE, start_new_session=True, **options)

    def ending(self) -> str | None:
        """Say how the command has ended, or return None while it runs."""
        code = self.popen.poll()
        return None if code is None else describe_end(code)

    def kill(self, segments: frozenset[str] = frozenset()) -> bool:
        """Kill the whole session, with no cleanup. Return false if some outlast the wait, as in a stuck driver."""
        is_gone = reaper.reap(self.popen.pid, KILL_TIMEOUT_S, segments)
        assert self.popen.stdin is not None
        self.popen.stdin.close()
        self.popen.poll()
        return is_gone


def describe_end(code: int) -> str:
    return f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
