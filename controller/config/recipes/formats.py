"""Tell which kind of recipe a file is, and import it."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tidegate.controller.config.documents import parse_document
from tidegate.controller.config.recipes.commands import Commands
from tidegate.controller.config.recipes.compose import read_compose
from tidegate.controller.config.recipes.conversion import to_config
from tidegate.controller.config.recipes.document import Document, as_mapping
from tidegate.controller.config.recipes.findings import Findings, Launch
from tidegate.controller.config.recipes.launchers import MENTIONS_A_LAUNCH
from tidegate.controller.config.recipes.options_file import flags_of
from tidegate.controller.config.recipes.shell.scope import Scope
from tidegate.controller.config.recipes.spark import read_spark_recipe
from tidegate.controller.config.recipes.text import Place, Word, known, shown
from tidegate.controller.config.schema import Config
from tidegate.controller.errors import Refusal
from tidegate.workers.runtimes.secrecy import Secrets

Reader = Callable[[Document, Findings], None]

_FENCE = re.compile(r"(?m)^```\w*$")
_FIRST_LINE = re.compile(r"(?m)^[ \t]*[^#\s].*")
_YAML = re.compile(r"""\s*(---|%YAML|\{\s*(["']|\w+:|$)|["']?[\w.-]+["']?[ \t]*:(\s|$))""")
_OURS_ALONE = Config.model_fields.keys() - {"model", "device", "name", "container", "env", "version"}
_ENGINE_OPTION = re.compile(
    r"(tensor|pipeline|data)-parallel-size|max-model-len|gpu-memory-utilization|served-model-name|max-num-.*|"
    r"trust-remote-code|kv-cache-dtype|enable-.*|enforce-eager|.*-(parser|config)|model-path|mem-fraction-static"
)
_SGLANG_OPTION = re.compile(
    r"model-path|[tpde]p(-size)?|mem-fraction-static|context-length|chunked-prefill-size|max-running-requests|"
    r"max-total-tokens|speculative-algorithm|dist-init-addr|disable-radix-cache"
)
_KINDS = "a `vllm serve` or SGLang command, a `docker run` of one, a compose file, or a recipe"


class Imported(NamedTuple):
    config: dict[str, Any]
    notes: list[str]


def is_recipe(text: str, path: Path) -> bool:
    """Otherwise it is a config, or is refused as one."""
    if _is_yaml(text):
        return _reader(as_mapping(parse_document(text, path))) is not None
    return path.suffix == ".sh" or text.startswith("#!") or bool(MENTIONS_A_LAUNCH.search(re.sub("(?m)^#.*", "", text)))


def import_recipe(
    text: str, path: Path, environment: Mapping[str, str], service: str | None = None, arguments: Sequence[str] = ()
) -> Imported:
    findings = Findings(path.absolute().parent, environment)
    whole = Word(_FENCE.sub("", re.sub(r"\r+\n?", "\n", text)), Place())
    try:
        _read(whole, path, findings)
        config = to_config(findings, True)
    except RecursionError:
        raise Refusal(f"{_first_place(whole)}: it is nested too deeply, or calls itself") from None
    except Refusal as refusal:
        raise Refusal(*map(_scrubber(findings), refusal.problems)) from None
    return Imported(config, list(dict.fromkeys(map(_scrubber(findings), _notes(findings)))))


def _read(text: Word, path: Path, findings: Findings) -> None:
    if not _is_yaml(text):
        Commands(findings).script(text, Scope(findings, str(findings.folder)))
    elif reader := _reader(data := as_mapping(parse_document(str(text), path)), is_asked=True):
        reader(Document(text, data), findings)
    elif "model" in data and data.keys() <= Config.model_fields.keys():
        raise Refusal(f"{_first_place(text)}: this is a config of Tidegate's already, and needs no import")
    if findings.launches:
        return
    known(findings.unread, "the command")
    if findings.stop:
        raise Refusal(f"{findings.stop}: the script gives up here, and reaches no launch of vLLM or SGLang")
    place, program = next(reversed(findings.set_up.items()), (_first_place(text), ""))
    said = "no launch of vLLM or SGLang is found" + f", here ({program}) or elsewhere" * bool(program)
    raise Refusal(f"{place}: {said}; expected {_KINDS}")


def _is_yaml(text: str) -> bool:
    return bool((first := _FIRST_LINE.search(text)) and _YAML.match(first[0]))


def _first_place(text: str) -> Place:
    return Place(1 + text.count("\n", 0, first.start())) if (first := _FIRST_LINE.search(text)) else Place()


def _reader(data: Mapping[str, Any], is_asked: bool = False) -> Reader | None:
    """Unless an import `is_asked` for, a file that may be a config with a mistake in it is no recipe."""
    if "recipe_version" in data:
        return read_spark_recipe
    if _OURS_ALONE & data.keys() or isinstance(data.get("container"), dict):
        return None
    if isinstance(data.get("services"), dict):
        return read_compose
    if {"model", "container"} & data.keys() and {"command", "defaults"} & data.keys():
        return read_spark_recipe
    if "model" in data and len({"runtime", "container", "min_nodes"} & data.keys()) > (not is_asked):
        return read_spark_recipe
    has_option = _has(_ENGINE_OPTION, data)
    may_be_options = is_asked and "model" in data and data.keys() - Config.model_fields.keys()
    return _read_options if (has_option or may_be_options) and not {"name", "container", "env"} & data.keys() else None


def _has(option: re.Pattern[str], keys: Iterable[str]) -> bool:
    return any(option.fullmatch(key.replace("_", "-")) for key in keys)


def _read_options(document: Document, findings: Findings) -> None:
    engine = "sglang" if _has(_SGLANG_OPTION, document.data) else "vllm"
    words = tuple(flags_of(document, engine, findings))
    findings.note(f"the file is read as the --config of {engine}")
    findings.launches.append(Launch(_first_place(document.text), engine, words, {}, str(findings.folder)))


def _notes(findings: Findings) -> Iterator[str]:
    if findings.converted:
        yield "now keys: " + ", ".join(f"{flag} is {key}" for flag, key in findings.converted.items())
    yield from findings.notes
    if findings.set_up:
        programs = ", ".join(f"{name} ({place})" for place, name in findings.set_up.items())
        yield f"not run, so do beforehand what the engine needs of them: {programs}"
    if findings.stop:
        yield f"{findings.stop}: the script would give up here; it is read on as if it had not"
    if borrowed := sorted(findings.borrowed.keys() - {"HOME"}):
        yield f"taken from this shell's environment: {', '.join(borrowed)}"


def _scrubber(findings: Findings) -> Callable[[str], str]:
    secrets = findings.secrets | Secrets.among(findings.borrowed)
    for launch in findings.launches:
        secrets |= Secrets.among(launch.env, launch.words)
    return lambda text: secrets.scrub(shown(text))
