"""From the command line's `CONFIG_OR_MODEL` to a `Config`, with errors that name the key."""

import contextlib
import os
import re
import shlex
import typing
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from tidegate.controller.config import entries, references
from tidegate.controller.config.documents import parse_document, read_text
from tidegate.controller.config.entries import Listing
from tidegate.controller.config.recipes.formats import Imported, import_recipe, is_recipe
from tidegate.controller.config.schema import Config
from tidegate.controller.config.source import Source
from tidegate.controller.config.values import Arguments, Variables
from tidegate.controller.errors import Refusal, suggest

Parsed = TypeVar("Parsed", bound=BaseModel)

MAX_PROBLEMS = 30
MAX_PROBLEM_CHARS = 400
_FILE_SUFFIXES = (".yaml", ".yml", ".json", ".sh")
_OF_MODELS = ("models", *(key for key in Listing.model_fields if key != "name"))
_PLAIN_WORDS = {
    "missing": "this key is required",
    "model_type": "it must be a mapping of keys to values",
    "dict_type": "it must be a mapping of keys to values",
    "list_type": "it must be a list",
    "string_type": "it must be text; put it in quotes",
    "string_unicode": "it has half of a character",
    "int_parsing": "it must be a whole number",
    "int_type": "it must be a whole number",
    "bool_parsing": "it must be true or false",
}


def load_config(source: Source, note: Callable[[str], None] = lambda _: None) -> tuple[Config, Path, dict[str, Any]]:
    """Return the config, the folder that its relative paths start from, and its document with no references left.

    A recipe is imported first, and `note` is told of each change and doubt.
    """
    path = Path(source.config_or_model)
    # Path's own tests raise on a name that is too long.
    if os.path.isdir(path) or not (os.path.exists(path) or path.suffix.lower() in _FILE_SUFFIXES):  # noqa: PTH110, PTH112
        _require_no_choices(source, "a model")
        data: Any = {"model": source.config_or_model}
        return parse_config(data), Path.cwd(), data
    text = read_text(path)
    if is_recipe(text, path):
        data, notes = load_recipe(text, path, source)
        for sentence in notes:
            note(sentence)
    else:
        _require_no_choices(source, "a config")
        data = parse_document(text, path)
        if not isinstance(data, dict):
            raise Refusal(f"{path}: a config is a mapping with at least `model: NAME_OR_FOLDER`")
    with _naming(path):
        document = bind(data, os.environ)
        return parse_config(document), path.absolute().parent, document


def _require_no_choices(source: Source, kind: str) -> None:
    if source.service is not None or source.arguments:
        choice = "arguments are for a launch script" if source.arguments else "--service is for a compose file"
        raise Refusal(f"{choice}, and {source.config_or_model} is {kind}")


def load_recipe(text: str, path: Path, source: Source) -> Imported:
    """Import a recipe. A secret of this process's environment stands in the config as a reference."""
    with _naming(path):
        data, notes = import_recipe(text, path, os.environ, source.service, source.arguments)
        parse_config(data)
    return Imported(data, [shortened(sentence) for sentence in notes])


def bind(document: dict[str, Any], environment: Mapping[str, str]) -> dict[str, Any]:
    """Return the document with its references replaced. It then means the same in any other environment.

    `engine_args` is split into words first, so that a variable's value stays one word whatever it contains.
    """
    parse_config(document)
    problems = []

    def bound(key: str, text: str) -> str:
        try:
            return references.escape(references.expand(text, environment))
        except ValueError as error:
            problems.append(shortened(f"{key}: {error}"))
            return text

    def with_bound_env(section: dict[str, Any], prefix: str) -> dict[str, Any]:
        stated = section.get("env") or {}  # in an entry, null removes a default
        env = TypeAdapter(Variables).validate_python({name: text for name, text in stated.items() if text is not None})
        if not env:
            return section
        return section | {"env": stated | {name: bound(f"{prefix}env.{name}", value) for name, value in env.items()}}

    def with_bound_keys(section: dict[str, Any], prefix: str) -> dict[str, Any]:
        section = with_bound_env(section, prefix)
        if nodes := list(enumerate(section.get("placement") or ())):
            section = section | {"placement": [with_bound_env(node, f"{prefix}placement[{at}].") for at, node in nodes]}
        words = TypeAdapter(Arguments).validate_python(section.get("engine_args") or [])
        if any("${" in word for word in words):
            section = section | {"engine_args": shlex.join(bound(f"{prefix}engine_args", word) for word in words)}
        return section

    document = with_bound_keys(document, "")
    if listed := list(enumerate(document.get("models") or ())):
        document = document | {"models": [with_bound_keys(entry, f"models[{index}].") for index, entry in listed]}
    if problems:
        raise Refusal(*dict.fromkeys(problems))
    return document


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise Refusal(*(f"{path}: {problem.removeprefix(f'{path}: ')}" for problem in refusal.problems)) from None


