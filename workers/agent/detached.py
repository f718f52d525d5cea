"""The agent on a node of the operator's own cluster. An actor starts it, outside Ray's tree of processes."""

import hashlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable

import psutil

from tidegate.workers.agent.children import StopSignals, keep
from tidegate.workers.agent.node import Node

ALONE_S = 600
# Ray has added to the actor's path. PYTHONPATH would pass that on to the engine.
_MAIN = f"import json, sys; sys.path[:] = json.loads(sys.argv[1]); from {__name__} import main; main(sys.argv[2])"


def key_of(name: str, ray_address: str) -> str:
    """Return what tells a deployment's agents from all others. The port tells two clusters on one machine apart."""
    return f"{_digest(name)}-{ray_address.rpartition(':')[2]}"


def start(key: str) -> None:
    """Ray ends an actor's children with it, so a shell that ends at once stands between them."""
    agent = [sys.executable, "-P", "-c", _MAIN, json.dumps(sys.path), key]
    in_background = ["/bin/sh", "-c", '"$@" </dev/null >/dev/null 2>&1 &', "sh"]
    subprocess.run([*in_background, *agent], start_new_session=True, check=True)


def running(is_wanted_key: Callable[[str], bool]) -> list[psutil.Process]:
    """Return this user's detached agents on this machine."""
    agents = []
    for process in psutil.process_iter(["cmdline", "uids"]):
        words = process.info["cmdline"] or []
        if words[3:4] == [_MAIN] and process.info["uids"].real == os.getuid() and is_wanted_key(words[-1]):
            agents.append(process)
    return agents


def of_deployment(name: str) -> list[psutil.Process]:
    return running(lambda key: key.startswith(_digest(name)))


def main(key: str) -> None:
    signals = StopSignals()
    node = Node(is_hurried=lambda: signals.count() > 1)
    node.listen(key)  # of two that start at once, one ends here

    def exit_status() -> int | None:
        if time.monotonic() - node.called_at > ALONE_S:  # no controller may ever reach this node again
            if not node.is_in_use():
                return 0
            node.called_at = time.monotonic()
        return 0 if signals.count() or node.is_dismissed else None

    keep([node], exit_status)


def _digest(name: str) -> str:
    """Shorten a deployment's name, which may be too long for a socket's."""
    return hashlib.sha256(name.encode()).hexdigest()[:16]
