"""`tidegate plan`."""

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from tidegate.controller.cli import render
from tidegate.controller.config import units
from tidegate.controller.errors import Refusal


def plan(
    report: Annotated[Path, typer.Argument(help="A boot report, or a deployment's state folder for its newest.")],
    context: Annotated[str | None, typer.Option(metavar="TOKENS", help="As max_context_tokens; may be auto.")] = None,
    chunk: Annotated[str | None, typer.Option(metavar="TOKENS", help="Exactly this chunk size.")] = None,
    floor: Annotated[str | None, typer.Option(metavar="SIZE", help="As memory.floor.")] = None,
    json_output: render.JsonFlag = False,
) -> None:
    """Say whether a context, chunk or floor would fit, from a boot's report. Exits 2 if not."""
    from tidegate.controller.admin import views
    from tidegate.controller.admin.client import as_json
    from tidegate.controller.budget import plans, reports

    changes: dict[str, Any] = {}
    if context is not None:
        changes["context_tokens"] = None if context.lower() == "auto" else _parse("context", _tokens, context)
    if chunk is not None:
        changes["max_chunk_tokens"] = changes["min_chunk_tokens"] = _parse("chunk", _tokens, chunk)
    if floor is not None:
        changes["floor_bytes"] = _parse("floor", units.parse_bytes, floor)
    loaded = reports.load(report)
    try:
        budget = plans.plan(loaded, dataclasses.replace(loaded.request, **changes))
    except Refusal as refusal:
        result = {"fits": False, "problems": refusal.problems, "budget": None}
        print(json.dumps(result, indent=2) if json_output else f"It does not fit: {refusal}")
        raise typer.Exit(refusal.exit_status) from None
    plain = as_json(views.budget(budget, loaded))
    result = {"fits": True, "problems": (), "budget": plain}
    print(json.dumps(result, indent=2) if json_output else f"It fits.\n\n{render.budget(plain)}")


def _tokens(text: str) -> int:
    if not 0 < (count := units.parse_tokens(text)) < 1 << 31:
        raise ValueError(f"it must be from 1 to {(1 << 31) - 1}")
    return count


def _parse(flag: str, parse: Callable[[str], int], text: str) -> int:
    try:
        return parse(text)
    except ValueError as error:
        raise Refusal(f"--{flag}: {error}") from None
