"""Ray as a child of the agent: as small as it gets, closed to all who lack the token, and silent to the outside."""

import contextlib
import os
import shutil
import site
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

from tidegate.controller.processes.family import RAY_IS_UP
from tidegate.workers.agent.children import RestartedChild, say
from tidegate.workers.runtimes.guard import Guarded
from tidegate.workers.runtimes.reaper import is_alive
from tidegate.workers.spec import Address

START_TIMEOUT_S = 300
RETRY_S = 1
SHOWN_LINES = 6
OBJECT_STORE_BYTES = 80 << 20  # Ray's minimum; only small messages pass through it
# No flag turns these two off: a server for Ray Client, on a fixed port, which `ray start` runs where it finds gRPC,
# and the dashboard's process, for which it waits even when there is no dashboard.
_RAY = (
    "import sys; sys.modules['grpc'] = None; from ray.scripts.scripts import main; from ray._private.node import Node; "
    "Node.start_api_server = lambda *args, **kwargs: None; main()"
)


def ray_env(token_file: Path, spans_hosts: bool) -> dict[str, str]:
    """Return the variables for Ray and for its driver."""
    return {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_memory_monitor_refresh_ms": "0",  # it would kill the actors at 95% of the host's memory
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN_PATH": str(token_file),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1" if spans_hosts else "0",  # 0 keeps it on loopback
        "RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL": "minor",
        "RAY_enable_worker_prestart": "0",  # or it keeps an idle Python for each core
        "RAY_prestart_worker_first_driver": "0",
    }


@dataclass(frozen=True)
class RayNode:
    host: str
    head: Address
    cpus: int | None = None  # None is all
    epoch: str = ""  # it changes when the head has started anew, and the other nodes must too


class RayChild(RestartedChild):
    """It runs as `wanted` says, and starts anew if its raylet or its GCS ends. Only a failed first start is final."""

    def __init__(self, run_folder: Path, home: Path, env: dict[str, str], wanted: Callable[[], RayNode | None]) -> None:
        """Ray's sockets lie in `home`, so that path must be short. Its parent must be private."""
        super().__init__()
        self._up_file = run_folder / RAY_IS_UP
        self._home = home
        self._env = env
        self._wanted = wanted
        self._node: RayNode | None = None
        self._vital_names: dict[int, str] = {}  # by pid
        self._deadline = 0.0
        self.is_up = self.has_been_up = False
        self.endings = 0
        self.failure = ""

    def is_wanted(self) -> bool:
        return not self.failure and self._wanted() is not None

    def start(self) -> Guarded:
        self._node = self._wanted()
        self._deadline = time.monotonic() + START_TIMEOUT_S
        assert self._node is not None
        try:
            self._home.mkdir(exist_ok=True)
            # Unless it finds this file in its home, Ray asks cloud metadata addresses where it runs.
            (self._home / "ray_bootstrap_config.yaml").write_text("{}\n")
            env = {**os.environ, **self._env, "HOME": str(self._home), "PYTHONUSERBASE": site.getuserbase()}
            env.pop("RAY_AUTH_TOKEN", None)  # it would win over the file
            with (self._home / "output").open("w") as log:
                return Guarded(self._command(self._node), env=env, stdout=log, stderr=log)
        except OSError as error:
            self.failure = "" if self.has_been_up else str(error)
            raise

    def fault(self) -> str | None:
        if self._wanted() != self._node:
            return "the head has started anew"
        if not self.is_up:
            return self._await_start()
        return next((f"its {name} has ended" for pid, name in self._vital_names.items() if not is_alive(pid)), None)

    def after_end(self, ending: str) -> float:
        assert self._node is not None
        is_outdated = self._wanted() != self._node
        if not (self.is_up or is_outdated):
            lines = [line for line in self._output().splitlines() if line.strip()]
            ending = "\n  ".join([f"it {ending}, with this output:", *lines[-SHOWN_LINES:]])
        if self.has_been_up or is_outdated:
            say(f"Ray starts again on {self._node.host}: {ending}")
        else:
            self.failure = ending
        wait_s = 0 if self.is_up else RETRY_S
        self.endings += 1
        self.end()
        return wait_s

    def end(self) -> None:
        self.kill()
        self.is_up = False
        self._up_file.unlink(missing_ok=True)
        shutil.rmtree(self._home, ignore_errors=True)

    def _command(self, node: RayNode) -> list[str]:
        if node.host == node.head.host:
            role = ["--head", f"--port={node.head.port}", "--include-dashboard=false", "--no-monitor"]
        else:
            role = [f"--address={node.head}"]
        return [
            *(sys.executable, "-P", "-u", "-c", _RAY, "start", "--block", *role),
            *(f"--node-ip-address={node.host}", f"--temp-dir={self._home}"),
            *(f"--object-store-memory={OBJECT_STORE_BYTES}", "--include-log-monitor=false"),
            *("--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"),  # any that is free
            *([f"--num-cpus={node.cpus}"] if node.cpus else []),
        ]

    def _await_start(self) -> str | None:
        if "Ray runtime started" not in self._output():
            return f"gave no answer in {START_TIMEOUT_S} s" if time.monotonic() > self._deadline else None
        assert self._process is not None
        self._vital_names = {}  # `ray start` goes on without these, if a SIGTERM has ended them
        for child in psutil.Process(self._process.popen.pid).children():
            with contextlib.suppress(psutil.NoSuchProcess):
                if (name := child.name()) in ("raylet", "gcs_server"):
                    self._vital_names[child.pid] = name
        self._up_file.touch()
        self.is_up = self.has_been_up = True
        return None

    def _output(self) -> str:
        with contextlib.suppress(OSError):
            return (self._home / "output").read_text(errors="replace")
        return ""
