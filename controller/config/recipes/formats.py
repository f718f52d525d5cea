"""Tell which kind of recipe a file is, and import it."""

import contextlib
import functools
import re
import signal
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tidegate.controller.config.documents import parse_document
from tidegate.controller.config.key_checks import KEY_VARIABLES
from tidegate.controller.config.recipes import keys
from tidegate.controller.config.recipes.commands import Commands
from tidegate.controller.config.recipes.compose import read_compose
from tidegate.controller.config.recipes.conversion import to_config
from tidegate.controller.config.recipes.document import Document, as_mapping
from tidegate.controller.config.recipes.findings import Findings, Launch
from tidegate.controller.config.recipes.launchers import MENTIONS_A_LAUNCH
from tidegate.controller.config.recipes.llama_swap import is_llama_swap, read_llama_swap
from tidegate.controller.config.recipes.options_file import flags_of
from tidegate.controller.config.recipes.pasting import as_typed
from tidegate.controller.config.recipes.shell.scope import Scope
from tidegate.controller.config.recipes.spark import read_spark_recipe
from tidegate.controller.config.recipes.systemd import IS_A_UNIT, read_unit
from tidegate.controller.config.recipes.text import TRY_RUNNING, Place, Word, refuse_gaps, shown
from tidegate.controller.config.schema import Config
from tidegate.controller.errors import Refusal
from tidegate.workers.runtimes.secrecy import Secrets

Reader = Callable[[Document, Findings], None]

MAX_CPU_S = 1
_MANIFEST = re.compile(r"""(?m)^(  )?"?apiVersion"?:""")
_TAKES_ARGUMENTS = re.compile(r"\$\{?[1-9@*#]|\bgetopts\b|\bfor \w+ *(;|\n|do)|(?m:^\s*(source|\.) )")
_FIRST_LINE = re.compile(r"(?m)^[ \t]*[^#\s].*")
_YAML = re.compile(r"""\s*(---|%YAML|\{\s*(["']|\w+:|$)|["']?[\w.-]+["']?[ \t]*:(\s|$))""")
_OURS = {*Config.model_fields, "models"}
_OURS_ALONE = _OURS - {"model", "device", "name", "container", "env", "version"}
_ENGINE_OPTION = re.compile(
    r"(tensor|pipeline|data)-parallel-size|max-model-len|gpu-memory-utilization|served-model-name|max-num-.*|"
    r"trust-remote-code|kv-cache-dtype|enable-.*|enforce-eager|.*-(parser|config)|model-path|mem-fraction-static"
)
_SGLANG_OPTION = re.compile(
    r"model-path|[tpde]p(-size)?|mem-fraction-static|context-length|chunked-prefill-size|max-running-requests|"
    r"max-total-tokens|speculative-algorithm|dist-init-addr|disable-radix-cache"
)
_KINDS = "a `vllm serve` or SGLang command, a `docker run` of one, a compose file, a systemd unit, or a recipe"


class Imported(NamedTuple):
    config: dict[str, Any]
    notes: list[str]


def is_recipe(text: str, path: Path) -> bool:
    """Tell whether the file is for `import_recipe`. Otherwise it is a config, or is refused as one."""
    text, _ = as_typed(text)
    if IS_A_UNIT.match(text) or (_is_yaml(text) and _MANIFEST.search(text)):
        return True
    if _is_yaml(text):
        data = as_mapping(parse_document(text, path))
        return is_llama_swap(data) or _reader(data) is not None
    return path.suffix == ".sh" or text.startswith("#!") or bool(MENTIONS_A_LAUNCH.search(re.sub("(?m)^#.*", "", text)))


def import_recipe(
    text: str, path: Path, environment: Mapping[str, str], service: str | None = None, arguments: Sequence[str] = ()
) -> Imported:
    """Return the recipe's config. Only the main thread may call this, since a signal bounds its time."""
    typed, pasting_notes = as_typed(text)

    def imported_by(read_launch: Callable[[Findings], None]) -> Imported:
        def read(findings: Findings) -> None:
            findings.notes += pasting_notes
            findings.look_for_secrets(typed)
            read_launch(findings)

        findings = Findings(path.absolute(), environment, service)
        imported = convert(read, findings)
        unwritten_secrets = [secret for secret in findings.spelled_secrets if secret not in typed]
        if variables := keys.variables_behind(unwritten_secrets, findings.borrowed):
            findings = Findings(path.absolute(), environment, service, key_variables={*KEY_VARIABLES, *variables})
            return convert(read, findings)
        return imported

    def imported_if_ours(read_command: Callable[[Findings], None]) -> Imported | None:
        try:
            return imported_by(functools.partial(_require_launch, read_command))
        except _OtherServer:
            return None

    whole = Word(typed, Place())
    may_have_models = _is_yaml(typed) and "cmd" in typed and not (_MANIFEST.search(typed) or service or arguments)
    if may_have_models and is_llama_swap(data := as_mapping(parse_document(typed, path))):
        return Imported(*read_llama_swap(Document(whole, data), imported_if_ours))
    return imported_by(functools.partial(_read, whole, path, arguments))


class _OtherServer(Exception):
    """A command of llama-swap starts neither engine."""


def _require_launch(read_command: Callable[[Findings], None], findings: Findings) -> None:
    read_command(findings)
    if not findings.launches:
        raise _OtherServer


