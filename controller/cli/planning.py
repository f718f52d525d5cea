"""`tidegate plan`."""

import dataclasses
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tidegate.controller.admin import admin_pb2 as pb
from tidegate.controller.admin.client import Target, admin_client, as_json
from tidegate.controller.cli import remote, render
from tidegate.controller.cli.finding import Admin, Name, admin_address
from tidegate.controller.config import units
from tidegate.controller.errors import Refusal

if TYPE_CHECKING:
    from tidegate.controller.config.schema import Memory


def plan(
    report: Annotated[
        Path | None,
        typer.Argument(help="A boot report, or a state folder for its newest. By default, the running deployment's."),
    ] = None,
    kv: Annotated[str | None, typer.Option(metavar="SIZE", help="As memory.kv: a size, `N tokens` or auto.")] = None,
    context: Annotated[str | None, typer.Option(metavar="TOKENS", help="As max_context_tokens; may be auto.")] = None,
    chunk: Annotated[str | None, typer.Option(metavar="TOKENS", help="Exactly this chunk size.")] = None,
    floor: Annotated[str | None, typer.Option(metavar="SIZE", help="As memory.floor.")] = None,
    model: remote.Model = "",
    name: Name = None,
    admin: Admin = None,
    token_file: remote.TokenFile = None,
    tls_ca: remote.TlsCa = None,
    json_output: render.JsonFlag = False,
) -> None:
    """Say whether a KV cache, context, chunk or floor would fit, from a boot's report. Exits 2 if not."""
    from tidegate.controller.admin import views
    from tidegate.controller.budget import plans, reports
    from tidegate.controller.cli import state_folder

    with tempfile.NamedTemporaryFile(prefix="boot-", suffix=".json") as copy:
        if report is None:
            report = Path(copy.name)
            report.write_bytes(_running_report(Target(admin_address(admin, name), token_file, tls_ca), model))
        elif model and report.is_dir():
            report = state_folder.part_of(report, model, None)
        loaded = reports.load(report)
    changes: dict[str, Any] = {}
    if kv is not None:
        changes["kv"] = _memory("kv", kv).kv
    if context is not None:
        changes["context_tokens"] = None if context.lower() == "auto" else _parse("context", _tokens, context)
    if chunk is not None:
        changes["max_chunk_tokens"] = changes["min_chunk_tokens"] = _parse("chunk", _tokens, chunk)
    if floor is not None:
        changes["floor_bytes"] = _memory("floor", floor).floor_bytes(loaded.unified_bytes)
    try:
        budget = plans.plan(loaded, dataclasses.replace(loaded.request, **changes))
    except Refusal as refusal:
        result = {"fits": False, "problems": refusal.problems, "budget": None}
        print(json.dumps(result, indent=2) if json_output else f"It does not fit: {refusal}")
        raise typer.Exit(refusal.exit_status) from None
    plain = as_json(views.budget(budget, loaded))
    result = {"fits": True, "problems": (), "budget": plain}
    print(json.dumps(result, indent=2) if json_output else f"It fits.\n\n{render.budget(plain)}")


def _running_report(target: Target, model: str) -> bytes:
    with admin_client(target) as client:
        return client.GetBootReport(pb.GetBootReportRequest(model=model), timeout=remote.READ_TIMEOUT_S).file


def _memory(key: str, text: str) -> "Memory":
    """Read a flag as the config reads that key of `memory`."""
    from tidegate.controller.config.loading import parse_config

    try:
        return parse_config({"model": "any", "memory": {key: text}}).memory
    except Refusal as refusal:
        raise Refusal(str(refusal).replace(f"memory.{key}", f"--{key}")) from None


def _tokens(text: str) -> int:
    count = units.parse_tokens(text)
    if not 0 < count < 1 << 31:
        raise ValueError(f"it must be from 1 to {(1 << 31) - 1}")
    return count


def _parse(flag: str, parse: Callable[[str], int], text: str) -> int:
    try:
        return parse(text)
    except ValueError as error:
        raise Refusal(f"--{flag}: {error}") from None
