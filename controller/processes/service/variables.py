"""Which variables of a login a service keeps. Others may be secrets that have nothing to do with it. Pure."""

import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from tidegate.controller.config.recipes.running.environment import FOR_AN_ENGINE
from tidegate.controller.config.schema import Config
from tidegate.workers.runtimes.run_args import read_args

_FOR_TOOLS = re.compile(
    r"PATH|LANG|LC_ALL|TZ|CC|CXX|CPATH|LIBRARY_PATH|(REQUESTS|CURL)_CA_BUNDLE|(?i:(https?|all|no)_proxy)|"
    r"XDG_(CONFIG|DATA)_HOME|(DOCKER|CONTAINERS?|SSL_CERT|MODELSCOPE|AWS|RUNAI)_\w+|TIDEGATE_(?!SERVICE|SOURCE)\w+"
)


def kept(env: Mapping[str, str], passed_names: Collection[str]) -> dict[str, str]:
    return {
        name: value
        for name, value in env.items()
        if name in passed_names or FOR_AN_ENGINE.fullmatch(name) or _FOR_TOOLS.fullmatch(name)
    }


def passed_names(models: Iterable[Config], folder: Path) -> list[str]:
    """Return the variables that the containers take from their host, as with `-e NAME`."""
    containers = [read_args(config.container.args, folder) for config in models if config.container]
    return [word for args in containers for word in args.values("--env") if "=" not in word]
