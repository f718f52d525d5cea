"""The recipes of spark-vllm-docker (version 1) and sparkrun (version 2), whose launchers fill in a command."""

import dataclasses
import math
import os
import re
import shlex
from collections.abc import Mapping

from tidegate.controller.config.recipes import docker, setup
from tidegate.controller.config.recipes.commands import Commands, in_container
from tidegate.controller.config.recipes.document import Document, as_list, as_mapping, is_true
from tidegate.controller.config.recipes.findings import Container, Findings, Program, Step
from tidegate.controller.config.recipes.options_file import as_flag, as_text
from tidegate.controller.config.recipes.shell.scope import Scope
from tidegate.controller.config.recipes.templates import formatted, placeholders_filled, substituted
from tidegate.controller.config.recipes.text import OVER_THERE, Place, Word, absent, names, unknown, unset
from tidegate.controller.errors import Refusal
from tidegate.workers.engines.flags import has_any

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
_READ = names(
    "recipe_version model model_revision runtime container command defaults env mods pre_exec volumes executor_config "
    "mode solo_only max_nodes"
)
_DESCRIBING = names("name description metadata benchmark runtime_version min_sparkrun_version cluster_only min_nodes")
_WAYS_OUT = {
    "build_args": "build the image with them first",
    "builder": "build the image with it first",
    "post_exec": "run it yourself once the model is served",
    "post_commands": "run them yourself once the model is served",
}
_EXECUTOR_FLAGS = {"volumes": "-v", "devices": "--device", "cap_add": "--cap-add", "ulimit": "--ulimit"}


def read_spark_recipe(document: Document, findings: Findings) -> None:
    data = document.data
    place = document.place("command" if data.get("command") else "defaults")
    is_first_version = str(data.get("recipe_version", "")) == "1" or ("recipe_version" not in data and _is_old(data))
    runtime = str(data.get("runtime") or "vllm").lower()
    engine = next((name for name in _FLAGS if name in runtime), None)
    if engine is None:
        raise Refusal(f"{document.place('runtime')}: Tidegate runs vLLM and SGLang, and not {runtime}")
    values = {key: str(data[key]) for key in ("model", "model_revision") if data.get(key)}
    values |= {str(key): as_text(value) for key, value in as_mapping(document.typed.get("defaults")).items()}
    if "include" in data:
        raise Refusal(f"{document.place('include')}: `include` is not followed; copy the other recipe's keys into this")
    command = str(data.get("command") or "")
    if not command:
        command = _default_command(document, engine, values)
    elif is_first_version:
        command = formatted(command, values, place)
    else:
        command = substituted(command, values, place)
    _note_unused_keys(document, findings)
    is_solo = is_true(data.get("solo_only")) or data.get("mode") == "solo" or data.get("max_nodes") == "1"
    findings.gpus_per_node = None if is_solo else 1
    scope = _scope(document, values, is_first_version, findings)
    command = re.sub(r"\\[ \t]+\n", "\\\\\n", command).rstrip().removesuffix("\\")
    _prepare(document, values, scope)
    Commands(findings).script(Word(command, place), scope)
    if data.get("command"):
        _use_other_defaults(document, values, is_first_version, findings)


def _note_unused_keys(document: Document, findings: Findings) -> None:
    unused = [key for key, value in document.data.items() if value and key not in _READ]
    for key in unused:
        if key not in _DESCRIBING:
            way_out = _WAYS_OUT.get(key, "put what it does into the config yourself")
            findings.note(f"{document.place(key)}: the key {key} is not used; {way_out}")
    if describing := [key for key in unused if key in _DESCRIBING]:
        findings.remark(f"these keys only describe the recipe, and are not used: {', '.join(describing)}")


def _use_other_defaults(
    document: Document, values: Mapping[str, str], is_first_version: bool, findings: Findings
) -> None:
    """Append the served name to a command that lacks it, as sparkrun does, and name the values that stay unused."""
    unused = [key for key in values if key != "model" and not re.search(rf"[{{.]{re.escape(key)}}}", document.text)]
    if "served_model_name" in unused and not is_first_version:
        for index, launch in enumerate(findings.launches):
            if not has_any("--served-model-name", launch.words):
                texts = ["--served-model-name", *values["served_model_name"].split()]
                added = [Word(text, launch.place) for text in texts]
                findings.launches[index] = dataclasses.replace(launch, words=(*launch.words, *added))
        unused.remove("served_model_name")
    if unused:
        findings.note(f"{document.place('defaults')}: the command does not use {', '.join(unused)}")


