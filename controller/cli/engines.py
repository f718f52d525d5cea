"""`tidegate install-engine` and `tidegate doctor`."""

import json
import os
import sys
from collections.abc import Collection
from typing import Annotated

import typer

from tidegate.controller.cli import render
from tidegate.controller.errors import Refusal, suggest
from tidegate.workers.spec import LaunchError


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
