"""Clients that leave, and a real engine that misses it."""

import contextlib
import http.client
import json
import shutil

from tests.support.serve import IN_ENGINE

LONG = {"prompt": [5, 6, 7], "max_tokens": 2000, "temperature": 1, "ignore_eos": True}
LOGGED = "though its client has left"
_SCHEDULERS = {"sglang": "sglang.srt.managers.scheduler", "vllm": "vllm.v1.engine.core"}


def with_faults(config, folder):
    """Add the adapter for these faults to a config of `streams`."""
    shutil.copy(IN_ENGINE / "abort_faults.py", folder)
    modules = ("starlette.routing", _SCHEDULERS[config["engine"]])
    adapters = [{"file": "abort_faults.py", "module": module} for module in modules]
    return config | {"adapters": [*config["adapters"], *adapters]}


@contextlib.contextmanager
def asking(address, model, body, route="/v1/completions"):
    """Send a request, and hang up when the block ends."""
    with contextlib.closing(http.client.HTTPConnection(address, timeout=60)) as connection:
        connection.request("POST", route, json.dumps({"model": model, **body}), {"Content-Type": "application/json"})
        yield connection


def logged_aborts(served):
    return sum(log.read_text().count(LOGGED) for log in served.folder.glob("state/*/engine-0.log"))
