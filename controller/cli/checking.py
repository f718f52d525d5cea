"""`tidegate check`."""

import json
import os
from typing import Any

import typer

from tidegate.controller.cli import render
from tidegate.controller.cli.importing import show_notes
from tidegate.controller.cli.sources import Arguments, ConfigOrModel, Service, source_of
from tidegate.controller.errors import Refusal

_UNCHECKED = "parallel.check is false, so this layout need not be among the legal ones"


def check(
    config_or_model: ConfigOrModel,
    arguments: Arguments = None,
    service: Service = None,
    as_json: render.JsonFlag = False,
) -> None:
    """Validate a config, its layout and the engine's flags. Loads no weights; exits 2 on a refusal."""
    from tidegate.controller.config.engine_parser import Parsed, parse_engine_args
    from tidegate.controller.config.resolved import examine
    from tidegate.workers.engines import ENGINES

    result: dict[str, Any]
    notes: list[str] = []
    try:
        resolved = examine(source_of(config_or_model, service, arguments), notes.append)
    except Refusal as refusal:
        result = {"ok": False, "problems": refusal.problems, "notes": notes}
    else:
        config = resolved.config
        parsed = Parsed(resolved.problems) if resolved.problems else parse_engine_args(resolved)
        result = {
            "ok": not parsed.problems,
            "problems": parsed.problems,
            "notes": [*notes, *parsed.notes, *([] if config.parallel.check else [_UNCHECKED])],
            "name": config.deployment_name,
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
    if as_json:
        print(json.dumps(result, indent=2))
        raise typer.Exit(0 if result["ok"] else Refusal.exit_status)
    if not result["ok"]:
        show_notes(notes)
        raise Refusal(*result["problems"])
    print(render.checked(result))


def _unified_bytes() -> int:
    """Return this machine's memory if its GPU shares it. A launch asks its own nodes instead."""
    import psutil

    from tidegate.workers.node import devices

    gpus = devices.gpus(os.environ)
    return psutil.virtual_memory().total if gpus and gpus.integrated else 0
