"""The arguments with which `serve`, `check`, `apply` and `import` name what to read."""

from typing import Annotated

import typer

from tidegate.controller.config.source import Source

ConfigOrModel = Annotated[
    str,
    typer.Argument(
        metavar="CONFIG_OR_MODEL", help="A config, a launch script or recipe, a model's folder, or its name on the hub."
    ),
]
Arguments = Annotated[list[str] | None, typer.Argument(metavar="[-- ARGUMENTS]", help="A launch script's arguments.")]
Service = Annotated[str | None, typer.Option(metavar="NAME", help="The service to take from a compose file.")]


def source_of(config_or_model: str, service: str | None, arguments: list[str] | None) -> Source:
    return Source(config_or_model, service, tuple(arguments or ()))
