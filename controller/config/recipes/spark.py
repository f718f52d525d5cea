"""The recipes of spark-vllm-docker (version 1) and sparkrun (version 2), whose launchers fill in a command."""

import math
import re
import shlex
from collections.abc import Callable, Mapping

from tidegate.controller.config.documents import MAX_VALUE_CHARS
from tidegate.controller.config.recipes import docker
from tidegate.controller.config.recipes.commands import Commands, in_container
from tidegate.controller.config.recipes.document import Document, as_list, as_mapping, is_true
from tidegate.controller.config.recipes.findings import Container, Findings
from tidegate.controller.config.recipes.options_file import as_flag, as_text
from tidegate.controller.config.recipes.shell.scope import Scope
from tidegate.controller.config.recipes.text import OVER_THERE, Place, Word, absent, unknown, unset
from tidegate.controller.errors import Refusal

_LAYOUT = {f"{kind}_parallel": f"--{kind}-parallel-size" for kind in ("tensor", "pipeline", "data")}
_FLAGS = {
    "vllm": _LAYOUT,
    "sglang": {
        **_LAYOUT,
        "max_model_len": "--context-length",
        "gpu_memory_utilization": "--mem-fraction-static",
        "max_num_seqs": "--max-running-requests",
        "chunked_prefill": "--chunked-prefill-size",
        "max_num_batched_tokens": "--chunked-prefill-size",
        "expert_parallel": "--ep-size",
    },
}
_NOT_APPLIED = {
    "mods": "put their changes into the image, and mount any file of theirs that a flag names",
    "build_args": "build the image with them first",
    "builder": "build the image with it first",
    "pre_exec": "put its changes into the image",
    "post_exec": "run it yourself once the model is served",
    "post_commands": "run them yourself once the model is served",
}
_EXECUTOR_FLAGS = {"volumes": "-v", "devices": "--device", "cap_add": "--cap-add", "ulimit": "--ulimit"}
_MAX_ROUNDS = 10


def read_spark_recipe(document: Document, findings: Findings) -> None:
    data, place = document.data, document.place("command" if document.data.get("command") else "defaults")
    is_first_version = str(data.get("recipe_version", "")) == "1" or ("recipe_version" not in data and _is_old(data))
    runtime = str(data.get("runtime") or "vllm").lower()
    if not (engine := next((name for name in _FLAGS if name in runtime), None)):
        raise Refusal(f"{document.place('runtime')}: Tidegate runs vLLM and SGLang, and not {runtime}")
    values = {key: str(data[key]) for key in ("model", "model_revision") if data.get(key)}
    values |= {str(key): as_text(own) for key, own in as_mapping(document.typed.get("defaults")).items()}
    if not (command := str(data.get("command") or "")):
        command = _default_command(document, engine, values)
    else:
        command = (_formatted if is_first_version else _substituted)(command, values, place)
        defaults = as_mapping(data.get("defaults"))
        if unused := [key for key in defaults if not any(f"{own}{key}}}" in document.text for own in "{.")]:
            findings.note(f"{document.place('defaults')}: the command does not use {', '.join(unused)}")
    for key, way_out in _NOT_APPLIED.items():
        if own := as_list(data.get(key)):
            named = f" ({', '.join(map(str, own))})" if key in ("mods", "build_args") else ""
            findings.note(f"{document.place(key)}: not applied: {key}{named}; {way_out}")
    is_solo = is_true(data.get("solo_only")) or data.get("mode") == "solo" or data.get("max_nodes") == "1"
    findings.gpus_per_node = None if is_solo else 1
    scope = _scope(document, values, is_first_version, findings)
    command = re.sub(r"\\[ \t]+\n", "\\\\\n", command).rstrip().removesuffix("\\")
    Commands(findings).script(Word(command, place), scope)


def _is_old(data: Mapping[str, object]) -> bool:
    return "runtime" not in data and "name" in data and "{model}" not in str(data.get("command"))


