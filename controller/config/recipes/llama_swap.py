"""Read a config of llama-swap. Each model's `cmd` is a recipe of its own."""

import functools
import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tidegate.controller.config.recipes.commands import Commands
from tidegate.controller.config.recipes.document import Document, as_list, as_mapping, is_true
from tidegate.controller.config.recipes.findings import Findings
from tidegate.controller.config.recipes.shell.scope import Scope
from tidegate.controller.config.recipes.text import Place, Word, shown, unset
from tidegate.controller.errors import Refusal
from tidegate.workers.engines.flags import listed_after

LISTEN = "127.0.0.1:8080"  # llama-swap's port
KEYS_FILE = "keys.yaml"
MAX_COMMAND_CHARS = 256 << 10

_ANY_PORT = "5800"
_MACRO = re.compile(r"\$\{([\w.-]+)\}")
_OF_THE_ENGINES_PORT = re.compile(
    r"no --(host|port) is given|the (published port|container does not publish|endpoint has port)"
)
_NOT_DONE = {
    "filters": "requests reach the engine as they are sent",
    "concurrencyLimit": "the engine queues what it cannot run at once",
    "unlisted": "/v1/models lists every model",
}

Converted = tuple[dict[str, Any], list[str]]
# Converts what a reader adds to new findings. It gives None if that has no launch.
Convert = Callable[[Callable[[Findings], None]], Converted | None]


def is_llama_swap(data: Mapping[str, Any]) -> bool:
    return any("cmd" in as_mapping(model) for model in as_mapping(data.get("models")).values())


def read_llama_swap(document: Document, convert: Convert) -> Converted:
    data = document.data
    config: dict[str, Any] = {"listen": LISTEN}
    notes: list[str] = []
    entries, others = [], []
    for name, model in as_mapping(data["models"]).items():
        try:
            converted = convert(functools.partial(_read_command, document, name))
        except Refusal as refusal:
            raise Refusal(*(f"models.{shown(name)}: {problem}" for problem in refusal.problems)) from None
        if converted is None:
            others.append(shown(name))
            continue
        keys, own_notes = converted
        if device := keys.pop("device", None):
            config["device"] = device
        if "tls" in keys.get("gateway", {}):
            own_notes.append("its certificate was for llama-swap alone; for clients, set gateway.tls")
        keys = {key: value for key, value in keys.items() if key not in ("listen", "gateway", "admin", "metrics")}
        entries.append({"name": name, **keys, **_listing(document, name)})
        own_notes += (f"`{key}` is left out: {why}" for key, why in _NOT_DONE.items() if _is_set(model.get(key)))
        own_notes += _notes_on_renaming(name, model, keys)
        notes += (f"{shown(name)}: {note}" for note in own_notes if not _OF_THE_ENGINES_PORT.match(note))
    if not entries:
        raise Refusal(
            f"{document.place('models')}: no model of this llama-swap config starts vLLM or SGLang, and Tidegate runs "
            f"no other server, such as llama.cpp's: {', '.join(others)}"
        )
    if others:
        notes.insert(0, f"these start neither vLLM nor SGLang, so they are left out: {', '.join(others)}")
    if data.get("apiKeys"):
        config["gateway"] = {"api_keys_file": KEYS_FILE}
    return config | {"models": entries}, [*_notes_on_all(data, entries), *notes]


def _read_command(document: Document, name: str, findings: Findings) -> None:
    model = as_mapping(document.data["models"][name])
    place = document.place("models", name, "cmd")
    macros = as_mapping(document.data.get("macros")) | as_mapping(model.get("macros"))
    macros |= {"PORT": _ANY_PORT, "MODEL_ID": name}
    expand = functools.partial(_expanded, macros=macros, place=place, findings=findings)
    scope = Scope(findings, str(findings.folder))
    for setting in as_list(model.get("env")):
        variable, equals, text = expand(str(setting)).partition("=")
        if not equals:
            raise Refusal(f"{document.place('models', name, 'env')}: env takes a list of NAME=VALUE")
        scope.assign(variable, {"0": text}, export=True)
    command = _without_comments(expand(_without_comments(str(model.get("cmd") or ""))))
    try:
        words = [Word(word, place) for word in shlex.split(re.sub(r"\\[ \t]*(\n|$)", " ", command))]
    except ValueError as error:
        raise Refusal(f"{place}: cmd: {str(error).lower()}") from None
    if words:
        Commands(findings).run(words, scope)


