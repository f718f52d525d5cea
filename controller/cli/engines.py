"""`tidegate install-engine` and `tidegate doctor`."""

import json
import os
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Annotated

import typer

from tidegate.controller.cli import render
from tidegate.controller.errors import Refusal, suggest
from tidegate.workers.spec import ContainerSpec, LaunchError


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
    image: Annotated[str | None, typer.Option(help="Look inside this image; --python is then a path in it.")] = None,
    runtime: Annotated[str, typer.Option(help="docker, podman, or auto: the one that has the image.")] = "auto",
    run_arg: Annotated[
        list[str] | None, typer.Option(help="A word of `container.args`, such as --run-arg=--volume=FORK:/opt/fork.")
    ] = None,
    as_json: render.JsonFlag = False,
) -> None:
    """Say which hooks fit the engine in an interpreter or an image. Loads no weights; exits 2 if no mode works."""
    from tidegate.workers.engines import ENGINES, environments, examination
    from tidegate.workers.runtimes.clients import RUNTIMES
    from tidegate.workers.runtimes.container import passed_env

    if engine is not None:
        _require_known(engine, ENGINES)
    _require_known(runtime, ["auto", *RUNTIMES])
    if image is None and (run_arg or runtime != "auto"):
        raise Refusal("--runtime and --run-arg need --image")
    if image is not None and not image[:1].isalnum():
        raise Refusal(f"--image: {image!r} is not an image's name")
    container = ContainerSpec(image, None if runtime == "auto" else runtime, tuple(run_arg or ())) if image else None
    device = "cpu" if container else environments.local_device()  # it only reads sources, so a container needs no GPU
    interpreters = {}
    absent = []
    for name in [engine] if engine else ENGINES:
        try:
            env = passed_env(container, Path.cwd()) if container else os.environ
            interpreters[name] = environments.find_interpreter(
                ENGINES[name], device, python, env, Path.cwd(), container
            )
        except LaunchError as error:
            absent.append(str(error))
    if not interpreters:
        raise Refusal(*dict.fromkeys(absent))
    results = [examination.examine(interpreter, name) for name, interpreter in interpreters.items()]
    print(json.dumps({"engines": results}, indent=2) if as_json else "\n\n".join(map(render.doctor, results)))
    raise typer.Exit(0 if all(result["fits"] for result in results) else Refusal.exit_status)


def _require_known(word: str, known: Collection[str]) -> None:
    if word not in known:
        raise Refusal(f"{word!r} is not known; {suggest(word, known)}")
