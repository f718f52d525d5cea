"""Have the engine's own parser check `engine_args`, where that engine is on this machine."""

import os
from dataclasses import dataclass

from tidegate.controller.config.loading import shortened
from tidegate.controller.config.resolved import ResolvedConfig
from tidegate.workers.engines import ENGINES, environments, examination
from tidegate.workers.spec import LaunchError


@dataclass(frozen=True)
class Parsed:
    problems: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


def parse_engine_args(resolved: ResolvedConfig) -> Parsed:
    """An engine that is absent, or cannot be imported here, is no problem: it may be only on the nodes."""
    config, scrub = resolved.config, resolved.secrets.scrub
    if not config.engine_args:
        return Parsed()
    device, env = config.device or environments.local_device(), {**os.environ, **config.env}
    try:
        python = environments.find_python(ENGINES[config.engine], device, resolved.python, env)
        error = examination.parser_error(python, config.engine, device, config.engine_args, env, resolved.folder)
    except LaunchError as reason:
        return Parsed(notes=(shortened(scrub(f"the engine has not checked engine_args: {reason}")),))
    if error is None:
        return Parsed()
    said = shortened(scrub(f"engine_args: {config.engine} refuses them: {error}"))
    return Parsed(notes=(f"{said}; an adapter of yours may change that",)) if config.adapters else Parsed((said,))
