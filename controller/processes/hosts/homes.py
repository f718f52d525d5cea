"""A script's `~` and `$HOME` are spelled out as this machine's home, which the hosts may not have. Pure."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tidegate.controller.config.schema import Config
from tidegate.controller.processes.hosts.survey import Survey
from tidegate.workers.runtimes.run_args import read_args

_HOST_PATH_FLAGS = ("-v", "--volume", "--mount", "--env-file")


def is_foreign(home: str, surveys: Sequence[Survey]) -> bool:
    """Tell whether some host lacks that home. It is not foreign if any host shares it, beside a home of its own."""
    is_shared = any(survey.has_our_home and survey.home != home for survey in surveys)
    is_everywhere = all(survey.has_our_home for survey in surveys)
    return not (is_shared or is_everywhere)


def moved(path: str, home: str, new_home: str) -> str:
    return new_home + path.removeprefix(home) if path == home or path.startswith(f"{home}/") else path


def moved_env(env: Mapping[str, str], home: str, new_home: str) -> dict[str, str]:
    """Return the variables that change with the home."""
    new = {name: ":".join(moved(part, home, new_home) for part in value.split(":")) for name, value in env.items()}
    return {name: value for name, value in new.items() if value != env[name]}


def host_env(config: Config, env: Mapping[str, str]) -> Mapping[str, str]:
    """Return the variables whose paths are on the host. For a container, those are the hub's mounted folders."""
    if config.container is None:
        return env
    args = read_args(config.container.args, Path("/"))
    return {name: env[name] for name in ("HF_HOME", "HF_HUB_CACHE") if name in env and not args.mount_over(env[name])}


def moved_keys(config: Config, home: str) -> dict[str, Any]:
    """Return a model's keys that name something on a host, with `~` for that home. A container's own paths stay."""
    paths = {"model": config.model, "python": config.python}
    keys: dict[str, Any] = {}
    if container := config.container:
        del paths["python"]
        if read_args(container.args, Path("/")).mount_over(config.model):
            del paths["model"]
        source = re.compile(rf"(^|^-v|^--volume=|^--env-file=|\bsource=|\bsrc=){re.escape(home)}(?=[/:,]|$)")
        args = [
            source.sub(r"\1~", word) if before in _HOST_PATH_FLAGS or word.startswith(_HOST_PATH_FLAGS) else word
            for before, word in zip(["", *container.args], container.args, strict=False)
        ]
        keys["container"] = container.model_dump(exclude_unset=True) | {"args": args}
    return keys | {key: moved(path, home, "~") for key, path in paths.items() if path}
