"""`tidegate check`."""

import json
import os
from typing import TYPE_CHECKING, Any

import typer

from tidegate.controller.cli import render
from tidegate.controller.cli.importing import show_notes
from tidegate.controller.cli.sources import Arguments, ConfigOrModel, Service, source_of
from tidegate.controller.errors import Refusal

if TYPE_CHECKING:
    from tidegate.controller.config.resolved import ResolvedConfig

_UNCHECKED = "parallel.check is false, so this layout need not be among the legal ones"


def check(
    config_or_model: ConfigOrModel,
    arguments: Arguments = None,
    service: Service = None,
    as_json: render.JsonFlag = False,
) -> None:
    """Validate a config, its layout and the engine's flags. Loads no weights; exits 2 on a refusal."""
    from tidegate.controller.config.engine_parser import Parsed, parse_engine_args
    from tidegate.controller.config.entries import with_prefix
    from tidegate.controller.config.resolved import examine

    result: dict[str, Any]
    notes: list[str] = []
    try:
        resolved = examine(source_of(config_or_model, service, arguments), notes.append)
    except Refusal as refusal:
        result = {"ok": False, "problems": refusal.problems, "notes": notes}
    else:
        problems = list(resolved.problems)
        models = []
        for model in resolved.models:
            parsed = Parsed() if resolved.problems else parse_engine_args(model)
            problems += (with_prefix(model.model_name, problem) for problem in parsed.problems)
            own_notes = [*parsed.notes, *([] if model.config.parallel.check else [_UNCHECKED])]
            notes += (with_prefix(model.model_name, note) for note in own_notes)
            models.append(_facts(model))
        result = {"ok": not problems, "problems": problems, "notes": notes, "name": resolved.config.deployment_name}
        result |= {"models": models} if resolved.entries else models[0]
    if as_json:
        print(json.dumps(result, indent=2))
        raise typer.Exit(0 if result["ok"] else Refusal.exit_status)
    if not result["ok"]:
        show_notes(notes)
        raise Refusal(*result["problems"])
    print(render.checked(result))


def _facts(resolved: "ResolvedConfig") -> dict[str, Any]:
    from tidegate.workers.engines import ENGINES

    config = resolved.config
    return {
        **(resolved.listing.model_dump() if resolved.listing else {}),
        "engine": config.engine,
        "model": config.model,
        "attention": "mla" if resolved.model.shape.mla else "gqa",
        "parallel": config.parallel.model_dump(exclude={"check"}),
        "legal": resolved.verdict.legal,
        "max_context_tokens": config.max_context_tokens,
        "max_chunk_tokens": config.launch_chunk_tokens(config.device) or ENGINES[config.engine].usual_chunk_tokens,
        "floor_bytes": config.memory.floor_bytes(0 if config.device == "cpu" else _unified_bytes()),
        "limit_bytes": config.memory.limit,
    }


def _unified_bytes() -> int:
    """Return this machine's memory if its GPU shares it. A launch asks its own nodes instead."""
    import psutil

    from tidegate.workers.node import devices

    gpus = devices.gpus(os.environ)
    return psutil.virtual_memory().total if gpus and gpus.integrated else 0
