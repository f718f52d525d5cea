"""Start an interpreter for each expected child at once, and hand it the child when `multiprocessing` spawns that."""

import contextlib
import contextvars
import importlib.util
import os
import resource
import socket
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from multiprocessing import spawn
from pathlib import Path
from typing import Any

from tidegate.adapters.patching.hooks import Target
from tidegate.adapters.spawning.messages import Child, Handover, Preparation, receive, send

_LAUNCH = Target("multiprocessing.popen_spawn_posix", "Popen._launch", ("self", "process_obj"))
_SPAWN = Target("multiprocessing.util", "spawnv_passfds", ("path", "args", "passfds"))
_PROGRAM = "from tidegate.adapters.spawning.spare import main; main()"
_LIMITS = [number for name, number in vars(resource).items() if name.startswith("RLIMIT_")]


class Spare:
    def __init__(self, preparation: Preparation) -> None:
        self.module = preparation.child.modules[0]
        self._link, its_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.interpreter = spawn.get_command_line()[:-3]
        with its_end:
            self.process = subprocess.Popen(
                [*self.interpreter, "-c", _PROGRAM, str(its_end.fileno())],
                env={**preparation.child.env, **os.environ},
                pass_fds=[its_end.fileno()],
            )
        send(self._link, preparation)

    def take_over(self, command: list[Any], descriptors: Iterable[int]) -> str | None:
        """Wait for the spare's imports, and have it run the command. Return the reason if it does not."""
        interpreter, words = command[:-3], command[-3:]
        if interpreter != self.interpreter:
            return "the engine has chosen another interpreter"
        numbers = sorted({0, 1, 2, *descriptors})
        limits = {kind: resource.getrlimit(kind) for kind in _LIMITS}
        try:
            send(self._link, Handover(words, numbers, dict(os.environ), limits, os.sched_getaffinity(0)), numbers)
            objection: str | None = receive(self._link)[0]
        except (OSError, EOFError) as error:
            return f"the spare has ended ({error!r})"
        self._link.close()
        return objection

    def dismiss(self) -> None:
        self._link.close()
        self.process.kill()
        self.process.wait()


class Spares:
    def __init__(self, children: Iterable[Child], main_module: str, argv: Sequence[str]) -> None:
        self._waiting = [Spare(Preparation(child, main_module, argv)) for child in children]
        self._at_work: list[Spare] = []  # `subprocess` would reap one that it collects, in place of `multiprocessing`
        self._module = contextvars.ContextVar[str | None]("module", default=None)
        _LAUNCH.wrap(self._launch)
        _SPAWN.wrap(self._spawn)

    def _launch(self, original: Callable[..., None], popen: Any, process: Any) -> None:
        token = self._module.set(getattr(process._target, "__module__", ""))
        try:
            original(popen, process)
        finally:
            self._module.reset(token)

    def _spawn(self, original: Callable[..., int], path: Any, command: list[Any], descriptors: Sequence[int]) -> int:
        module = self._module.get()
        is_resource_tracker = command[-1] != "--multiprocessing-fork"
        if module is None or is_resource_tracker or not self._waiting:
            return original(path, command, descriptors)
        spare = next((spare for spare in self._waiting if spare.module == module), None)
        objection = spare.take_over(command, descriptors) if spare else "no spare has imported it"
        if spare and objection is None:
            self._waiting.remove(spare)
            self._at_work.append(spare)
            return spare.process.pid
        with contextlib.suppress(OSError):
            print(f"tidegate: {module} does its imports only now, since {objection}", file=sys.stderr, flush=True)
        while self._waiting:  # they would hold memory that the ranks are about to measure
            self._waiting.pop().dismiss()
        return original(path, command, descriptors)


def start_spares(children: Sequence[Child]) -> None:
    """Call this in the engine's first process, before Python runs the module that `-m` names."""
    children = [child for child in children if _is_in_this_build(child.modules[0])]
    if children and "-m" in sys.orig_argv:
        Spares(children, sys.orig_argv[sys.orig_argv.index("-m") + 1], sys.argv)


def _is_in_this_build(module: str) -> bool:
    """Look for its file, since finding a submodule would import the package."""
    package, *parts = module.split(".")
    spec = importlib.util.find_spec(package)
    if spec is None or not parts:
        return spec is not None
    return any(Path(folder, *parts).with_suffix(".py").is_file() for folder in spec.submodule_search_locations or ())