def _prepare(document: Document, values: Mapping[str, str], scope: Scope) -> None:
    """Record the hooks and then the mods, in sparkrun's order."""
    findings = scope.findings
    container = scope.container
    if container is None:
        if key := next((key for key in ("mods", "pre_exec") if document.data.get(key)), None):
            raise Refusal(f"{document.place(key)}: {key} must run in a container, and the recipe names none")
        return
    for index, hook in enumerate(as_list(document.data.get("pre_exec"))):
        place = document.place("pre_exec", index)
        if isinstance(hook, str):
            command = placeholders_filled(hook, values, place).strip()
            findings.steps.append(Step(container, container.folder, command, (Program(place, "pre_exec"),)))
        elif isinstance(hook, dict) and isinstance(hook.get("copy"), str) and hook.keys() <= {"copy", "dest"}:
            source = findings.folder / os.path.expanduser(placeholders_filled(hook["copy"], values, place))  # noqa: PTH111
            target = placeholders_filled(str(hook.get("dest") or f"/workspace/mods/{source.name}"), values, place)
            setup.add_copy(f"{source}/." if os.path.isdir(source) else str(source), target, container, place, findings)  # noqa: PTH112
        else:
            raise Refusal(f"{place}: an entry of pre_exec is a command, or has `copy` and `dest`")
    for index, mod in enumerate(as_list(document.data.get("mods"))):
        setup.add_mod(str(mod), container, document.place("mods", index), findings)


def _is_old(data: Mapping[str, object]) -> bool:
    return "runtime" not in data and "name" in data and "{model}" not in str(data.get("command"))


def _scope(document: Document, values: Mapping[str, str], is_first_version: bool, findings: Findings) -> Scope:
    data = document.data
    place = document.place("container")
    here = Scope(findings, str(findings.folder))
    env: dict[str, str] = {}
    sizes = [values.get(key, "1") for key in _LAYOUT]
    named = {**values, **{f"config.{key}": text for key, text in values.items()}}
    if all(size.isdecimal() and len(size) < 5 for size in sizes):
        named["launch.num_nodes"] = str(math.prod(map(int, sizes)))
    for name, value in as_mapping(data.get("env")).items():
        line = document.place("env", name)
        text = substituted(str(value or ""), named, line)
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
    if not is_first_version:
        options.append(("--ulimit", "stack=67108864"))
    given = [*((flag, settings.get(key)) for key, flag in _EXECUTOR_FLAGS.items()), ("-v", data.get("volumes"))]
    for flag, entries in given:
        texts = [f"{key}:{value}" for key, value in entries.items()] if isinstance(entries, dict) else as_list(entries)
        texts = [_expanded(re.sub("^~", "$HOME", str(text)), here, {}, place) for text in texts]
        options += [(flag, f"{text}:{text}" if flag == "-v" and ":" not in text else text) for text in texts]
    if others := settings.keys() - {"privileged", "entrypoint", *_EXECUTOR_FLAGS}:
        findings.note(
            f"{document.place('executor_config')}: these of its keys are not used: {', '.join(sorted(others))}"
        )
    container = Container(str(data["container"]), options=tuple(options), on_host_network=True)
    return in_container(container, env, findings, place)


def _expanded(text: str, here: Scope, earlier: Mapping[str, str], place: Place) -> str:
    def value(match: re.Match[str]) -> str:
        name = match[1] or match[2]
        if name in ("PATH", "LD_LIBRARY_PATH") and name not in earlier:
            return unknown(place, f"${name} {OVER_THERE}")
        here.findings.spend(place, 1 + len(earlier.get(name, "")) // 100)
        secret = here.secret_or_default(name, lambda: match[3] or "")
        return earlier.get(name) or secret or here.text(name) or (unset(place, name) if match[3] is None else match[3])

    if re.search(r"\$\(|`", text):
        return unknown(place, "a command's output, and Tidegate runs nothing")
    return re.sub(r"\$(?:(\w+)|\{(\w+)(?::?-([^}]*))?\})", value, text)


def _default_command(document: Document, engine: str, values: Mapping[str, str]) -> str:
    data = document.data
    place = document.place("model")
    stated_keys = [key for key, value in data.items() if value and key not in _WAYS_OUT]
    if named := [key for key in stated_keys if re.search(r"(^|[_-])(commands?|cmd)([_-]|$)", key)]:
        raise Refusal(
            f"{document.place(named[0])}: the recipe has {' and '.join(named)}, but no `command`; rename the one that "
            "you want to `command`"
        )
    if not data.get("model"):
        raise Refusal(f"{place}: the recipe has neither a command nor a model")
    words = [engine, "serve", "--model" if engine == "vllm" else "--model-path", str(data["model"])]
    for key, value in ({"revision": data.get("model_revision")} | as_mapping(document.typed.get("defaults"))).items():
        if isinstance(value, str) and re.fullmatch(r"\d+( \d+)+", value):  # the launcher's shell splits it
            value = value.split()
        words += as_flag(_FLAGS[engine].get(key, f"--{key}".replace("_", "-")), value, engine)
    return shlex.join(substituted(word, values, place) for word in words)
