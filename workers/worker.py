"""One node's share of an engine. A plain class: the controller wraps it in a Ray actor with several threads."""

import os
import shutil
import tempfile
import threading
import time
from pathlib import Path

from tidegate.adapters.messages import Failure, Knobs, Message
from tidegate.adapters.settings import Settings
from tidegate.workers import environments, network, staging
from tidegate.workers.engines import ENGINES
from tidegate.workers.hub import Hub
from tidegate.workers.lease import HoldLease
from tidegate.workers.process import EngineProcess
from tidegate.workers.spec import LaunchError, LaunchSpec, WorkerView

_MAX_SOCKET_FOLDER_CHARS = 60  # a Unix socket's path holds 107


class Worker:
    def __init__(self) -> None:
        self._launch: _Launch | None = None
        self._changing = threading.Lock()

    def free_port(self) -> int:
        return network.free_port()

    def start(self, spec: LaunchSpec) -> None:
        """Start the engine, in place of any earlier one."""
        with self._changing:
            if self._launch is not None:
                self._launch.end()
            self._launch = _Launch(spec)

    def observe(self, wait_s: float = 0, knobs_version: int | None = None) -> WorkerView:
        """Waits until every rank here has a question, or has applied `knobs_version`, or something is wrong."""
        launch = self._current()
        if knobs_version is None:
            launch.hub.await_questions(wait_s)
        else:
            launch.hub.await_knobs(knobs_version, wait_s)
        if ending := launch.process.ending():
            launch.hub.report(Failure(None, f"the engine {ending}"))
        return launch.hub.view(launch.serving())

    def answer(self, message: Message) -> None:
        self._current().hub.answer(message)

    def deliver(self, knobs: Knobs, timeout_s: float) -> None:
        """Only for the first worker: the engine carries the knobs to all ranks."""
        launch = self._current()
        launch.lease.note(knobs)
        launch.deliver(knobs, timeout_s)

    def renew_hold(self) -> None:
        self._current().lease.renew()

    def logs(self, lines: int, rank: int | None = None) -> list[str]:
        """With `rank`, leaves out the lines that the engine has marked as another rank's."""
        if (launch := self._launch) is None:
            return []
        kept = [line for line in launch.process.output() if rank is None or launch.engine.rank_of(line) in (None, rank)]
        return kept[-lines:]

    def drain(self) -> bool:
        """Have the engine finish its requests and leave. Call it again until it returns true."""
        return self._launch is None or self._launch.drain()

    def stop(self) -> None:
        with self._changing:
            if self._launch is not None:
                self._launch.end()

    def _current(self) -> "_Launch":
        if self._launch is None:
            raise LaunchError("this worker has started no engine")
        return self._launch


class _Launch:
    def __init__(self, spec: LaunchSpec) -> None:
        self.spec = spec
        self.engine = ENGINES[spec.engine]
        self._serving = self._draining = self._ended = False
        self._asked_at = 0.0
        self.lease = HoldLease(self.deliver)
        self.env = _engine_env(spec)
        python = environments.find_python(self.engine, spec.device, spec.python, self.env)
        if spec.node_rank == 0:
            try:  # or another server on that port would pass for ours
                network.try_bind(spec.listen)
            except OSError as error:
                raise LaunchError(f"listen: cannot serve on {spec.listen}: {error.strerror}") from error

        short_enough = len(tempfile.gettempdir()) <= _MAX_SOCKET_FOLDER_CHARS
        self._folder = Path(tempfile.mkdtemp(prefix="tidegate-", dir=None if short_enough else "/tmp"))
        socket_path, site = self._folder / "link", self._folder / "site"
        self.hub = Hub(socket_path, spec.ranks)
        try:
            adapters = staging.stage(site, spec.adapters)
            settings = Settings(
                spec.engine,
                spec.device,
                str(socket_path),
                adapters,
                spec.limit_bytes,
                spec.boot_timeout_s,
                spec.probe,
                spec.observe,
            )
            self.env = self.engine.default_env(spec, self._folder) | self.env | settings.as_env()
            self.env["PYTHONPATH"] = _prepend(site, self.env.get("PYTHONPATH"))
            self.env["PATH"] = _prepend(
                python.parent, self.env.get("PATH")
            )  # engines run ninja and the like from there
            command = [str(python), *self.engine.arguments(spec)]
            self.process = EngineProcess(command, self.env, Path(spec.folder), Path(spec.log_path))
        except OSError as error:
            self._clear()
            raise LaunchError(f"cannot start the engine: {error}") from error

    def deliver(self, knobs: Knobs, timeout_s: float = 60) -> None:
        self.engine.deliver(self.spec, self.env, knobs, timeout_s)

    def serving(self) -> bool:
        if self.spec.node_rank == 0 and not self._serving and time.monotonic() > self._asked_at + 1:
            self._asked_at = time.monotonic()  # the engine logs every request
            self._serving = network.answers(f"http://{self.spec.listen.reachable()}{self.engine.ready_path}")
        return self._serving

    def drain(self) -> bool:
        if not self._draining:  # a second signal would make the engine drop its requests
            self._draining = True
            self.process.terminate()
        time.sleep(0.1)
        return self.process.ending() is not None

    def end(self) -> None:
        if not self._ended:
            self._ended = True
            self.lease.cancel()
            self.process.kill()
            self._clear()

    def _clear(self) -> None:
        self.hub.close()
        shutil.rmtree(self._folder, ignore_errors=True)


def _engine_env(spec: LaunchSpec) -> dict[str, str]:
    """The worker's own environment, made fit for an engine, with the operator's `env` on top."""
    env = dict(os.environ, PYTHONUNBUFFERED="1")
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process compiles thousands of modules again
    if interface := network.interface_of(spec.node_address):
        env.setdefault("GLOO_SOCKET_IFNAME", interface)
        if interface == "lo":
            env.setdefault("NCCL_SOCKET_IFNAME", interface)
    if spec.device == "cpu":
        ranks_here = len(spec.ranks) * spec.node_addresses.count(spec.node_address)
        env["OMP_NUM_THREADS"] = str(max(1, len(os.sched_getaffinity(0)) // ranks_here))  # Ray has set it to 1
    return env | spec.env


def _prepend(folder: Path, search_path: str | None) -> str:
    return os.pathsep.join(filter(None, [str(folder), search_path]))