def convert(read: Callable[[Findings], None], findings: Findings) -> Imported:
    """Make a config of what `read` adds to the findings. No note or refusal shows a secret."""
    try:
        with _bounded_time(findings):
            read(findings)
            config = to_config(findings)
    except RecursionError:
        raise Refusal(f"{findings.place}: it is nested too deeply, or calls itself") from None
    except Refusal as refusal:
        raise Refusal(*map(_scrubber(findings), refusal.problems)) from None
    return Imported(config, list(dict.fromkeys(map(_scrubber(findings), _notes(findings)))))


@contextlib.contextmanager
def _bounded_time(findings: Findings) -> Iterator[None]:
    """End any pattern or expansion that blows up. The timer counts CPU time, so a busy machine refuses no more."""

    earlier_handler = signal.signal(signal.SIGPROF, lambda *_: findings.give_up())
    signal.setitimer(signal.ITIMER_PROF, MAX_CPU_S, MAX_CPU_S)  # again, since a finalizer would swallow the error
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, earlier_handler)


def _read(text: Word, path: Path, arguments: Sequence[str], findings: Findings) -> None:
    is_a_unit = IS_A_UNIT.match(text)
    is_yaml = _is_yaml(text)
    start = _first_place(text)
    if is_yaml and _MANIFEST.search(text):
        raise Refusal(f"{start}: Kubernetes manifests are not read; put the container's command into a file of its own")
    data = as_mapping(parse_document(str(text), path)) if is_yaml else {}
    reader = _reader(data, is_asked=True)
    if findings.service is not None and reader is not read_compose:
        raise Refusal("--service is for a compose file, and this is none")
    if arguments and (is_a_unit or is_yaml or not _TAKES_ARGUMENTS.search(text)):
        raise Refusal("arguments are given after `--`, but this file takes none")
    if is_a_unit:
        read_unit(text, findings)
    elif not is_yaml:
        Commands(findings).script(text, Scope(findings, str(findings.folder), arguments=list(arguments)))
    elif reader:
        reader(Document(text, data), findings)
    elif isinstance(data.get("models"), list) or ("model" in data and data.keys() <= _OURS):
        raise Refusal(f"{start}: this is a config of Tidegate's already, and needs no import")
    if not findings.launches:
        _refuse_for_no_launch(start, findings)


def _refuse_for_no_launch(start: Place, findings: Findings) -> None:
    refuse_gaps(findings.unread, "the command")
    if findings.stop:
        raise Refusal(f"{findings.stop}: the script gives up here, and reaches no launch of vLLM or SGLang")
    place, program = findings.in_image or next(reversed(findings.not_run), (start, ""))
    problem = "no launch of vLLM or SGLang is found" + (f", here ({program}) or elsewhere" if program else "")
    if findings.in_image:
        raise Refusal(f"{place}: {problem}; that program is in the image, where it cannot be read, so {TRY_RUNNING}")
    raise Refusal(f"{place}: {problem}; expected {_KINDS}" + (f". Or {TRY_RUNNING}" if program else ""))


def _is_yaml(text: str) -> bool:
    first = _FIRST_LINE.search(text)
    return bool(first and _YAML.match(first[0]))


def _first_place(text: str) -> Place:
    first = _FIRST_LINE.search(text)
    return Place(1 + text.count("\n", 0, first.start())) if first else Place()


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
    needed_signs = 1 if is_asked else 2
    if "model" in data and len({"runtime", "container", "min_nodes"} & data.keys()) >= needed_signs:
        return read_spark_recipe
    has_option = _has(_ENGINE_OPTION, data)
    may_be_options = is_asked and "model" in data and data.keys() - Config.model_fields.keys()
    return _read_options if (has_option or may_be_options) and not {"name", "container", "env"} & data.keys() else None


def _has(option: re.Pattern[str], keys: Iterable[str]) -> bool:
    return any(option.fullmatch(key.replace("_", "-")) for key in keys)


def _read_options(document: Document, findings: Findings) -> None:
    engine = "sglang" if _has(_SGLANG_OPTION, document.data) else "vllm"
    words = tuple(flags_of(document, engine, findings))
    findings.remark(f"the file is read as the --config of {engine}")
    findings.launches.append(Launch(_first_place(document.text), engine, words, {}, str(findings.folder)))


def _notes(findings: Findings) -> Iterator[str]:
    """Yield what may change the behaviour first, and then what is only said in another way."""
    if findings.stop:
        yield f"{findings.stop}: the script would give up here; it is read on as if it had not"
    yield from findings.notes
    if findings.not_run:
        programs = ", ".join(f"{name} ({place})" for place, name in dict.fromkeys(findings.not_run))
        yield f"Tidegate does not run these, so see to what the engine needs of them: {programs}"
    if borrowed := sorted(findings.borrowed.keys() - {"HOME"}):
        yield f"these variables are taken from this shell's environment: {', '.join(borrowed)}"
    yield from findings.remarks
    if findings.converted:
        yield "in the config, " + ", ".join(f"{flag} is {key}" for flag, key in findings.converted.items())


def _scrubber(findings: Findings) -> Callable[[str], str]:
    secrets = findings.secrets | Secrets.among(findings.borrowed)
    secrets |= Secrets(findings.borrowed[name] for name in findings.key_variables & findings.borrowed.keys())
    for launch in findings.launches:
        secrets |= Secrets.among(launch.env, launch.words)
    return lambda text: secrets.scrub(shown(text))
