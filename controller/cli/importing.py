"""`tidegate import`."""

import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from tidegate.controller.cli import render
from tidegate.controller.cli.sources import Arguments, Service, source_of
from tidegate.controller.errors import Refusal

Recipe = Annotated[
    str | None,
    typer.Argument(
        metavar="FILE",
        help="A launch script, a compose file, a systemd unit, a recipe or a config of llama-swap. "
        "- is standard input. With --running, a process id or a container.",
    ),
]
Running = Annotated[bool, typer.Option("--running", help="Read an engine that runs now, in place of a file.")]


def import_recipe(
    file: Recipe = None,
    arguments: Arguments = None,
    service: Service = None,
    running: Running = False,
    as_json: render.JsonFlag = False,
) -> None:
    """Print the config for a launch command, script, compose file, unit or recipe, or for an engine that runs now."""
    from tidegate.controller.config.documents import STANDARD_INPUT, read_text
    from tidegate.controller.config.loading import load_recipe, parse_config
    from tidegate.controller.config.recipes.running.reading import import_running

    if running:
        if service is not None or arguments:
            raise Refusal("--running takes one process id or container, and neither --service nor arguments")
        imported = import_running(file, os.environ)
        parse_config(imported.config)
    elif file is None:
        raise Refusal("name a file to import, or - for standard input, or give --running")
    else:
        path = STANDARD_INPUT if file == "-" else Path(file)
        imported = load_recipe(read_text(path), path, source_of(file, service, arguments))
    if as_json:
        print(json.dumps(imported._asdict(), indent=2))
        return
    print(as_yaml(imported.config), end="", flush=True)
    show_notes(imported.notes)


def as_yaml(config: dict[str, Any]) -> str:
    import yaml

    return yaml.safe_dump(config, sort_keys=False, width=sys.maxsize)


def show_notes(notes: Iterable[str]) -> None:
    for note in notes:
        print(f"Note: {note}", file=sys.stderr)
