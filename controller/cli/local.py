"""Commands that need no running controller."""

import json
import os
import shlex
import shutil
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any

import typer

from tidegate.controller.cli import render
from tidegate.controller.errors import Refusal, suggest
from tidegate.workers.spec import LaunchError

_UNCHECKED = "parallel.check is false, so this layout need not be among the legal ones"

ConfigOrModel = Annotated[
    str,
    typer.Argument(metavar="CONFIG_OR_MODEL", help="A YAML or JSON config, a model's folder, or its name on the hub."),
]


def serve(config_or_model: ConfigOrModel) -> None:
    """Run the controller: on RAY_ADDRESS or in a Ray job, or else on an embedded Ray."""
    from tidegate.controller.processes.family import program

    os.execv(sys.executable, [*program("parent"), config_or_model, _own_command()])


def check(config_or_model: ConfigOrModel, as_json: render.JsonFlag = False) -> None:
    """Validate a config, its layout and the engine's flags. Loads no weights; exits 2 on a refusal."""
    from tidegate.controller.config.engine_parser import Parsed, parse_engine_args
    from tidegate.controller.config.resolved import examine
    from tidegate.workers.engines import ENGINES

    result: dict[str, Any]
    try:
        resolved = examine(config_or_model)
    except Refusal as refusal:
        result = {"ok": False, "problems": refusal.problems}
    else:
        config, parsed = (
            resolved.config,
            Parsed(resolved.problems) if resolved.problems else parse_engine_args(resolved),
        )
        result = {
            "ok": not parsed.problems,
            "problems": parsed.problems,
            "notes": [*parsed.notes, *([] if config.parallel.check else [_UNCHECKED])],
            "name": config.deployment_name,
            "engine": config.engine,
            "model": config.model,
            "attention": "mla" if resolved.model.shape.mla else "gqa",
            "parallel": config.parallel.model_dump(),
            "legal": resolved.verdict.legal,
            "max_context_tokens": config.max_context_tokens,
            "max_chunk_tokens": config.launch_chunk_tokens(config.device) or ENGINES[config.engine].usual_chunk_tokens,
            "floor_bytes": config.memory.floor,
            "limit_bytes": config.memory.limit,
        }
    if as_json:
        print(json.dumps(result, indent=2))
        raise typer.Exit(0 if result["ok"] else Refusal.exit_status)
    if not result["ok"]:
        raise Refusal(*result["problems"])
    print(render.checked(result))


def install_engine(
    name: Annotated[str, typer.Argument(help="sglang or vllm.")],
    device: Annotated[str, typer.Option(help="cpu, cuda, or auto: cuda where there is an NVIDIA GPU.")] = "auto",
) -> None:
    """Build an engine's environment for this machine in your cache folder, and print its interpreter."""
    from tidegate.workers.engines import ENGINES, environments

    _require_known(name, ENGINES)
    _require_known(device, ["auto", "cpu", "cuda"])
    device = environments.local_device() if device == "auto" else device
    print(environments.install(ENGINES[name], device, lambda line: print(f"==> {line}", file=sys.stderr, flush=True)))


def doctor(
    engine: Annotated[str | None, typer.Argument(help="sglang or vllm; by default, each that is installed.")] = None,
    python: Annotated[
        str | None, typer.Option(help="The engine's interpreter; by default, the one that `serve` takes.")
    ] = None,
    as_json: render.JsonFlag = False,
) -> None:
    """Say which hooks fit the engine in an interpreter. Loads no weights; exits 2 on a misfit."""
    from tidegate.workers.engines import ENGINES, environments, examination

    if engine is not None:
        _require_known(engine, ENGINES)
    interpreters, absent = {}, []
    for name in [engine] if engine else ENGINES:
        try:
            interpreters[name] = environments.find_python(
                ENGINES[name], environments.local_device(), python, os.environ
            )
        except LaunchError as error:
            absent.append(str(error))
    if not interpreters:
        raise Refusal(*dict.fromkeys(absent))
    found = [examination.examine(interpreter, name) for name, interpreter in interpreters.items()]
    print(json.dumps({"engines": found}, indent=2) if as_json else "\n\n".join(map(render.doctor, found)))
    raise typer.Exit(0 if all(result["fits"] for result in found) else Refusal.exit_status)


def _require_known(word: str, known: Collection[str]) -> None:
    if word not in known:
        raise Refusal(f"{word!r} is not known; {suggest(word, known)}")


def _own_command() -> str:
    on_path, own = shutil.which("tidegate"), Path(sys.argv[0])
    return shlex.quote(str(own)) if own.name == "tidegate" and not (on_path and own.samefile(on_path)) else "tidegate"
