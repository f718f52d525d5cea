"""The first process of a container. It runs in the image's interpreter, with the standard library alone.

It takes its order from the agent over a socket, the lifeline, and ends the container when that closes. So the
container needs neither the runtime's client nor its daemon to die with the agent.
"""

import collections
import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from tidegate.workers.runtimes import reaper

TERMINATE = b"terminate\n"
SETUP_LINES = 10  # of a failed command, for its error
MAX_LINE_BYTES = 16_384


class Children:
    """The setup's commands and then the engine run one after the other, each in a session of its own."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # a signal's handler takes it too
        self._started: list[subprocess.Popen[bytes]] = []
        self._engine_pid: int | None = None
        self._is_ending = False

    def run_setup(self, command: str, env: Mapping[str, str], is_shown: bool) -> tuple[int, list[str]]:
        """Return the command's exit code and its last lines."""
        last_lines: collections.deque[str] = collections.deque(maxlen=SETUP_LINES)
        reading, writing = os.pipe()
        relay = threading.Thread(target=_relay, args=(reading, last_lines, is_shown), daemon=True)
        relay.start()
        shell = [shutil.which("bash") or "/bin/sh", "-c", command]
        try:
            code = _wait(self._start(shell, env=env, stdin=subprocess.DEVNULL, stdout=writing, stderr=writing))
        except OSError as error:
            return 127, [str(error)]
        finally:
            os.close(writing)
        relay.join(1)  # a process that it has left in the background keeps the pipe open
        return code, list(last_lines)

    def run_engine(self, arguments: Sequence[str], env: Mapping[str, str], given: str) -> int:
        with os.fdopen(os.memfd_create("stdin"), "w+b") as stdin, self._lock:
            stdin.write(given.encode())
            stdin.seek(0)
            self._engine_pid = self._start([sys.executable, *arguments], env=env, stdin=stdin)
        return _wait(self._engine_pid)

    def terminate(self) -> None:
        """Ask the engine to finish its requests. A setup has none, so it is killed."""
        with self._lock, contextlib.suppress(OSError):
            self._is_ending = True
            if self._engine_pid:
                os.kill(self._engine_pid, signal.SIGTERM)
            elif self._started:
                os.killpg(self._started[-1].pid, signal.SIGKILL)

    def reap(self) -> None:
        """Kill them all. This also frees what they have in a /dev/shm that is the host's."""
        with self._lock:
            self._is_ending = True
            for child in reversed(self._started):
                reaper.reap(child.pid, 30)

    def _start(self, command: Sequence[str], **options: Any) -> int:
        with self._lock:
            if self._is_ending:
                self.reap()
                os._exit(128 + signal.SIGTERM)
            self._started.append(subprocess.Popen(command, start_new_session=True, **options))
            return self._started[-1].pid


def main(lifeline_path: str) -> None:
    with socket.socket(socket.AF_UNIX) as lifeline:
        lifeline.connect(lifeline_path)
        lines = lifeline.makefile("rb")
        order = json.loads(lines.readline())
        children = Children()
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: children.terminate())
        obeying = threading.Thread(target=_obey, args=(lines, children), daemon=True)
        obeying.start()
        ending = _carry_out(order, children)
        with contextlib.suppress(OSError):
            lifeline.sendall(json.dumps(ending).encode() + b"\n")
        if order["stays"]:  # the cgroup goes with the container, and the agent has yet to read its count of kills
            obeying.join()
        else:
            children.reap()
    os._exit(ending["code"] if ending["code"] >= 0 else 128 - ending["code"])


def _carry_out(order: Mapping[str, Any], children: Children) -> dict[str, Any]:
    """Return the fields of a `lifeline.Ending`. Only the engine has the adapters on its path."""
    env = _environment(os.environ, order)
    for command in order["setup"]:
        code, last_lines = children.run_setup(command, env, is_shown=order["stays"])
        if code:
            return {"code": code, "setup_command": command, "last_lines": last_lines}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [order["site"], env.get("PYTHONPATH")]))
    return {"code": children.run_engine(order["arguments"], env, order["given"])}


def _environment(image: Mapping[str, str], order: Mapping[str, Any]) -> dict[str, str]:
    env = {**image, **order["env"]}
    home = env.get("HOME", "/")
    cache = env.get("XDG_CACHE_HOME") or f"{home}/.cache"
    hub = env.get("HF_HOME") or f"{cache}/huggingface"
    places = {
        "home": home,
        "cache": cache,
        "hub": hub,
        "sglang": env.get("SGLANG_CACHE_DIR") or f"{home}/.cache/sglang",
    }
    for name, (usual, ours, access, part) in order["caches"].items():
        paths = [env[name]] if env.get(name) else [place.format(**places) for place in usual.split()]
        stays = name in order["env"] or any(_in_use(Path(path, part), order) for path in paths)
        if not stays and os.access(ours, access):
            env[name] = ours
    env["PATH"] = os.pathsep.join(filter(None, [str(Path(sys.executable).parent), env.get("PATH")]))
    return env


def _in_use(path: Path, order: Mapping[str, Any]) -> bool:
    mounted = any(path.is_relative_to(target) for target in order["mounted"])
    return mounted or (os.access(path, os.R_OK) and (path.is_file() or any(files for _, _, files in os.walk(path))))


def _wait(pid: int) -> int:
    while True:
        ended_pid, status = os.wait()  # orphans come here too
        if ended_pid == pid:
            return os.waitstatus_to_exitcode(status)


def _relay(descriptor: int, last_lines: collections.deque[str], is_shown: bool) -> None:
    with os.fdopen(descriptor, "rb") as output:
        while line := output.readline(MAX_LINE_BYTES):
            last_lines.append(line.decode(errors="replace").rstrip())
            if is_shown:
                sys.stdout.buffer.write(line.removesuffix(b"\n") + b"\n")
                sys.stdout.buffer.flush()


def _obey(lines: BinaryIO, children: Children) -> None:
    with contextlib.suppress(OSError):
        while lines.readline() == TERMINATE:
            children.terminate()
    children.reap()
