"""The Python inside an image, and an engine that runs in a container of it."""

import contextlib
import os
import re
import resource
import secrets
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import psutil

from tidegate.workers.runtimes import clients, container_init, mounts, reaper, run_line, staging
from tidegate.workers.runtimes.guard import capture, describe_end, guarded
from tidegate.workers.runtimes.interpreter import Interpreter
from tidegate.workers.runtimes.lifeline import Ending, Lifeline
from tidegate.workers.runtimes.process import EngineProcess
from tidegate.workers.runtimes.run_args import RunArgs, read_args
from tidegate.workers.runtimes.secrecy import Secrets
from tidegate.workers.runtimes.staging import Scratch
from tidegate.workers.spec import ContainerSpec, LaunchError

GRACE_S = 3  # for the init to end its container, before the runtime is told to
SETUP_TIMEOUT_S = 1800  # where there is no launch to take `boot_timeout_s` from
_INIT = """import sys; sys.path.insert(0, sys.argv[1]); \
from tidegate.workers.runtimes.container_init import main; main(sys.argv[2])"""
_NODE_VARIABLE = re.compile(
    r"(NCCL|TORCH_NCCL|GLOO|UCX|NVSHMEM|HF_HUB|HF_XET)_(?!VERSION$)\w+|TP_SOCKET_IFNAME|(VLLM|SGLANG)_HOST_IP"
    r"|HF_TOKEN|HUGGING_FACE_HUB_TOKEN|HF_ENDPOINT|TRANSFORMERS_OFFLINE|DO_NOT_TRACK|(?i:(https?|all|no)_proxy)"
    r"|MAX_JOBS|(FLASHINFER_)?NVCC_THREADS|TORCHINDUCTOR_COMPILE_THREADS|CMAKE_BUILD_PARALLEL_LEVEL"
)


class ImagePython(Interpreter):
    def __init__(
        self,
        container: ContainerSpec,
        python: str | None,
        device: str,
        env: Mapping[str, str],
        folder: Path,
        model: str | None = None,
        setup_timeout_s: float = SETUP_TIMEOUT_S,
        node_env: Mapping[str, str] = os.environ,
    ) -> None:
        """With `model`, its containers have that and the caches, as for a launch."""
        self._image = container.image
        self._python = python or "python3"
        self._folder = folder
        self._args = read_args(container.args, folder)
        if self._args.problems:
            raise LaunchError("; ".join(self._args.problems))
        self._client = clients.find_client(container)
        self._node = _this_node(device, node_env)
        self.env = env
        self.image = self._client.image
        self._setup = container.setup
        self.image_env = self._client.image_env
        if container.setup:
            self.timeout_s += setup_timeout_s
        self._storage = mounts.storage(model, self._args, env, self._client.image.id) if model else mounts.Storage()

    def __str__(self) -> str:
        return f"{self._python} in {self._image}"

    def path_of(self, model: str) -> str:
        return str(mounts.host_folder(model, self._args) or model)

    def start(
        self,
        arguments: Sequence[str],
        env: Mapping[str, str],
        scratch: Scratch,
        log_path: Path,
        scrub: Callable[[str], str],
    ) -> EngineProcess:
        command, lifeline, removal = self._prepare(arguments, env, scratch, stays=True)
        try:
            return ContainerProcess(command, lifeline, removal, self._folder, log_path, scrub, scratch)
        except OSError:
            lifeline.cut()
            raise

    def _run(self, arguments: Sequence[str], given: str, scratch: Scratch) -> subprocess.CompletedProcess[str]:
        command, lifeline, removal = self._prepare(arguments, self.env, scratch, stays=False, given=given)
        done = None
        try:
            done = capture(guarded(command, scratch.root, removal), self.timeout_s)
        finally:
            lifeline.cut()
            if done is None or done.returncode:
                _remove_after_grace(lifeline, removal)
        if lifeline.ending and lifeline.ending.setup_command:
            secrets_here = Secrets.among(self.env) | Secrets.in_commands(self._setup)
            raise LaunchError(secrets_here.scrub(_describe_setup_failure(lifeline.ending)))
        if lifeline.reached:
            return done
        complaint = " ".join(done.stderr.split())
        if "Unknown option: -P" in complaint:
            raise LaunchError(f"python: {self} must be Python 3.11 or later")
        raise LaunchError(f"container: {Path(self._client.program).name} cannot start {self}: {complaint}")

    def _prepare(
        self, arguments: Sequence[str], env: Mapping[str, str], scratch: Scratch, stays: bool, given: str = ""
    ) -> tuple[list[str], Lifeline, tuple[str, ...]]:
        """Return the client's command, the lifeline, and the command that removes the container."""
        staging.stage_modules(scratch.site, (container_init, reaper))
        scratch.share()
        name = f"tidegate-{secrets.token_hex(6)}"
        path = scratch.run / "lifeline"
        writable = map(mounts.in_place, (scratch.run, *scratch.borrowed))
        shared = [mounts.in_place(scratch.site, read_only=True), *writable, *self._storage.mounts]
        command = [
            *(self._client.program, "run", f"--name={name}"),
            *run_line.run_flags(self._client, self._node, self._args, env, shared),
            *(f"--entrypoint={self._python}", self._image, "-PSc", _INIT, str(scratch.site), str(path)),
        ]
        order = {
            "setup": self._setup,
            "arguments": arguments,
            "given": given,
            "env": {**run_line.gpu_env(self._node, self._args, env), **env},
            "site": str(scratch.site),
            "caches": self._storage.caches,
            "mounted": [str(mount.target) for mount in self._args.mounts],
            "stays": stays,
        }
        return command, Lifeline(path, order), self._client.removal(name)