def parse_config(data: dict[str, Any]) -> Config:
    """With `models`, check every entry, and return a config that has only the deployment's own keys."""
    listed = parse_entries(data)
    return _parse(Config, entries.of_deployment(data, listed) if listed else _without_models(data))


def parse_entries(data: dict[str, Any]) -> list[tuple[Listing, Config]]:
    """Return nothing for a config without `models`."""
    pairs = entries.split(data)
    if not pairs:
        return []
    _require_sound_defaults({key: value for key, value in data.items() if key not in _OF_MODELS})
    listed = []
    problems: list[str] = []
    for index, (listing, document) in enumerate(pairs):
        try:
            listed.append((_parse(Listing, listing), _parse(Config, document)))
        except Refusal as refusal:
            problems += (f"models[{index}]{'' if text.startswith(':') else '.'}{text}" for text in refusal.problems)
    if problems := problems or list(entries.clashes(listed)):
        raise Refusal(*problems[:MAX_PROBLEMS])
    return listed


def _require_sound_defaults(defaults: dict[str, Any]) -> None:
    """Tell of a wrong default once, and even if every entry has its own. What is missing may be in the entries."""
    try:
        _parse(Config, defaults)
    except Refusal as refusal:
        if problems := [problem for problem in refusal.problems if not problem.endswith(_PLAIN_WORDS["missing"])]:
            raise Refusal(*problems) from None


def _without_models(data: dict[str, Any]) -> dict[str, Any]:
    if misplaced := [key for key in _OF_MODELS if data.get(key) is not None]:
        raise Refusal(*(f"{key}: this is for an entry of `models`, which may be the only one" for key in misplaced))
    return {key: value for key, value in data.items() if key not in _OF_MODELS}


def _parse(kind: type[Parsed], data: dict[str, Any]) -> Parsed:
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        errors = error.errors()
        problems = list(dict.fromkeys(shortened(_explain(details)) for details in errors[:MAX_PROBLEMS]))
        if len(errors) > MAX_PROBLEMS:
            problems.append(f"and {len(errors) - MAX_PROBLEMS:,} more problems")
        raise Refusal(*problems) from None


def shortened(problem: str) -> str:
    half = MAX_PROBLEM_CHARS // 2
    return problem if len(problem) <= MAX_PROBLEM_CHARS else f"{problem[:half]}...{problem[-half:]}"


def _explain(error: ErrorDetails) -> str:
    place = [part for part in error["loc"] if part != "[key]"]
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place).removeprefix(".")
    if "=" in key:  # what follows may be a secret
        key = key.partition("=")[0]
        return f"{key}: write it as {key.rpartition('.')[2]}: VALUE, not with ="
    if error["type"] == "extra_forbidden":
        return f"{key}: unknown key; {_near_miss(place)}"
    if error["input"] is None:
        return f"{key}: it has no value"
    message = re.sub("^Input ", "it ", error["msg"].removeprefix("Value error, "))
    return f"{key}: {_PLAIN_WORDS.get(error['type'], message)}"


def _near_miss(place: list[int | str]) -> str:
    section: type[BaseModel] = Config
    for part in place[:-1]:
        if isinstance(part, str):
            section = _section(section, part) or section
    word = str(place[-1]).lower()
    if word not in section.model_fields:  # it may be a good key at the wrong depth
        for name in Config.model_fields:
            inner = _section(Config, name)
            inner_key = word.removeprefix(f"{name}.")
            if inner and inner_key in inner.model_fields:
                return f"put {inner_key} under {name}"
        if word in Config.model_fields:
            return f"put {word} at the top level"
    return suggest(word, [*section.model_fields, *(_OF_MODELS if section is Config else ())])


def _section(parent: type[BaseModel], name: str) -> type[BaseModel] | None:
    annotation = parent.model_fields[name].annotation
    kinds = (annotation, *typing.get_args(annotation))
    return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)), None)
