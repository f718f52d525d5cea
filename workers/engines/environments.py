"""Find the interpreter that has an engine, and build one where there is none."""

import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from tidegate.workers.engines.base import Engine
from tidegate.workers.runtimes.container import ImagePython
from tidegate.workers.runtimes.interpreter import HostPython, Interpreter
from tidegate.workers.spec import ContainerSpec, LaunchError, LaunchSpec

_UNRESOLVED = re.compile(r"No matching distribution found for (.+)|Cannot install (.+) because")
_COMPLETE = ".complete"
_HAS_MODULE = "import importlib.util, sys; sys.exit(importlib.util.find_spec(sys.argv[1]) is None)"


def local_device() -> str:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not shutil.which("nvidia-smi"):
        return "cpu"
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60)
    return "cuda" if listing.returncode == 0 and "GPU" in listing.stdout else "cpu"


def for_launch(engine: Engine, spec: LaunchSpec, env: Mapping[str, str]) -> Interpreter:
    """No container is started for this. The preflight sees whether the image has the engine."""
    folder = Path(spec.folder)
    if spec.container:
        return ImagePython(
            spec.container, spec.python, spec.device, env, folder, spec.model, spec.boot_timeout_s, spec.node_env()
        )
    return find_interpreter(engine, spec.device, spec.python, env, folder, None)


def find_interpreter(
    engine: Engine,
    device: str,
    configured: str | None,
    env: Mapping[str, str],
    folder: Path,
    container: ContainerSpec | None,
) -> Interpreter:
    """Return an interpreter that has the engine, on this machine or in the image."""
    if container is None:
        return HostPython(find_python(engine, device, configured, env), env, folder)
    python = ImagePython(container, configured, device, env, folder)
    # A setup may take minutes, so it runs for this question only if the image itself lacks the engine.
    bare = [ImagePython(replace(container, setup=()), configured, device, env, folder)] if container.setup else []
    if all(candidate.run(["-c", _HAS_MODULE, engine.name]).returncode for candidate in (*bare, python)):
        raise LaunchError(f"python: {python} has no {engine.name} installed")
    return python


def find_python(engine: Engine, device: str, configured: str | None, env: Mapping[str, str]) -> Path:
    """Take the configured interpreter; else Tidegate's own, if it has the engine; else that of `install-engine`."""
    if configured is not None:
        if (executable := shutil.which(configured, path=env.get("PATH"))) is None:
            raise LaunchError(f"python: {configured} is not an executable file")
        if not _has_engine(executable, engine, env):
            raise LaunchError(f"python: {configured} has no {engine.name} installed")
        return Path(executable)
    if _has_engine(sys.executable, engine, env):
        return Path(sys.executable)
    # A config may move the engine's caches, and `install-engine` has not seen that.
    for variables in (env, {**env, "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", "")}):
        folder = _managed_folder(engine, device, variables)
        if (folder / _COMPLETE).exists():
            return folder / "bin/python"
    raise LaunchError(
        f"{engine.name} is not installed for {device}: run `tidegate install-engine {engine.name} --device {device}`, "
        "or set `python:` to an interpreter that has it"
    )


def install(engine: Engine, device: str, announce: Callable[[str], None]) -> Path:
    """Returns the environment's interpreter. A finished environment is kept; an interrupted one is taken up again."""
    folder = _managed_folder(engine, device, os.environ)
    steps = engine.install_steps(device)
    python = folder / "bin/python"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if (folder / _COMPLETE).exists() and python.exists():
            return python
        announce(f"Building an environment for {engine.name} on {device} in {folder}")
        _run([sys.executable, "-m", "venv", "--upgrade" if python.exists() else "--symlinks", str(folder)])
        for number, step in enumerate(steps, 1):
            announce(f"Step {number} of {len(steps)}: {step.title}")
            _run([str(python), "-m", "pip", "install", "--no-compile", "--no-warn-conflicts", *step.arguments])
        (folder / _COMPLETE).touch()
    return python


def _managed_folder(engine: Engine, device: str, env: Mapping[str, str]) -> Path:
    cache = Path(env.get("XDG_CACHE_HOME") or Path(env.get("HOME") or Path.home(), ".cache"))
    recipe = hashlib.sha256(repr([step.arguments for step in engine.install_steps(device)]).encode()).hexdigest()[:8]
    return cache / "tidegate/engines" / f"{engine.name}-{device}-{recipe}"


def _has_engine(python: str, engine: Engine, env: Mapping[str, str]) -> bool:
    try:
        done = subprocess.run([python, "-P", "-c", _HAS_MODULE, engine.name], env=env, capture_output=True, timeout=120)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise LaunchError(f"python: cannot run {python}: {error}") from error
    if done.returncode > 1:
        raise LaunchError(f"python: {python} must be Python 3.11 or later: {done.stderr.decode(errors='replace')}")
    return done.returncode == 0


def _run(command: list[str]) -> None:
    # Standard output is kept for the result. Packages on the caller's path must not count as installed.
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    unresolved = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=env, errors="replace") as run:
        for line in run.stdout or ():
            sys.stderr.write(line)
            unresolved += ["".join(groups) for groups in _UNRESOLVED.findall(line)]
    if run.returncode and unresolved:
        raise LaunchError(
            f"pip cannot resolve {unresolved[-1]} for this machine from your package index, so the engine is not "
            "installed. Use an index that has it, or install the engine your own way and set `python:`"
        )
    if run.returncode:
        raise LaunchError(
            f"`{' '.join(command[1:4])}` failed with status {run.returncode}; its error is above. "
            "Run this again to resume"
        )
