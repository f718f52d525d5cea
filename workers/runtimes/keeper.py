"""The first process of a container. It runs in the image's interpreter, with the standard library alone.

It takes its order from the worker over a socket, the lifeline, and ends the container when that closes. So the
container needs neither the runtime's client nor its daemon to die with the worker.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

from tidegate.workers.runtimes import reaper

TERMINATE = b"terminate\n"


def main(lifeline_path: str) -> None:
    with socket.socket(socket.AF_UNIX) as lifeline:
        lifeline.connect(lifeline_path)
        lines = lifeline.makefile("rb")
        order = json.loads(lines.readline())
        command = [sys.executable, *order["arguments"]]
        engine = subprocess.Popen(command, env=_environment(os.environ, order), start_new_session=True)
        child = engine.pid
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: _terminate(child))
        obeying = threading.Thread(target=_obey, args=(lines, child), daemon=True)
        obeying.start()
        while (ended := os.wait())[0] != child:  # orphans come here too
            pass
        code = os.waitstatus_to_exitcode(ended[1])
        with contextlib.suppress(OSError):
            lifeline.sendall(b"%d\n" % code)
        if order["stays"]:  # the cgroup goes with the container, and the worker has yet to read its count of kills
            obeying.join()
    os._exit(code if code >= 0 else 128 - code)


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
        own = [env[name]] if env.get(name) else [place.format(**places) for place in usual.split()]
        stays = name in order["env"] or any(_in_use(Path(path, part), order) for path in own)
        if not stays and os.access(ours, access):
            env[name] = ours
    for name, first in (("PYTHONPATH", order["site"]), ("PATH", str(Path(sys.executable).parent))):
        env[name] = os.pathsep.join(filter(None, [first, env.get(name)]))
    return env


def _in_use(path: Path, order: Mapping[str, Any]) -> bool:
    mounted = any(path.is_relative_to(target) for target in order["mounted"])
    return mounted or (os.access(path, os.R_OK) and (path.is_file() or any(files for _, _, files in os.walk(path))))


def _terminate(child: int) -> None:
    with contextlib.suppress(OSError):
        os.kill(child, signal.SIGTERM)


def _obey(lines: BinaryIO, child: int) -> None:
    with contextlib.suppress(OSError):
        while lines.readline() == TERMINATE:
            _terminate(child)
    reaper.reap(child, 30)  # this also frees what they have in a /dev/shm that is the host's
