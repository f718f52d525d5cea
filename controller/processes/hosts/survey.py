"""What a host has, and which other hosts it reaches. It runs before Tidegate is there, and changes nothing."""

import contextlib
import dataclasses
import json
import os
import platform
import shutil
import socket
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tidegate.controller.processes.hosts.orders import is_locked, open_folder, run_folder, say
from tidegate.controller.state.leases import Lease, busy_ports, read_leases, user_folder
from tidegate.workers.node.interfaces import GID_INDEX, GLOO, HCA, NCCL, Interface, RdmaPort, interfaces, rdma_ports

CONNECT_TIMEOUT_S = 5
COMMAND_TIMEOUT_S = 60
_HAS_MODULE = "import importlib.util, sys; sys.exit(importlib.util.find_spec(sys.argv[1]) is None)"


@dataclass(frozen=True)
class Needs:
    """What one model needs of a host."""

    engine: str
    pythons: list[str]  # those that may have the engine
    env: dict[str, str]  # what they need to find it
    image: str | None
    env_files: list[str]  # the container's
    runtimes: list[str]  # one of them must have the image
    model_folder: str | None


@dataclass(frozen=True)
class Provisions:
    """What a host has of those."""

    pythons: list[str]
    has_installed_engine: bool  # from `install-engine`
    engine_problems: list[str]
    model_problems: list[str]


@dataclass(frozen=True)
class Questions:
    name: str
    home: str  # of the machine that asks
    models: list[Needs]
    state_folder: str | None  # None for the default
    listeners: dict[str, tuple[str, int]]  # those that the config sets, by key
    names: list[str]  # to look up


@dataclass(frozen=True)
class Platform:
    python: str  # such as 3.12
    machine: str
    abi: str
    glibc: str

    @classmethod
    def local(cls) -> "Platform":
        python = ".".join(platform.python_version_tuple()[:2])
        return cls(python, platform.machine(), sysconfig.get_config_var("SOABI"), platform.libc_ver()[1])


@dataclass(frozen=True)
class Survey:
    identity: str
    platform: Platform
    python: str
    home: str
    has_our_home: bool
    cache: str
    cached: list[str]
    free_bytes: int  # for the cache
    run_folder: str
    running: dict[str, Any] | None  # the orders of a deployment of that name
    state_folder: str
    models: list[Provisions]
    gpus: int | None
    interfaces: list[Interface]
    rdma: list[RdmaPort]
    reached_at: str | None  # by SSH
    resolved: dict[str, str]
    settings: dict[str, str]  # the host's own for NCCL and gloo
    ports: list[int]  # free ones, which take connections until the survey ends
    leases: list[Lease]
    busy_ports: list[int]  # on its loopback
    problems: list[str]


def identity() -> str:
    """Return a text that is the same for two processes that share their loopback."""
    return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {Path('/proc/self/ns/net').readlink()}"


def main() -> None:
    if sys.platform != "linux":
        sys.exit(f"it runs {platform.system()}, and a host must run Linux")
    listeners = [socket.create_server(("", 0), backlog=1024) for _ in range(2)]
    plain = json.loads(sys.stdin.buffer.readline())
    questions = Questions(**plain | {"models": [Needs(**needs) for needs in plain["models"]]})
    say(dataclasses.asdict(_survey(questions, [listener.getsockname()[1] for listener in listeners])))
    for line in sys.stdin.buffer:
        with ThreadPoolExecutor(64) as pool:
            say(list(pool.map(_fault, json.loads(line))))


def _survey(asked: Questions, ports: list[int]) -> Survey:
    home = Path.home()
    folder = run_folder(asked.name)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or home / ".cache", "tidegate")
    state = Path(_expanded(asked.state_folder, asked) if asked.state_folder else user_folder(), asked.name)
    problems = []
    running = None
    try:
        if is_locked(open_folder(folder)):
            running = json.loads((folder / "orders").read_bytes())
    except FileNotFoundError:
        pass
    except OSError as error:
        problems.append(f"cannot use {folder}: {error}")
    for what, path in {"its cache": cache / "hosts", "state_dir": state, "its temporary files": folder}.items():
        if not (_nearest(path).is_dir() and os.access(_nearest(path), os.W_OK | os.X_OK)):
            problems.append(f"{what}: cannot write to {path}")
    resolved = {}
    for name in asked.names:
        with contextlib.suppress(OSError, UnicodeError):
            resolved[name] = socket.gethostbyname(name)
    listing = _output(["nvidia-smi", "-L"])
    return Survey(
        identity=identity(),
        platform=Platform.local(),
        python=os.path.realpath(sys.executable),
        home=str(home),
        has_our_home=os.access(asked.home, os.X_OK),
        cache=str(cache / "hosts"),
        cached=[path.name for path in cache.glob("hosts/*")],
        free_bytes=shutil.disk_usage(_nearest(cache / "hosts")).free,
        run_folder=str(folder),
        running=running,
        state_folder=str(state),
        models=[_provisions(needs, asked, cache) for needs in asked.models],
        gpus=None if listing is None else len([line for line in listing.splitlines() if line.startswith("GPU")]),
        interfaces=interfaces(),
        rdma=rdma_ports(),
        reached_at=next(iter(os.environ.get("SSH_CONNECTION", "").split()[2:]), None),
        resolved=resolved,
        settings=_settings(asked),
        ports=ports,
        leases=read_leases(),
        busy_ports=busy_ports(),
        problems=[*problems, *_listening_problems(asked)],
    )


