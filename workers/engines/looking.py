"""Put the preflight's question to the engine's interpreter."""

import contextlib
import dataclasses
import json
import re
import time
from collections.abc import Iterator, Sequence

from tidegate.workers.engines.flags import loads_its_own_way, values_of, with_values
from tidegate.workers.engines.inside import hub, look, stamps, weights
from tidegate.workers.node import devices, interfaces, nccl
from tidegate.workers.runtimes.interpreter import Interpreter
from tidegate.workers.runtimes.secrecy import Secrets
from tidegate.workers.spec import LaunchError, LaunchSpec

_MODULES = (look, hub, stamps, weights, devices, interfaces, nccl)
# The flags and JSON keys whose value may be a second model, or a file that shapes the weights.
_NAMES_WEIGHTS = re.compile(r"(model|draft|weights?|checkpoint|(hf-config|param))(-(path|dir|file))?$")


def ask(python: Interpreter, spec: LaunchSpec) -> look.Answer:
    question = look.Question(
        engine=spec.engine,
        model=python.path_of(spec.model),
        revision=last_value("--revision", spec.engine_args),
        download_dir=last_value("--download-dir", spec.engine_args),
        loads_its_own_way=loads_its_own_way(spec.engine_args),
        other_models=other_models(spec.engine_args),
        values=list(_options(spec.engine_args).values()),
        device=spec.device,
        container_started_ns=time.time_ns() if spec.container else None,
    )
    done = python.run(["-m", look.__name__], json.dumps(dataclasses.asdict(question)), _MODULES)
    for line in reversed(done.stdout.splitlines()):  # a start-up patch may print too
        with contextlib.suppress(ValueError, TypeError):
            return look.Answer(**json.loads(line))
    last_error = Secrets.among(python.env).scrub(done.stderr.strip().rpartition("\n")[2])
    raise LaunchError(f"python: {python} gave no answer about {spec.engine}: {last_error}")


def last_value(flag: str, engine_args: Sequence[str]) -> str | None:
    return next(reversed(values_of(flag, engine_args)), None)


def other_models(engine_args: Sequence[str]) -> list[tuple[str, str | None]]:
    """Return each value that may name more weights, with the revision that stands beside it."""
    options = _options(engine_args)
    models = []
    for key, value in options.items():
        if ending := _NAMES_WEIGHTS.search(key):
            revision_keys = (f"{key[: ending.start()]}revision", f"{key.removesuffix('-path')}-revision")
            models.append((value, next(filter(None, map(options.get, revision_keys)), None)))
    return models


def _options(engine_args: Sequence[str]) -> dict[str, str]:
    return dict(pair for flag, value in with_values(engine_args) for pair in _flattened(flag, value))


def _flattened(key: str, value: object) -> Iterator[tuple[str, str]]:
    """vLLM takes `--flag '{"key": "value"}'` and `--flag.key value` alike."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        with contextlib.suppress(ValueError):
            value = json.loads(value)
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _flattened(f"{key}.{name.replace('_', '-')}", inner)
    elif isinstance(value, str):
        yield key, value