def _scope(document: Document, values: Mapping[str, str], is_first_version: bool, findings: Findings) -> Scope:
    data, place, here = document.data, document.place("container"), Scope(findings, str(findings.folder))
    env: dict[str, str] = {}
    sizes = [values.get(key, "1") for key in _LAYOUT]
    named = {**values, **{f"config.{key}": own for key, own in values.items()}}
    if all(size.isdecimal() and len(size) < 5 for size in sizes):
        named["launch.num_nodes"] = str(math.prod(map(int, sizes)))
    for name, value in as_mapping(data.get("env")).items():
        line = document.place("env", name)
        text = _substituted(str(value or ""), named, line)
        text = re.sub(r"\{launch\.\w+\}", absent(line, "a path or a value of sparkrun's own"), text)
        env[name] = _expanded(text, here, env, line)
    if not data.get("container"):
        findings.note("the recipe names no container, so the engine runs on the host; set `container.image` for one")
        return Scope(findings, here.folder, {name: {"0": text} for name, text in env.items()}, {*env})
    settings = as_mapping(data.get("executor_config"))
    cache = here.text("HF_HOME") or f"{here.text('HOME')}/.cache/huggingface"
    inside = "/root/.cache/huggingface" if is_first_version else "/cache/huggingface"
    # Tidegate mounts the hub's cache anyway, but not where that launcher does.
    options: list[docker.Option] = [("-v", f"{cache}:{inside}")] if inside in document.text else []
    if is_true(settings.get("privileged", is_first_version)):
        options.append(("--privileged", None))
    options += [] if is_first_version else [("--ulimit", "stack=67108864")]
    options += [(flag, str(own)) for key, flag in _EXECUTOR_FLAGS.items() for own in as_list(settings.get(key))]
    if others := settings.keys() - {"privileged", "entrypoint", *_EXECUTOR_FLAGS}:
        findings.note(f"{document.place('executor_config')}: dropped {', '.join(sorted(others))}")
    container = Container(str(data["container"]), options=tuple(options), on_host_network=True)
    return in_container(container, env, findings, place)


def _expanded(text: str, here: Scope, earlier: Mapping[str, str], place: Place) -> str:
    def value(match: re.Match[str]) -> str:
        if (name := match[1] or match[2]) in ("PATH", "LD_LIBRARY_PATH") and name not in earlier:
            return unknown(place, f"${name} {OVER_THERE}")
        here.findings.spend(place, 1 + len(earlier.get(name, "")) // 100)
        return earlier.get(name) or here.text(name) or (unset(place, name) if match[3] is None else match[3])

    if re.search(r"\$\(|`", text):
        return unknown(place, "a command's output, and Tidegate runs nothing")
    return re.sub(r"\$(?:(\w+)|\{(\w+)(?::?-([^}]*))?\})", value, text)


def _default_command(document: Document, engine: str, values: Mapping[str, str]) -> str:
    data, place = document.data, document.place("model")
    if not data.get("model"):
        raise Refusal(f"{place}: the recipe has neither a command nor a model")
    words = [engine, "serve", "--model" if engine == "vllm" else "--model-path", str(data["model"])]
    for key, value in ({"revision": data.get("model_revision")} | as_mapping(document.typed.get("defaults"))).items():
        if isinstance(value, str) and re.fullmatch(r"\d+( \d+)+", value):  # the launcher's shell splits it
            value = value.split()
        words += as_flag(_FLAGS[engine].get(key, f"--{key}".replace("_", "-")), value, engine)
    return shlex.join(_substituted(word, values, place) for word in words)


def _formatted(command: str, values: Mapping[str, str], place: Place) -> str:
    """As Python's `str.format` does."""

    def value(match: re.Match[str]) -> str:
        if match[1] is not None and match[1] not in values:
            line = place + command.count("\n", 0, match.start())
            named = match[0] if match[1].isidentifier() else "what stands in braces"
            raise Refusal(f"{line}: {named} is not in `defaults`; a brace of the command's own must be doubled")
        return match[0][0] if match[1] is None else values[match[1]]

    return _bounded(r"\{\{|\}\}|\{([^{}]*)\}", value, command, place)


def _substituted(command: str, values: Mapping[str, str], place: Place) -> str:
    """As sparkrun does: values may hold placeholders, and other braces stay."""
    for _ in range(_MAX_ROUNDS):
        command = _bounded(r"\{([\w.-]+)\}", lambda match: values.get(match[1], match[0]), command, place)
    if left := re.search(r"(?<!\S)\{[a-z_]+\}(?!\S)", command):
        raise Refusal(f"{place + command.count(chr(10), 0, left.start())}: {left[0]} is not in `defaults`")
    return command


def _bounded(pattern: str, value: Callable[[re.Match[str]], str], text: str, place: Place) -> str:
    if sum(len(value(match)) for match in re.finditer(pattern, text)) > MAX_VALUE_CHARS:
        raise Refusal(f"{place}: filled in, it is longer than the limit of {MAX_VALUE_CHARS:,} characters")
    return re.sub(pattern, value, text)
