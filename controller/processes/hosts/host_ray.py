"""One run of a host's Ray: as small as it gets, closed to all who lack the token, and silent to the outside."""

import contextlib
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from tidegate.controller.processes.hosts.orders import JOIN_TIMEOUT_S, Orders
from tidegate.controller.processes.lean_ray import LEAN_ENV, OBJECT_STORE_BYTES, quiet_home
from tidegate.workers.node.home import FIRST_HOME_VARIABLE, OWN_HOME_VARIABLE
from tidegate.workers.runtimes.reaper import is_alive

SHOWN_LINES = 6
# Where it finds gRPC, `ray start` also runs a server for Ray Client, on a fixed port. No flag turns that off.
_RAY = "import sys; sys.modules['grpc'] = None; from ray.scripts.scripts import main; main()"
_FOREIGN = (
    "RAY_ADDRESS",
    "RAY_AUTH_TOKEN",
    "PYTHONPATH",
    "PYTHONHOME",
    "PYTHONDONTWRITEBYTECODE",
)  # from a login script


class RayFailed(Exception):
    pass


def ray_env(orders: Orders, folder: Path) -> dict[str, str]:
    return {
        **{name: value for name, value in os.environ.items() if name not in _FOREIGN},
        **LEAN_ENV,
        # A container has a /tmp of its own, and Podman may keep its state in the host's.
        **({} if orders.in_container else {"TMPDIR": str(folder / "tmp")}),
        "RAY_AUTH_TOKEN_PATH": str(folder / "ray-token"),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": str(int(len(orders.addresses) > 1)),  # 0 keeps it on loopback
        "RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL": "minor",
        "RAY_enable_worker_prestart": "0",  # or it keeps an idle Python for each core
        "RAY_prestart_worker_first_driver": "0",
    }


class HostRay:
    def __init__(self, orders: Orders, folder: Path) -> None:
        self._folder, self._vital = folder / "ray", dict[int, str]()
        self._folder.mkdir(exist_ok=True)
        if orders.index == 0:
            role = ["--head", f"--port={orders.ray_port}", "--include-dashboard=false", "--no-monitor"]
        else:
            role = [f"--address={orders.addresses[0]}:{orders.ray_port}"]
        command = [sys.executable, "-P", "-u", "-c", _RAY, "start", "--block", *role]
        command += [f"--node-ip-address={orders.addresses[orders.index]}", f"--temp-dir={self._folder}"]
        command += [f"--object-store-memory={OBJECT_STORE_BYTES}", "--include-log-monitor=false"]
        command += ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]  # any that is free
        homes = {OWN_HOME_VARIABLE: orders.homes[orders.index], FIRST_HOME_VARIABLE: orders.homes[0]}
        env = ray_env(orders, folder) | homes | quiet_home(self._folder)
        with (self._folder / "output").open("w") as log:
            self._process = subprocess.Popen(command, env=env, stdout=log, stderr=log)

    def await_start(self, called_off: Callable[[], bool]) -> None:
        deadline = time.monotonic() + JOIN_TIMEOUT_S
        while "Ray runtime started" not in self._output() and not called_off():
            self.check()
            if time.monotonic() > deadline:
                raise RayFailed(f"it gave no answer in {JOIN_TIMEOUT_S} s")
            time.sleep(0.1)
        # `ray start` goes on without these, if a SIGTERM has ended them.
        with contextlib.suppress(psutil.NoSuchProcess):
            for child in psutil.Process(self._process.pid).children():
                with contextlib.suppress(psutil.NoSuchProcess):
                    if (name := child.name()) in ("raylet", "gcs_server"):
                        self._vital[child.pid] = name

    def check(self) -> None:
        if ended := [name for pid, name in self._vital.items() if not is_alive(pid)]:
            raise RayFailed(f"its {ended[0]} has ended")
        if self._process.poll() is not None:
            lines = [line for line in self._output().splitlines() if line.strip()]
            raise RayFailed("\n  ".join(["it has ended, with this output:", *lines[-SHOWN_LINES:]]))

    def remove(self) -> None:
        """Once its processes have been ended."""
        self._process.poll()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _output(self) -> str:
        return (self._folder / "output").read_text(errors="replace")
