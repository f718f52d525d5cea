"""One generation of the engine on one node: its staged adapters, its processes, and the link to its ranks."""

import dataclasses
import os
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from tidegate.adapters.memory.host import driver_pool, host_pool
from tidegate.adapters.memory.recorder import read_steps
from tidegate.adapters.protocol.messages import Capabilities, Failure, Go, Holding, Knobs, Message
from tidegate.workers.engines import ENGINES, canary, environments
from tidegate.workers.engines.canary import CanaryResult
from tidegate.workers.node import network
from tidegate.workers.node.oom import OomWatch
from tidegate.workers.runtimes import staging
from tidegate.workers.runtimes.boot_record import BootRecord
from tidegate.workers.runtimes.compilers import CompileWatch
from tidegate.workers.runtimes.container import passed_env
from tidegate.workers.runtimes.guard import KILL_TIMEOUT_S
from tidegate.workers.runtimes.lease import HoldLease
from tidegate.workers.runtimes.rank_server import RankServer
from tidegate.workers.runtimes.secrecy import Secrets
from tidegate.workers.runtimes.usage import LOOK_EVERY_S, GpuWatch, HostUsage, tree_bytes
from tidegate.workers.spec import ADMIN_TOKEN_VARIABLE, Footprint, LaunchError, LaunchSpec, Trouble, WorkerView

READY_POLL_S = 0.2  # no more often, since the engine logs every request


