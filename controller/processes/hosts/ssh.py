"""Run a program on a host through the operator's own `ssh`, and exchange lines of JSON with it."""

import contextlib
import inspect
import json
import os
import re
import shlex
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from tidegate.controller.processes.hosts.orders import TAG
from tidegate.workers.spec import Address

ANSWER_TIMEOUT_S = 180
CLOSE_TIMEOUT_S = 30
_OPTIONS = (
    "BatchMode=yes",
    "ConnectTimeout=20",
    "ServerAliveInterval=5",
    "ServerAliveCountMax=3",
    "ControlMaster=no",  # uses the operator's master, and leaves none behind
    "RemoteCommand=none",
)
_AT_LOGIN = re.compile(r"HOME|USER|LOGNAME|SHELL|PATH|LANG|TMPDIR|DOCKER_HOST|(LC|XDG|DBUS|TIDEGATE)_\w+")
_RUN_SOURCES = """
import json, sys, types
for name, source in json.loads(sys.stdin.buffer.readline()):
    module = sys.modules[name] = types.ModuleType(name)
    exec(compile(source, name, "exec"), module.__dict__)
module.main()
"""
# On one line and with no single quote, so that any login shell passes it on.
_FIRST_PYTHON = (
    'code=$1; shift; for python; do case $python in "~/"*) python=$HOME/${python#??};; esac; '
    '"$python" -c "import sys; sys.exit(sys.version_info < (3, 11))" 2>/dev/null '
    '</dev/null && exec "$python" -I -c "$code"; done; echo "it has no Python 3.11 or later on its PATH" >&2; exit 1'
)


def port_forward(address: Address) -> str:
    """Return the option that leads from that address on this machine to the same one on the host."""
    return f"-L{address}:{address}"


@dataclass(frozen=True)
class Shell:
    host: str  # as `ssh` takes it
    direct: bool = False  # it is this machine, and has no SSH to itself

    def ssh(self, *options: str) -> list[str]:
        return ["ssh", "-T", *(f"-o{option}" for option in _OPTIONS), *options, "--", self.host]

    def start(self, command: Sequence[str], forwards: Sequence[str] = ()) -> "Session":
        if self.direct:  # or this host's rank alone would get the terminal's variables
            return Session(command, {name: value for name, value in os.environ.items() if _AT_LOGIN.fullmatch(name)})
        return Session([*self.ssh(*forwards), shlex.join(command)], os.environ)

    def run_modules(self, pythons: Sequence[str], *modules: ModuleType) -> "Session":
        """Call `main` of the last module, with the first of those interpreters that will do. This writes no file."""
        loader = "import json, sys; exec(json.loads(sys.stdin.buffer.readline()))"
        session = self.start(["sh", "-c", _FIRST_PYTHON, "sh", loader, *pythons])
        session.send(_RUN_SOURCES)
        session.send([(module.__name__, inspect.getsource(module)) for module in modules])
        return session

    def cancel(self, forwards: Sequence[str]) -> None:
        """Close those forwards, which a master of the operator's would keep open."""
        if forwards:
            subprocess.run(self.ssh("-Ocancel", *forwards), stdin=subprocess.DEVNULL, capture_output=True)


class Session:
    """The program takes the end of its input as the end of the session."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str]) -> None:
        self._errors = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        # With no terminal, not even a jump host can ask for a password, and Ctrl-C reaches only us.
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            env={**env, "SSH_ASKPASS_REQUIRE": "never"},
            start_new_session=True,
        )
        assert self._process.stdin is not None and self._process.stdout is not None
        self.input, self._output = self._process.stdin, self._process.stdout

    def send(self, message: object) -> None:
        """If the session has ended, `messages` will show that."""
        with contextlib.suppress(OSError, ValueError):
            self.input.write(json.dumps(message).encode() + b"\n")
            self.input.flush()

    def messages(self) -> Iterator[Any]:
        for line in self._output:
            _, tag, message = line.partition(TAG.encode())
            if tag and line.endswith(b"\n"):
                yield json.loads(message)

    def answer(self) -> Any:
        """Return the next message, or None if the session has ended."""
        timer = threading.Timer(ANSWER_TIMEOUT_S, self._give_up)
        timer.start()
        try:
            return next(self.messages(), None)
        finally:
            timer.cancel()

    def close(self, timeout_s: float = CLOSE_TIMEOUT_S) -> str:
        """Returns what ssh or the program said last as an error."""
        with contextlib.suppress(OSError):
            self.input.close()
        try:
            self._process.wait(timeout_s)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._errors.seek(0)
        lines = [line.strip() for line in self._errors if line.strip()]
        return " ".join(lines[-2:]) or f"its session ended with status {self._process.returncode}"

    @property
    def ssh_failed(self) -> bool:
        return self._process.returncode == 255

    def _give_up(self) -> None:
        print(f"it gave no answer in {ANSWER_TIMEOUT_S} s", file=self._errors, flush=True)
        self._process.kill()
