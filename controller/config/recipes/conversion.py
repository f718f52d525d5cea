"""From the launches in a recipe to a config."""

import dataclasses
import os
import shlex
from typing import Any

from pydantic import TypeAdapter

from tidegate.controller.config.key_checks import ADMIN_KEY, VLLM_KEY
from tidegate.controller.config.recipes import keys, nodes, setup, sizing, variables
from tidegate.controller.config.recipes.findings import Container, Findings, Launch
from tidegate.controller.config.recipes.flags import Setting, sort_flags
from tidegate.controller.config.recipes.listening import listeners
from tidegate.controller.config.recipes.nodes import NodeLaunch
from tidegate.controller.config.recipes.parallel import parallel_of
from tidegate.controller.config.recipes.text import known, references_in, refuse_gaps
from tidegate.controller.config.recipes.tls import tls_of
from tidegate.controller.config.values import Arguments
from tidegate.controller.errors import Refusal
from tidegate.workers.engines import ENGINES


def to_config(findings: Findings) -> dict[str, Any]:
    launches = [_in_its_folder(launch) for launch in findings.launches]
    ranked = nodes.by_rank(
        [NodeLaunch(launch, sort_flags(launch, findings), variables.settle(launch, findings)) for launch in launches],
        findings,
    )
    for node in ranked:
        admin_keys = filter(None, node.values("env admin key"))
        findings.spelled_secrets |= {*keys.spelled_secrets(node.env, node.flags.engine_args), *admin_keys}
    head = ranked[0]
    launch = head.launch
    settings = head.flags.settings
    parallel = parallel_of(ranked, findings)
    from_env = sizing.take_variables(ranked, findings)
    env, placement = nodes.place(ranked, parallel.get("nodes", 1), findings)
    if key := settings.get("env admin key"):
        env[ADMIN_KEY] = key.value
    node_values = [text for node in placement for text in node.get("env", {}).values()]
    _note_secrets(head, [*env.values(), *node_values], findings)
    _note_folder(launch, findings)
    chunk_tokens = head.number("prefill.max_chunk_tokens")
    if chunk_tokens is None and "prefill.max_chunk_tokens" in settings:
        findings.note("Tidegate always prefills in chunks, so the chunk is left on auto")
    kv = sizing.kv_of(head, findings) or from_env.get("memory.kv")
    config = {
        "engine": launch.engine,
        "model": _model(head, findings),
        "python": launch.python and known(launch.python, "the interpreter"),
        "container": launch.container and _container(launch.container, launch, findings),
        "device": _device(settings.get("device"), findings),
        "parallel": parallel,
        "placement": [node | _stated(env=_spelled(node.get("env", {}))) for node in placement],
        "max_context_tokens": head.number("max_context_tokens"),
        **listeners(head, findings),
        "gateway": _stated(tls=tls_of(head, findings)),
        "memory": _stated(kv=kv, fraction=sizing.fraction_of(head, bool(kv), findings)),
        "prefill": _stated(max_chunk_tokens=chunk_tokens, max_logits_bytes=from_env.get("prefill.max_logits_bytes")),
        "engine_args": _arguments([keys.spelled(word, "engine_args") for word in head.flags.engine_args]),
        "env": _spelled(env),
    }
    return _stated(**config)


def _stated(**keys: Any) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if value}


def _spelled(env: dict[str, str]) -> dict[str, str]:
    return {name: keys.spelled(text, name) for name, text in env.items()}


def _in_its_folder(launch: Launch) -> Launch:
    """Make a `cd` the container's working folder, unless a setup has to start in the image's own."""
    container = launch.container
    has_setup = any(step.programs for step in launch.steps)
    if container is None or has_setup or launch.folder == container.folder or not launch.folder.startswith("/"):
        return launch
    options = [option for option in container.options if option[0] not in ("-w", "--workdir")]
    return dataclasses.replace(
        launch, container=dataclasses.replace(container, options=(*options, ("-w", launch.folder)))
    )


def _note_secrets(head: NodeLaunch, values: list[str], findings: Findings) -> None:
    is_open = not ENGINES[head.launch.engine].api_keys(head.flags.engine_args, head.env)
    if is_open and head.launch.engine == "vllm":  # only vLLM takes its key from a variable
        refuse_gaps(findings.unread_variables, f"whether {VLLM_KEY} is set")
    if is_open and findings.names_a_key:
        refuse_gaps(findings.missing_file, "whether the engine has a key")
    references = [reference for text in (*values, *head.flags.engine_args) for reference in references_in(text)]
    if names := ", ".join(dict.fromkeys(reference.name for reference in references)):
        findings.note(f"the config refers to its secrets by name, so export these where you run `serve`: {names}")


def _note_folder(launch: Launch, findings: Findings) -> None:
    if findings.starts_elsewhere(launch):
        findings.note(
            f"{launch.place}: the engine will not start in {launch.folder}; files that its flags name are given by "
            "their whole paths, so see to any other relative path"
        )


def _model(head: NodeLaunch, findings: Findings) -> str:
    name = head.flags.settings["model"].text
    launch = head.launch
    path = os.path.normpath(os.path.join(launch.folder, name))  # noqa: PTH118
    has_moved = launch.folder not in (".", str(findings.folder)) and not name.startswith("/")
    is_folder = name.startswith(".") or "/" not in name or os.path.isdir(path)  # noqa: PTH112
    return path if has_moved and is_folder else name


def _container(container: Container, launch: Launch, findings: Findings) -> dict[str, Any]:
    findings.notes += container.notes
    findings.remarks += container.remarks
    words = [known(word, flag) for flag, value in container.options for word in (flag, value) if word is not None]
    commands = setup.commands_of(launch)
    mounts = setup.mounts_of(launch)
    taken = {program for other in findings.launches for step in other.steps for program in step.programs}
    findings.not_run = [program for program in findings.not_run if program not in taken]
    if commands:
        findings.note(
            "what ran before the engine is now container.setup; it runs in each new container, and must succeed"
        )
    if sources := dict.fromkeys(step.mount[0] for step in launch.steps if step.mount):
        findings.note(f"container.setup needs these at the same path on every node: {', '.join(sources)}")
    image = known(container.image, "the image")
    return _stated(image=image, runtime=container.runtime, args=_arguments([*words, *mounts]), setup=commands)


def _arguments(words: list[str]) -> list[str] | str:
    """Spell the words as a list, or as one line if a word such as `-x y` would be read as two in a list."""
    try:
        return words if TypeAdapter(Arguments).validate_python(words) == words else shlex.join(words)
    except ValueError:
        return shlex.join(words)


def _device(setting: Setting | None, findings: Findings) -> str | None:
    if setting and setting.text not in ("auto", "cpu", "cuda"):
        raise Refusal(f"{setting.flag.place}: Tidegate runs on cuda and cpu, and not on {setting.text}")
    return setting.text if setting else None