class Launch:
    def __init__(self, spec: LaunchSpec) -> None:
        self.spec = spec
        self.started_ns = time.time_ns()
        self.engine = ENGINES[spec.engine]
        self._serving = self._draining = self._gone = False
        self._ending = threading.Lock()
        self._oom = OomWatch(spec.floor_bytes)
        self._compilers = CompileWatch()
        self._host_usage, self._gpus = HostUsage(), GpuWatch()
        self._asked_at = 0.0
        self._imports_bytes: int | None = None
        self._canary: threading.Thread | None = None
        self.canary_result: CanaryResult | None = None
        self.canary_tokens = 0
        self.record = BootRecord()
        self.footprint: Footprint | None = None
        self.lease = HoldLease(self.deliver)
        python = environments.for_launch(self.engine, spec, engine_env(spec))
        self.image_env = python.image_env  # it lies beneath `env`
        if spec.node_rank == 0:
            try:  # or another server on that port would pass for ours
                network.try_bind(spec.listen)
            except OSError as error:
                raise LaunchError(f"listen: cannot serve on {spec.listen}: {error.strerror}") from error

        borrowed = [Path(spec.disk.root)] if spec.disk else []
        self._scratch = scratch = staging.Scratch(borrowed=borrowed)
        self.rank_server = RankServer(scratch.run / staging.LINK, spec.ranks)
        try:
            self._settings = settings = staging.stage_for(spec, scratch)
            for rank in spec.ranks:  # or they would belong to a container's user, and be closed to the worker
                Path(settings.steps_path(rank)).touch()
            self.env = {
                "TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC": str(spec.step_timeout_s),  # or NCCL's watchdog gets 8 minutes
                **self.engine.default_env(spec, scratch.run),
                **spec.compiler_env,
                **python.env,
                **settings.as_env(),
            }
            arguments = self.engine.arguments(dataclasses.replace(spec, model=python.path_of(spec.model)))
            self._scrub = (Secrets.among(self.env, spec.engine_args) | Secrets.in_commands(spec.setup)).scrub
            arguments, concealed = staging.conceal(arguments, self._scrub)
            self.process = python.start(arguments, self.env | concealed, scratch, Path(spec.log_path), self._scrub)
        except OSError as error:
            self._clear()
            raise LaunchError(f"cannot start the engine: {error}") from error
        threading.Thread(target=self._report_end, name="launcher", daemon=True).start()

    @property
    def holder_path(self) -> str:
        return self._settings.holder_path

    def deliver(self, knobs: Knobs, timeout_s: float = 60) -> None:
        self.engine.deliver(self.spec, self.env, knobs, timeout_s)

    def inherit(self, serving: "Launch") -> None:
        """Take what a full standby has in common with the generation that serves, and passes on to its own."""
        self.record, self._imports_bytes = serving.record, serving._imports_bytes
        self.canary_result, self.canary_tokens = serving.canary_result, serving.canary_tokens

    def take_over(self, spec: LaunchSpec) -> None:
        """Become the launch of that spec, for which this one has stood by."""
        self.spec, self._oom = spec, OomWatch(spec.floor_bytes)
        self.process.move_log(Path(spec.log_path))

    def answer(self, message: Message) -> None:
        if isinstance(message, Capabilities):  # the first answer of a boot
            self._imports_bytes = tree_bytes(self.process.launcher_pid())
        self.record.note(list(self.rank_server.view(serving=False).questions.values()), message)
        if isinstance(message, Go):
            self._note_footprint([confirmed.holding for confirmed in self.record.confirmations])
        self.rank_server.answer(message)

    def measure_parked(self, ranks: Mapping[int, Holding]) -> None:
        """Note a full standby's footprint."""
        deadline = time.monotonic() + LOOK_EVERY_S
        while self.spec.device != "cpu" and not self.view().gpus and time.monotonic() < deadline:
            time.sleep(READY_POLL_S)
        view = self.view()
        self._note_footprint(list(ranks.values()))
        reserved_bytes = {rank: holding.own_bytes + holding.shared_bytes for rank, holding in ranks.items()}
        self._note_driver(view, reserved_bytes, max(holding.shared_bytes for holding in ranks.values()))

    def check(self) -> None:
        """Report the processes that have ended."""
        self.rank_server.check_ranks()
        if ending := self.process.ending():
            self.rank_server.report(Failure(None, f"the engine {ending}"))

    def view(self) -> WorkerView:
        self.check()
        view = self.rank_server.view(self.is_serving())
        self._oom.look([*self.process.pids(), *self.rank_server.pids().values()], healthy=not view.troubles)
        view = dataclasses.replace(
            view,
            troubles=tuple(map(self.without_secrets, view.troubles)),
            generation=self.spec.generation,
            steps={rank: read_steps(self._settings.steps_path(rank)) for rank in self.spec.ranks},
            oom_killed=self._oom.killed,
            log_path=self.spec.log_path,
            starved_bytes=self._oom.starved_bytes,
            host_bytes=self._host_usage.size_bytes(self.process.launcher_pid()),
            imports_bytes=self._imports_bytes,
            host_available_bytes=min(host_pool().available_bytes, driver_pool().available_bytes),
            gpus=self._gpus.readings(
                self.rank_server.pids(), {rank: sample.reading for rank, (sample, _) in view.samples.items()}
            ),
            compiling=self._compilers.ranks(
                self.rank_server.pids(), {rank: sample for rank, (sample, _) in view.samples.items()}
            ),
        )
        if self.footprint and self.footprint.driver_bytes is None:
            self._note_driver(view, {rank: sample.reading.reserved_bytes for rank, (sample, _) in view.samples.items()})
        return dataclasses.replace(view, footprint=self.footprint)

    def canary(self, key: str | None, long_tokens: int, wait_s: float) -> CanaryResult | None:
        """Begin it, unless it has begun. Return None if it is not over within the wait."""

        def run() -> None:
            self.canary_result = canary.ask(self.spec.listen, key, long_tokens, self.spec.boot_timeout_s)

        if self._canary is None:
            self.canary_tokens = long_tokens
            self._canary = threading.Thread(target=run, name="canary", daemon=True)
            self._canary.start()
        self._canary.join(wait_s)
        return self.canary_result

    def answers(self, timeout_s: float) -> bool:
        """Tell whether the engine answers with anything at all, since a paused one says that it is not ready."""
        return network.answers(self._ready_url, timeout_s, errors_too=True)

    @property
    def _ready_url(self) -> str:
        return self.engine.ready_url(self.spec.listen)

    def is_serving(self) -> bool:
        if self.spec.node_rank == 0 and not self._serving and time.monotonic() > self._asked_at + READY_POLL_S:
            self._asked_at = time.monotonic()
            self._serving = self.engine.is_ready(self.spec.listen)
        return self._serving

    @property
    def has_ended(self) -> bool:
        return self._gone

    def drain(self) -> bool:
        if not self._draining:  # a second signal would make the engine drop its requests
            self._draining = True
            self.process.terminate()
        time.sleep(0.1)
        return self.process.ending() is not None

    def end(self) -> bool:
        """End the engine, and return whether every process is gone."""
        with self._ending:
            if not self._gone:
                self.lease.cancel()
                self._gone = self.process.kill()
                self._clear()
        return self._gone

    def end_ranks(self) -> bool:
        """Begin `end`, and return whether the ranks are gone. Other processes and a container may take longer."""
        ending = threading.Thread(target=self.end, name="ending", daemon=True)
        ending.start()
        if self.rank_server.await_end(KILL_TIMEOUT_S):
            return True
        ending.join()
        return self._gone

    def without_secrets(self, trouble: Trouble) -> Trouble:
        failure = trouble.failure
        cause, detail = self._scrub(failure.cause), self._scrub(failure.detail)
        return Trouble(trouble.time, dataclasses.replace(failure, cause=cause, detail=detail))

    def _report_end(self) -> None:
        """Wake whoever observes the launch. A rank's end does that through its link."""
        self.process.await_launcher()
        self.check()

    def _note_footprint(self, ranks: Sequence[Holding]) -> None:
        if (host_bytes := tree_bytes(self.process.launcher_pid(), with_shared=False)) is None:
            return
        is_on_cpu = self.spec.device == "cpu"
        self.footprint = Footprint(
            host_bytes,
            0 if is_on_cpu else max((rank.own_bytes for rank in ranks), default=0),
            0 if is_on_cpu else None,
            any(rank.shared_bytes for rank in ranks),
            max((rank.fixed_bytes for rank in ranks), default=0),
        )

    def _note_driver(self, view: WorkerView, reserved_bytes: Mapping[int, int], imported_bytes: int = 0) -> None:
        """Note what the ranks hold past their allocators. NVML may leave out memory that another process has made."""
        sizes = [gpu.process_bytes - reserved_bytes[rank] for rank, gpu in view.gpus.items() if gpu.process_bytes]
        driver_bytes = max((size if size > 0 else size + imported_bytes for size in sizes), default=0)
        if self.footprint and driver_bytes > 0:
            self.footprint = dataclasses.replace(self.footprint, driver_bytes=driver_bytes)

    def _clear(self) -> None:
        self.rank_server.close()
        self._gpus.close()
        self._scratch.remove()


def engine_env(spec: LaunchSpec) -> dict[str, str]:
    """Return the node's environment, made fit for an engine, with the operator's `env` on top."""
    if spec.container:
        env = passed_env(spec.container, Path(spec.folder), spec.node_env())
    else:
        env = spec.node_env()
        env.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process compiles thousands of modules again
        env.pop(ADMIN_TOKEN_VARIABLE, None)
    env["PYTHONUNBUFFERED"] = "1"
    if interface := network.interface_of(spec.node_address):
        env.setdefault("GLOO_SOCKET_IFNAME", interface)
        if interface == "lo":
            env.setdefault("NCCL_SOCKET_IFNAME", interface)
    if spec.device == "cpu":
        ranks_here = len(spec.ranks) * spec.node_addresses.count(spec.node_address)
        env["OMP_NUM_THREADS"] = str(max(1, len(os.sched_getaffinity(0)) // ranks_here))
    return env | spec.env
