"""One node's weight daemon. It outlasts the engine's launches, and ends with the worker."""

import dataclasses
import os
from pathlib import Path

from tidegate.workers.engines import ENGINES
from tidegate.workers.engines.daemons import DaemonPlace
from tidegate.workers.node import network
from tidegate.workers.runtimes import staging
from tidegate.workers.runtimes.interpreter import Interpreter
from tidegate.workers.runtimes.secrecy import Secrets
from tidegate.workers.spec import DaemonView, LaunchError, LaunchSpec

SHOWN_LINES = 100
SOCKET_NAME_CHARS = 64


class WeightDaemon:
    def __init__(self, spec: LaunchSpec, python: Interpreter) -> None:
        engine = ENGINES[spec.engine]
        self._spec, self._kind, self._origin = spec, engine.weight_daemon, _origin(spec)
        self._ready = False
        self._scratch = scratch = staging.Scratch(SOCKET_NAME_CHARS)
        self.place = DaemonPlace(scratch.run, spec.daemon_ports, network.free_port())
        self._log_path = Path(spec.log_path).with_name(f"weights-{spec.node_rank}.log")
        try:
            settings = dataclasses.replace(staging.stage_for(spec, scratch), daemon_floor_bytes=spec.floor_bytes)
            env = {**engine.default_env(spec, scratch.run), **python.env, **self._kind.env(self.place)}
            launcher = engine.arguments(dataclasses.replace(spec, model=python.path_of(spec.model)))
            arguments = self._kind.arguments(launcher, spec, self.place)
            scrub = (Secrets.among(env, launcher) | Secrets.in_commands(spec.setup)).scrub
            self.process = python.start(arguments, env | settings.as_env(), scratch, self._log_path, scrub)
        except OSError as error:
            scratch.remove()
            raise LaunchError(f"cannot start the weight daemon: {error}") from error

    def holds(self, spec: LaunchSpec) -> bool:
        """Whether it has the weights that such a launch would load."""
        return self.view().ready and _origin(spec) == self._origin

    def view(self) -> DaemonView:
        if ending := self.process.ending():
            return DaemonView(False, str(self._log_path), ending, tuple(self.process.output()[-SHOWN_LINES:]))
        self._ready = self._ready or self._kind.is_ready(self._spec, self.place)
        return DaemonView(self._ready, str(self._log_path))

    def end(self) -> bool:
        """Returns whether every process is gone."""
        gone = self.process.kill()
        self._scratch.remove()
        return gone


def _origin(spec: LaunchSpec) -> object:
    """All that the loaded tensors may depend on. Some of a model's buffers go by the sizes of a launch."""
    build = (spec.engine, spec.engine_version, spec.python, spec.container, spec.env, spec.adapters, spec.device)
    sizes = (spec.context_tokens, spec.max_chunk_tokens, spec.max_requests)
    return build, spec.model, _stamps(spec.model), spec.layout, spec.engine_args, sizes


def _stamps(model: str) -> list[tuple[str, int, int]]:
    """Of the files in the model's folder, if it is one on this host."""
    try:
        stats = {entry.name: entry.stat() for entry in list(os.scandir(model)) if entry.is_file()}
    except OSError:
        return []
    return sorted((name, own.st_size, own.st_mtime_ns) for name, own in stats.items())
