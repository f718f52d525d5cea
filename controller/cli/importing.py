"""`tidegate import`."""

import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from tidegate.controller.cli import render
from tidegate.controller.cli.sources import Arguments, Service, source_of

Recipe = Annotated[
    str, typer.Argument(metavar="FILE", help="A launch script, a compose file or a recipe. - is standard input.")
]


def import_recipe(
    file: Recipe, arguments: Arguments = None, service: Service = None, as_json: render.JsonFlag = False
) -> None:
    """Print the config for a launch command, script, compose file or recipe. Runs nothing and needs no model."""
    from tidegate.controller.config.documents import STANDARD_INPUT, read_text
    from tidegate.controller.config.loading import load_recipe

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
