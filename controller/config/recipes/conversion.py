"""From the launches that a recipe holds to a config."""

import os
import shlex
from typing import Any

from pydantic import TypeAdapter

from tidegate.controller.config.recipes import nodes, sizing, variables
from tidegate.controller.config.recipes.findings import Container, Findings
from tidegate.controller.config.recipes.flags import Setting, sort_flags
from tidegate.controller.config.recipes.listening import listeners
from tidegate.controller.config.recipes.nodes import NodeLaunch
from tidegate.controller.config.recipes.parallel import parallel_of
from tidegate.controller.config.recipes.text import known
from tidegate.controller.config.schema import Arguments
from tidegate.controller.errors import Refusal


def to_config(findings: Findings, for_print: bool) -> dict[str, Any]:
    found = [
        NodeLaunch(launch, sort_flags(launch, findings), variables.settle(launch, findings, for_print))
        for launch in findings.launches
    ]
    ranked = nodes.by_rank(found, findings)
    head, launch, settings = ranked[0], ranked[0].launch, ranked[0].flags.settings
    parallel, from_env = parallel_of(ranked, findings), sizing.take_variables(ranked, findings)
    env, placement = nodes.place(ranked, parallel.get("nodes", 1), findings)
    if key := settings.get("env admin key"):
        env["SGLANG_ADMIN_API_KEY"] = key.text
    if (chunk_tokens := head.number("prefill.max_chunk_tokens")) is None and "prefill.max_chunk_tokens" in settings:
        findings.note("Tidegate always prefills in chunks, so the chunk is left on auto")
    config = {
        "engine": launch.engine,
        "model": _model(head, findings),
        "python": launch.python and known(launch.python, "the interpreter"),
        "container": launch.container and _container(launch.container, findings),
        "device": _device(settings.get("device"), findings),
        "parallel": parallel,
        "placement": placement,
        "max_context_tokens": head.number("max_context_tokens"),
        **listeners(head, findings),
        "memory": _stated(kv=sizing.kv_of(head, findings) or from_env.get("memory.kv")),
        "prefill": _stated(max_chunk_tokens=chunk_tokens, max_logits_bytes=from_env.get("prefill.max_logits_bytes")),
        "engine_args": _arguments(head.flags.engine_args),
        "env": env,
    }
    return _stated(**config)


def _stated(**keys: Any) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if value}


def _model(head: NodeLaunch, findings: Findings) -> str:
    name, launch = head.flags.settings["model"].text, head.launch
    path = os.path.normpath(os.path.join(launch.folder, name))  # noqa: PTH118
    has_moved = launch.folder not in (".", str(findings.folder)) and not name.startswith("/")
    return path if has_moved and (name.startswith(".") or "/" not in name or os.path.isdir(path)) else name  # noqa: PTH112


def _container(container: Container, findings: Findings) -> dict[str, Any]:
    findings.notes += container.notes
    words = [known(word, flag) for flag, value in container.options for word in (flag, value) if word is not None]
    return _stated(image=known(container.image, "the image"), runtime=container.runtime, args=_arguments(words))


def _arguments(words: list[str]) -> list[str] | str:
    """In a list, a word such as `-x y` would be read as two."""
    try:
        return words if TypeAdapter(Arguments).validate_python(words) == words else shlex.join(words)
    except ValueError:
        return shlex.join(words)


def _device(setting: Setting | None, findings: Findings) -> str | None:
    if setting and setting.text not in ("auto", "cpu", "cuda"):
        raise Refusal(f"{setting.flag.place}: Tidegate runs on cuda and cpu, and not on {setting.text}")
    return setting.text if setting else None