def _provisions(needs: Needs, asked: Questions, cache: Path) -> Provisions:
    paths = {name: ":".join(_expanded(part, asked) for part in value.split(":")) for name, value in needs.env.items()}
    env = {**os.environ, **paths}
    model_problems = []
    if needs.model_folder:
        config = Path(_expanded(needs.model_folder, asked), "config.json")
        if not os.access(config, os.R_OK):
            model_problems.append(f"model: cannot read {config}")
    return Provisions(
        pythons=[
            python
            for python in needs.pythons
            if _output([_expanded(python, asked), "-P", "-c", _HAS_MODULE, needs.engine], env) is not None
        ],
        has_installed_engine=any(cache.glob(f"engines/{needs.engine}-*/.complete")),
        engine_problems=list(_container_problems(needs)),
        model_problems=model_problems,
    )


def _container_problems(needs: Needs) -> Iterator[str]:
    runtimes = list(filter(shutil.which, needs.runtimes))
    if needs.image and not runtimes:
        yield f"container: it has no {' or '.join(needs.runtimes)} on its PATH"
    elif needs.image and all(_output([runtime, "image", "inspect", needs.image]) is None for runtime in runtimes):
        if working := [runtime for runtime in runtimes if _output([runtime, "info"]) is not None]:
            yield f"container: it has no image {needs.image}; run `{working[0]} pull {needs.image}` there"
        else:
            yield f"container: `{runtimes[0]} info` fails for this user; run that there to see why"


def _listening_problems(asked: Questions) -> Iterator[str]:
    for key, (host, port) in asked.listeners.items():
        try:
            socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
        except OSError as error:
            yield f"{key}: cannot serve on {host}:{port}: {(error.strerror or str(error)).partition(' (')[0]}"


def _settings(asked: Questions) -> dict[str, str]:
    def read(*paths: str) -> dict[str, str]:
        lines = []
        for path in paths:
            with contextlib.suppress(OSError):
                lines += Path(_expanded(path, asked)).read_text("utf-8-sig", "replace").splitlines()
        return dict(line.strip().partition("=")[::2] for line in lines if "=" in line)

    first, *others = (read(*needs.env_files).items() for needs in asked.models)
    in_every_container = {name: value for name, value in first if all((name, value) in other for other in others)}
    stated = read("/etc/nccl.conf", "~/.nccl.conf") | dict(os.environ) | in_every_container
    return {name: value for name, value in stated.items() if name in (GLOO, NCCL, HCA, GID_INDEX)}


def _fault(target: tuple[str, int]) -> str | None:
    try:
        socket.create_connection((target[0], target[1]), CONNECT_TIMEOUT_S).close()
    except OSError as error:
        return error.strerror or str(error)
    return None


def _output(command: list[str], env: dict[str, str] | None = None) -> str | None:
    """Return the command's output, or None if it fails."""
    try:
        return subprocess.check_output(
            command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=env, timeout=COMMAND_TIMEOUT_S
        ).decode(errors="replace")
    except (OSError, subprocess.SubprocessError):
        return None


def _expanded(path: str, asked: Questions) -> str:
    if Path(path).is_relative_to(asked.home) and not os.access(asked.home, os.X_OK):
        return str(Path.home() / Path(path).relative_to(asked.home))
    return os.path.expanduser(path)  # noqa: PTH111 (Path.expanduser raises on an unknown user)


def _nearest(path: Path) -> Path:
    return next(filter(os.path.exists, (path, *path.parents)))  # Path.exists may raise
