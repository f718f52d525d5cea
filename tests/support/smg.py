"""The router `smg`, with the manual's flags."""

import contextlib
import re
import shlex
import subprocess
import sys
from pathlib import Path

from tests.support.scripts import ROOT
from tests.support.serve import Endpoint, eventually, require_isolation
from tidegate.workers.node import network


def documented_flags():
    command = re.search(r"^smg launch (.*?)\n```", (ROOT / "docs/replicas.md").read_text(), re.DOTALL | re.MULTILINE)
    words = shlex.split(command[1].replace("\\\n", ""))
    return words[words.index("--policy") : words.index("--worker-urls")]


class Router(Endpoint):
    def __init__(self, listen, model):
        self.listen, self.model = listen, model


@contextlib.contextmanager
def router(workers, model, flags, log=None):
    """Yield it once all the workers, each of which has a `listen`, count as healthy."""
    require_isolation()
    port = network.free_port()
    listeners = f"--host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {network.free_port()}"
    urls = [f"http://{worker.listen}" for worker in workers]
    command = [Path(sys.executable).with_name("smg"), "launch", *listeners.split(), *flags, "--worker-urls", *urls]

    def all_serve():
        with contextlib.suppress(OSError):
            known = network.get_json(f"http://127.0.0.1:{port}/workers", 5, 1 << 20)["workers"]
            return [worker["is_healthy"] for worker in known] == [True] * len(urls)

    with subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            eventually(all_serve, every_s=0.5)
            yield Router(f"127.0.0.1:{port}", model)
        finally:
            process.kill()