def _without_comments(command: str) -> str:
    return "\n".join(line for line in command.splitlines() if not line.lstrip().startswith("#"))


def _expanded(text: str, macros: Mapping[str, Any], place: Place, findings: Findings) -> str:
    """Replace macros, which may have others in them. A secret of the shell becomes a reference."""

    def value_of(match: re.Match[str]) -> str:
        findings.spend(place)
        name = match[1]
        if name.startswith("env."):
            variable = name.removeprefix("env.")
            value = findings.borrow(variable)
            return unset(place, variable) if value is None else value
        if name not in macros:
            raise Refusal(f"{place}: there is no macro {shown(name)}, or it refers to itself")
        others = {other: value for other, value in macros.items() if other != name}
        return _expanded(str(macros[name] or ""), others, place, findings)

    text = _MACRO.sub(value_of, text)
    if len(text) > MAX_COMMAND_CHARS:
        findings.give_up()
    return text


def _listing(document: Document, name: str) -> dict[str, Any]:
    """A model is always on if llama-swap loads it at its start, and never unloads it."""
    data = document.data
    model = data["models"][name]
    aliases = [as_mapping(alias).get("id", alias) for alias in as_list(model.get("aliases"))]
    listing: dict[str, Any] = {"aliases": aliases} if aliases else {}
    ttl_s = _seconds(model.get("ttl", -1), document.place("models", name, "ttl"))
    if ttl_s < 0:
        ttl_s = _seconds(data.get("globalTTL", 0), document.place("globalTTL"))
    groups = [as_mapping(group) for group in as_mapping(data.get("groups")).values()]
    is_persistent = any(is_true(group.get("persistent")) and name in as_list(group.get("members")) for group in groups)
    is_preloaded = any(other in _preloaded(data) for other in (name, *aliases))
    if ttl_s <= 0 and is_preloaded and (is_persistent or len(data["models"]) == 1):
        return listing
    return listing | {"start": "on_demand"} | ({"idle_stop_s": ttl_s} if ttl_s > 0 else {})


def _seconds(value: Any, place: Place) -> int:
    if not re.fullmatch(r"-?\d{1,9}", str(value or 0)):
        raise Refusal(f"{place}: a ttl is a whole number of seconds")
    return int(value or 0)


def _preloaded(data: Mapping[str, Any]) -> list[Any]:
    return as_list(as_mapping(as_mapping(data.get("hooks")).get("on_startup")).get("preload"))


def _is_set(value: Any) -> bool:
    return bool(value) and str(value).lower() not in ("0", "false")


def _notes_on_renaming(name: str, model: Mapping[str, Any], keys: Mapping[str, Any]) -> Iterator[str]:
    """llama-swap can send a model's requests on under another name, which may be that of a LoRA."""
    sent_name = model.get("useModelName")
    served_names = listed_after("--served-model-name", keys.get("engine_args", ()))
    if sent_name and sent_name not in (name, keys.get("model"), *served_names):
        yield f"`useModelName` is left out: if {shown(str(sent_name))} is a LoRA, clients must ask for it by that name"


def _notes_on_all(data: Mapping[str, Any], entries: list[dict[str, Any]]) -> Iterator[str]:
    if data.get("apiKeys"):
        yield f"write the keys of apiKeys into {KEYS_FILE} beside the config, each as `NAME: KEY`"
    yield f"llama-swap takes its address from its command line, so `listen` is {LISTEN}; change it to serve other hosts"
    if data.get("groups") or data.get("matrix"):
        yield "Tidegate measures which models fit together, so it needs no groups and no matrix"
    if waiting := [entry["name"] for entry in entries if "start" in entry and entry["name"] in _preloaded(data)]:
        yield (
            f"these were preloaded, and now boot for their first request: {shown(', '.join(waiting))}; with "
            "`start: always` a model boots at once, and never gives way"
        )
    if data.get("peers"):
        yield "peers are left out: Tidegate passes no request on to another server"
