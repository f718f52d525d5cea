"""One node's weight daemon. It outlasts the engine's launches, and ends with its worker."""

import dataclasses
import time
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
        self._spec = spec
        self._kind = engine.weight_daemon
        self._ready_at_ns: int | None = None
        self._scratch = scratch = staging.Scratch(SOCKET_NAME_CHARS)
        self.place = DaemonPlace(scratch.run, spec.daemon_ports, network.free_port())
        self._log_path = Path(spec.log_path).with_name(f"weights-{spec.node_rank}.log")
        try:
            settings = dataclasses.replace(staging.stage_for(spec, scratch), daemon_floor_bytes=spec.floor_bytes)
            env = {
                **engine.default_env(spec, scratch.run),
                **spec.compiler_env,
                **python.env,
                **self._kind.env(self.place),
            }
            launcher = engine.arguments(dataclasses.replace(spec, model=python.path_of(spec.model), disk=None))
            arguments = self._kind.arguments(launcher, spec, self.place)
            scrub = (Secrets.among(env, launcher) | Secrets.in_commands(spec.setup)).scrub
            arguments, concealed = staging.conceal(arguments, scrub)
            self.process = python.start(arguments, env | concealed | settings.as_env(), scratch, self._log_path, scrub)
        except OSError as error:
            scratch.remove()
            raise LaunchError(f"cannot start the weight daemon: {error}") from error

    def reason_to_reload(self, spec: LaunchSpec) -> str:
        """Say why it is not known to have the weights that such a launch would load. Return nothing if it has them."""
        if not self.view().ready or self._ready_at_ns is None:
            return "the daemon has ended, or had not finished loading"
        loaded_from = self._spec.origin
        origin = spec.origin
        if loaded_from is None or origin is None:
            return "the preflight has not found where they come from"
        before = _settings(self._spec)
        if changed := [name for name, value in _settings(spec).items() if value != before[name]]:
            return f"{changed[0]} has changed"
        return origin.change_since(loaded_from, self._ready_at_ns)

    def view(self) -> DaemonView:
        if ending := self.process.ending():
            return DaemonView(False, str(self._log_path), ending, tuple(self.process.output()[-SHOWN_LINES:]))
        if self._ready_at_ns is None and self._kind.is_ready(self._spec, self.place):
            self._ready_at_ns = time.time_ns()
        return DaemonView(self._ready_at_ns is not None, str(self._log_path))

    def end(self) -> bool:
        """End the daemon, and return whether every process is gone."""
        gone = self.process.kill()
        self._scratch.remove()
        return gone


def _settings(spec: LaunchSpec) -> dict[str, object]:
    """Return those that the loaded tensors may depend on. Some of a model's buffers go by the sizes of a launch."""
    return {
        "the model": spec.model,
        "the engine": (spec.engine, spec.engine_version, spec.python, spec.device),
        "the container or its setup": spec.container,
        "the GPUs": spec.visible_devices,
        "the layout": spec.layout,
        "engine_args": spec.engine_args,
        "env": spec.env,
        "an adapter": spec.adapters,
        "the context, the chunk or the most requests": (spec.context_tokens, spec.max_chunk_tokens, spec.max_requests),
    }
