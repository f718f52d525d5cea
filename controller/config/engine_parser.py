"""Have the engine's own parser check `engine_args`, where that engine is on this machine."""

import os
from dataclasses import dataclass

from tidegate.controller.config.loading import shortened
from tidegate.controller.config.resolved import ResolvedConfig
from tidegate.workers.engines import ENGINES, environments, examination
from tidegate.workers.runtimes.container import passed_env
from tidegate.workers.runtimes.run_args import read_args
from tidegate.workers.spec import LaunchError

_OFFLINE = {"HF_HUB_OFFLINE": "1"}


@dataclass(frozen=True)
class Parsed:
    problems: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


def parse_engine_args(resolved: ResolvedConfig) -> Parsed:
    """Have the engine's own parser check `engine_args`.

    An engine or image that is absent, or cannot run here, is no problem: it may be only on the nodes.
    """
    config = resolved.config
    folder = resolved.folder
    scrub = resolved.secrets.scrub
    if not (config.engine_args or config.container):
        return Parsed()
    device = config.device or environments.local_device()
    container = config.container_spec
    notes = read_args(container.args, folder).notes if container else ()
    try:
        env = {**(passed_env(container, folder) if container else os.environ), **config.env, **_OFFLINE}
        python = environments.find_interpreter(ENGINES[config.engine], device, resolved.python, env, folder, container)
        error = config.engine_args and examination.parser_error(python, config.engine, device, config.engine_args)
    except LaunchError as reason:
        unchecked = "the engine has not checked engine_args" if config.engine_args else "the image is not checked"
        return Parsed(notes=(*notes, shortened(scrub(f"{unchecked}: {reason}"))))
    if not error:
        return Parsed(notes=notes)
    problem = shortened(scrub(f"engine_args: {config.engine} refuses them: {error}"))
    if config.adapters:
        return Parsed(notes=(*notes, f"{problem}; an adapter of yours may change that"))
    return Parsed((problem,), notes)