class ContainerProcess(EngineProcess):
    """Its own process is the runtime's client, which only carries the output."""

    def __init__(
        self,
        command: Sequence[str],
        lifeline: Lifeline,
        removal: tuple[str, ...],
        folder: Path,
        log_path: Path,
        scrub: Callable[[str], str],
        scratch: Scratch,
    ) -> None:
        self._lifeline = lifeline
        super().__init__(command, os.environ, folder, log_path, scrub, scratch.root, removal)

    def pids(self) -> list[int]:
        return [self._lifeline.pid] if self._lifeline.pid else []

    def launcher_pid(self) -> int | None:
        return self._lifeline.pid or None

    def ending(self) -> str | None:
        ending = self._lifeline.ending
        if ending and ending.setup_command:
            return f"did not start: {self._scrub(_describe_setup_failure(ending))}"
        if ending:
            return describe_end(ending.code)
        client = super().ending()
        return client and f"lost its container: `{Path(self.handle.removal[0]).name} run` {client}"

    def terminate(self) -> None:
        if not self._lifeline.terminate():  # it has not started yet
            super().terminate()

    def kill(self) -> bool:
        pid = self._lifeline.pid
        started_ticks = reaper.started_ticks(pid)
        self._lifeline.cut()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(GRACE_S)
        gone = all([super().kill(), clients.remove(self.handle.removal)])
        return gone and not (reaper.is_alive(pid) and reaper.started_ticks(pid) == started_ticks)


def _remove_after_grace(lifeline: Lifeline, removal: Sequence[str]) -> None:
    deadline = time.monotonic() + GRACE_S
    while reaper.is_alive(lifeline.pid) and time.monotonic() < deadline:
        time.sleep(0.05)
    clients.remove(removal)


def _describe_setup_failure(ending: Ending) -> str:
    summary = f"container.setup: `{ending.setup_command}` {describe_end(ending.code)}"
    return "\n  ".join([summary, *filter(None, ending.last_lines)])


def passed_env(container: ContainerSpec, folder: Path, node_env: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Return what a container gets of this node's variables, and those that the operator's args name."""
    usual = {name: value for name, value in node_env.items() if _NODE_VARIABLE.fullmatch(name)}
    without_paths = {name: value for name, value in usual.items() if not value.startswith("/")}
    return without_paths | _stated_env(read_args(container.args, folder), node_env)


def _stated_env(args: RunArgs, node_env: Mapping[str, str]) -> dict[str, str]:
    try:
        files = [Path(path).read_text("utf-8-sig", "replace") for path in args.values("--env-file")]
    except OSError as error:
        raise LaunchError(f"container.args: --env-file {error.filename}: {error.strerror}") from error
    lines = [line.lstrip() for text in files for line in text.splitlines()]
    stated = (line.partition("=") for line in (*lines, *args.values("--env")) if not line.startswith("#"))
    return {name: value if equals else node_env[name] for name, equals, value in stated if equals or name in node_env}


def _this_node(device: str, node_env: Mapping[str, str]) -> run_line.Node:
    given = tuple(filter(None, node_env.get(run_line.VISIBLE, "").split(",")))
    limits = {
        name.removeprefix("RLIMIT_").lower(): limit for name, limit in vars(resource).items() if "RLIMIT_" in name
    }
    return run_line.Node(
        gpus=(given or None) if device == "cuda" else (),
        infiniband=Path("/dev/infiniband").is_dir(),
        memory_bytes=psutil.virtual_memory().total,
        hard_limits={name: resource.getrlimit(number)[1] for name, number in limits.items()},
    )
