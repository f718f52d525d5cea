"""A program for RAY_ADDRESS. A worker is placed by a host name, which comes back at another address."""

import contextlib
import os
import subprocess
import sys

import psutil

from tests.support.serve import eventually
from tidegate.controller.cluster import placement
from tidegate.controller.cluster.connection import connected
from tidegate.controller.cluster.nodes import cluster_nodes
from tidegate.controller.cluster.reservation import Reservation
from tidegate.controller.state.commands import Commands
from tidegate.workers.runtimes.process import kill_all
from tidegate.workers.spec import Layout

NAME = "chat-first"
_NAMED = "import os, socket, sys; socket.sethostname(sys.argv[1]); os.execv(sys.argv[2], sys.argv[2:])"


@contextlib.contextmanager
def node(address):
    flags = [f"--address={os.environ['RAY_ADDRESS']}", f"--node-ip-address={address}", "--num-cpus=1"]
    start = [
        sys.executable,
        "-m",
        "ray.scripts.scripts",
        "start",
        "--block",
        *flags,
        f"--object-store-memory={80 << 20}",
    ]
    env = os.environ | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}
    with subprocess.Popen(["unshare", "--uts", sys.executable, "-c", _NAMED, NAME, *start], env=env) as ray:
        try:
            eventually(lambda: address in (node.address for node in cluster_nodes()))
            yield
        finally:
            kill_all([*psutil.Process(ray.pid).children(recursive=True), psutil.Process(ray.pid)])
    eventually(lambda: address not in (node.address for node in cluster_nodes()), 120)


def plan(_):
    return placement.bundles(cluster_nodes(), Layout(), "cpu", [NAME])


def show_place(reservation):
    reservation.ensure_workers(Commands(), lambda _: None, True, plan)
    print("placed on", *reservation.group(Layout(), 1).addresses, flush=True)


if __name__ == "__main__":
    with connected(os.environ["RAY_ADDRESS"]):
        with node("127.0.0.2"):
            (reservation := Reservation("moving")).reserve(plan(None))
            show_place(reservation)
        with node("127.0.0.3"):
            show_place(reservation)
            reservation.remove()
