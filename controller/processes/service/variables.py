"""Which variables of a login a service keeps. Others may be secrets that have nothing to do with it. Pure."""

import re
from collections.abc import Collection, Mapping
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


def passed_names(config: Config, folder: Path) -> list[str]:
    """Return the variables that the container takes from its host, as with `-e NAME`."""
    if config.container is None:
        return []
    return [word for word in read_args(config.container.args, folder).values("--env") if "=" not in word]
