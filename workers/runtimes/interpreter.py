"""The Python that has an engine, and how to run it."""

import os
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType

from tidegate.workers.runtimes import staging
from tidegate.workers.runtimes.guard import capture, guarded
from tidegate.workers.runtimes.process import EngineProcess
from tidegate.workers.runtimes.staging import Scratch
from tidegate.workers.spec import Image, LaunchError

TIMEOUT_S = 120


class Interpreter(ABC):
    env: Mapping[str, str]  # all that Tidegate sets; an image has its own beneath
    image: Image | None = None
    image_env: Mapping[str, str] = {}
    timeout_s: float = TIMEOUT_S  # for `run`

    def run(
        self, arguments: Sequence[str], given: str = "", modules: Sequence[ModuleType] = ()
    ) -> subprocess.CompletedProcess[str]:
        """Run it to its end, where it can import `tidegate.adapters` and `modules`. `given` is its standard input."""
        try:
            with Scratch() as scratch:
                staging.stage_package(scratch.site)
                staging.stage_modules(scratch.site, modules)
                return self._run(["-P", *arguments], given, scratch)
        except subprocess.TimeoutExpired as error:
            raise LaunchError(f"python: {self} gave no answer in {self.timeout_s:.0f} s") from error
        except OSError as error:
            raise LaunchError(f"python: cannot run {self}: {error}") from error

    def path_of(self, model: str) -> str:
        """Return what the engine calls that model."""
        return model

    @abstractmethod
    def start(
        self,
        arguments: Sequence[str],
        env: Mapping[str, str],
        scratch: Scratch,
        log_path: Path,
        scrub: Callable[[str], str],
    ) -> EngineProcess: ...

    @abstractmethod
    def _run(self, arguments: Sequence[str], given: str, scratch: Scratch) -> subprocess.CompletedProcess[str]: ...


class HostPython(Interpreter):
    def __init__(self, path: Path, env: Mapping[str, str], folder: Path) -> None:
        self._path = path
        self.env = env
        self._folder = folder

    def __str__(self) -> str:
        return str(self._path)

    def start(
        self,
        arguments: Sequence[str],
        env: Mapping[str, str],
        scratch: Scratch,
        log_path: Path,
        scrub: Callable[[str], str],
    ) -> EngineProcess:
        command = [str(self._path), *arguments]
        return EngineProcess(command, self._with_paths(env, scratch), self._folder, log_path, scrub, scratch.root)

    def _run(self, arguments: Sequence[str], given: str, scratch: Scratch) -> subprocess.CompletedProcess[str]:
        if not os.access(self._path, os.X_OK):  # behind a shell, this would pass for the program's own failure
            raise OSError(f"{self._path} is missing, or is not executable")
        (stdin := scratch.root / "stdin").write_text(given, errors="replace")
        command = ["/bin/sh", "-c", 'exec "$@" <"$0"', str(stdin), str(self._path), *arguments]
        folder = self._folder if self._folder.is_dir() else None
        env = self._with_paths(self.env, scratch)
        return capture(guarded(command, scratch.root, ()), self.timeout_s, cwd=folder, env=env)

    def _with_paths(self, env: Mapping[str, str], scratch: Scratch) -> dict[str, str]:
        first = {"PYTHONPATH": scratch.site, "PATH": self._path.parent}  # engines run ninja and the like from there
        paths = {name: os.pathsep.join(filter(None, [str(folder), env.get(name)])) for name, folder in first.items()}
        return {**env, **paths}
