"""Sort a launch's flags into those that Tidegate has keys for, those that it drops, and the engine's own."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import PurePath

from tidegate.controller.config.documents import parse_document
from tidegate.controller.config.recipes import docker
from tidegate.controller.config.recipes.document import Document, as_mapping
from tidegate.controller.config.recipes.findings import Findings, Launch
from tidegate.controller.config.recipes.options_file import flags_of
from tidegate.controller.config.recipes.pasting import refuse_typesetting
from tidegate.controller.config.recipes.text import Word, gap_in, known, refuse_gaps, shown, without_unset
from tidegate.controller.config.recipes.variables import with_references
from tidegate.controller.errors import Refusal
from tidegate.workers.engines import ENGINES
from tidegate.workers.engines.base import Engine
from tidegate.workers.engines.flags import means

# By what they say, in both engines' spellings. The names with a space are no keys of a config.
_MEANINGS = {
    "model": "--model --model-path",
    "parallel.tp": "--tensor-parallel-size -tp --tp-size",
    "parallel.dcp": "--decode-context-parallel-size -dcp --dcp-size",
    "parallel.pp": "--pipeline-parallel-size -pp --pp-size",
    "parallel.dp": "--data-parallel-size -dp --dp-size",
    "parallel.nodes": "--nnodes -n",
    "device": "--device",
    "max_context_tokens": "--max-model-len --context-length",
    "prefill.max_chunk_tokens": "--max-num-batched-tokens --chunked-prefill-size",
    "listen host": "--host",
    "listen port": "--port",
    "memory.kv bytes": "--kv-cache-memory-bytes",
    "memory.kv tokens": "--max-total-tokens",
    "memory.kv blocks": "--num-gpu-blocks-override",
    "env admin key": "--admin-api-key",
    " rank": "--node-rank -r",
    " first dp rank": "--data-parallel-start-rank -dpr --data-parallel-rank -dpn",
    " headless": "--headless",
    " head port": "--master-port",
    " socket": "--uds",
    " head": "--master-addr --dist-init-addr --nccl-init-addr --data-parallel-address -dpa",
    " dp ranks here": "--data-parallel-size-local -dpl",
    " backend": "--distributed-executor-backend --use-ray",
    " dp backend": "--data-parallel-backend -dpb",
    "memory.fraction": "--gpu-memory-utilization --device-memory-utilization --mem-fraction-static",
    "gateway.tls certificate": "--ssl-certfile",
    "gateway.tls key": "--ssl-keyfile",
    " client certificates": "--ssl-cert-reqs",
    " key password": "--ssl-keyfile-password",
    " ciphers": "--ssl-ciphers",
}
_OF_TLS = {
    "--ssl-keyfile-password --ssl-ciphers --enable-ssl-refresh": "it ends TLS at its gateway",
    "--ssl-cert-reqs --ssl-ca-certs": "it asks clients for no certificate, and neither did the recipe",
}
_OF_THE_LAUNCHER = {"--model-type": "it starts SGLang's server for language models"}  # `sglang serve` has this one
_MEANING_OF = {flag: meaning for meaning, flags in _MEANINGS.items() for flag in flags.split()}
_SWITCH = re.compile(r"--(enable|disable|no|trust|enforce|skip|use|async|language)-.*|--headless|--grpc|.*-lb|-dp[hem]")
_FOR_FLAGS = re.compile(r"\$\w*(ARG|FLAG|OPT|EXTRA|PARAM)")
_FILE_NAME = re.compile(r"\.\.?/.*|\w[\w./-]*\.(jinja2?|j2|py|json|ya?ml)")
_DECIMAL = {"k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_BINARY = {"K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}
_UNITS = {
    "vllm": _DECIMAL | _BINARY,
    "sglang": {"k": 10**3, "M": 10**6, "G": 10**9, "T": 10**12} | {f"{key}i": size for key, size in _BINARY.items()},
}


@dataclass(frozen=True)
class Setting:
    flag: Word  # as it is spelled
    value: str

    @property
    def text(self) -> str:
        return known(self.value, self.flag)

    def number(self, engine: str) -> int | None:
        """Read the number as that engine does. None leaves it to the engine."""
        text = self.text.strip()
        if text.lower() in ("auto", "-1"):
            return None
        typed = re.fullmatch(r"(\d{1,18}(?:_\d{3})*)|(\d{1,18}(?:\.\d+)?)(\w+)", text, re.ASCII)
        if typed is None or not (typed[1] or typed[3] in _UNITS[engine]):
            raise Refusal(f"{self.flag.place}: {self.flag}: {text!r} is not a number that {engine} takes")
        return int(typed[1]) if typed[1] else int(Decimal(typed[2]) * _UNITS[engine][typed[3]])


@dataclass
class Flags:
    settings: dict[str, Setting] = field(default_factory=dict)  # by meaning
    kept: list[list[str]] = field(default_factory=list)  # each flag with its values

    @property
    def engine_args(self) -> list[str]:
        return [word for group in self.kept for word in group]


def sort_flags(launch: Launch, findings: Findings) -> Flags:
    engine = ENGINES[launch.engine]
    flags = Flags()
    refuse_typesetting(launch.words, launch.place)
    owned = {
        **dict.fromkeys((_MEANINGS["memory.fraction"], "--ssl-certfile --ssl-keyfile"), ""),
        **_OF_TLS,
        **engine.reserved_flags,
        **engine.sizing_flags,
        "--device": "",
        **(_OF_THE_LAUNCHER if engine.name == "sglang" else {}),
    }
    advice = {flag: text for names, text in owned.items() for flag in names.split()}
    loose: list[Word] = []
    kept: list[list[Word]] = []
    for group in _groups(_with_options_file(launch, findings), findings):
        name = group[0].partition("=")[0] if _is_flag(group[0]) else ""
        group = [Word(with_references(word, name), word.place) for word in group]
        spelled, equals, attached = group[0].partition("=")
        flag = min((name for name in advice if means(spelled.replace("_", "-"), name)), key=len, default=None)
        if not _is_flag(group[0]):
            loose += group
        elif flag is None:
            kept.append(group)
        else:
            values = [Word(attached, group[0].place), *group[1:]] if equals else group[1:]
            if not values and not _SWITCH.fullmatch(flag):
                raise Refusal(f"{group[0].place}: {spelled} has no value")
            setting = Setting(Word(spelled, group[0].place), "" if _SWITCH.fullmatch(flag) else values.pop(0))
            _take(flags, _MEANING_OF.get(flag, ""), setting, _reason(engine, flag, advice[flag], setting), findings)
            loose += values
    if not loose and "model" not in flags.settings:
        loose = _model_among(kept)
    if loose[1:] or (loose and "model" in flags.settings and _is_flag(launch.words[0])):
        raise Refusal(gap_in(loose[-1], "a word") or f"{loose[-1].place}: a word belongs to no flag")
    if loose:
        flags.settings["model"] = Setting(Word("the model", loose[0].place), loose[0])
    if "model" not in flags.settings or not flags.settings["model"].value:
        model_flag = "--model" if engine.name == "vllm" else "--model-path"
        raise Refusal(f"{launch.place}: no model is named; give it as {model_flag}")
    for group in kept:
        for word in group:
            refuse_gaps(word, shown(group[0]).partition("=")[0])
    flags.kept = [[_anchored(word, group[0], launch, findings) for word in group] for group in kept]
    return flags


def _anchored(word: str, flag: str, launch: Launch, findings: Findings) -> str:
    """Make a file's path absolute where the recipe starts the engine in another folder than Tidegate will."""
    prefix = ""
    name = word
    if _is_flag(word):
        spelled, _, name = word.partition("=")
        prefix = f"{spelled}="
    if not findings.starts_elsewhere(launch) or not name or name.startswith("/") or "name" in flag.partition("=")[0]:
        return str(word)
    path = os.path.normpath(PurePath(launch.folder, name))
    is_there = bool(re.search("[./]", name)) and os.path.exists(docker.on_host(path, launch.container) or "")  # noqa: PTH110
    return prefix + known(path, flag) if is_there or _FILE_NAME.fullmatch(name) else str(word)


def _take(flags: Flags, meaning: str, setting: Setting, reason: str, findings: Findings) -> None:
    flag = setting.flag
    key = meaning.partition(" ")[0]
    earlier = flags.settings.get(meaning)
    if key and earlier and earlier.value != setting.value:
        findings.note(f"{flag.place}: {flag} is given twice, and the last one counts")
    if meaning:
        flags.settings[meaning] = setting
    if key:
        findings.converted[str(flag)] = key
    elif meaning:
        findings.remark(f"{flag} is dropped: {reason}")
    else:
        findings.note(f"{flag} is dropped: {reason}")


def _reason(engine: Engine, flag: str, advice: str, setting: Setting) -> str:
    if flag.endswith("-lb") or flag in ("-dph", "-dpe", "-dpm", "-dpn", "--data-parallel-rank"):
        return "all data-parallel groups are behind the one endpoint at `listen`"
    if "parallel.nodes" in advice:
        return "Tidegate starts each node's ranks itself"
    reason = re.sub("^it ", "Tidegate ", advice) if advice.startswith("it ") else f"Tidegate sees to that; {advice}"
    if flag in " ".join(engine.sizing_flags).split():
        return f"{reason}; {way_back(f'{setting.flag} {setting.value}'.strip())}"
    return reason


def way_back(typed: str, key: str = "engine_args") -> str:
    return f"to get it back, set `memory.mode: guard` and put `{typed}` in `{key}`"


def _is_flag(word: str) -> bool:
    return re.match(r"--?[A-Za-z][^ =]*(=|$)", word) is not None


def _groups(words: Sequence[Word], findings: Findings) -> list[list[Word]]:
    groups: list[list[Word]] = []
    for word in words:
        last = groups[-1] if groups else [""]
        is_bare_flag = len(last) == 1 and _is_flag(last[0]) and "=" not in last[0]
        is_switch = _SWITCH.fullmatch(last[0].replace("_", "-"))
        wants_a_value = not groups or (is_bare_flag and not is_switch)
        reason = gap_in(word, "a flag") or ""
        if not without_unset(word) and (not wants_a_value or _FOR_FLAGS.search(reason)):
            if reason:
                findings.note(f"{reason}; it is taken to be empty")
        elif _is_flag(word) or not groups:
            groups.append([word])
        else:
            groups[-1].append(word)
    return groups


def _model_among(kept: list[list[Word]]) -> list[Word]:
    """Take out a model that stands after a flag which takes no further value."""

    def usual_length(flag: str) -> int:
        return 1 if "=" in flag or _SWITCH.fullmatch(flag) else 2

    spare = [group for group in kept if len(group) > usual_length(group[0])]
    spare = [group for group in spare if "/" in group[-1]] or spare
    return [spare[0].pop()] if len(spare) == 1 else []


def _with_options_file(launch: Launch, findings: Findings) -> list[Word]:
    """Return the launch's words with those of its `--config` file. The command line wins over the file."""
    words = list(launch.words)
    index = next((index for index, word in enumerate(words) if word.partition("=")[0] == "--config"), None)
    if index is None:
        return words
    flag = words.pop(index)
    name = known(flag.partition("=")[2] or (words.pop(index) if words[index:] else ""), "--config")
    inside = os.path.normpath(PurePath(launch.folder, name))
    path: str | None
    if launch.container and launch.container.root:
        path = launch.container.root + inside
    elif inside in findings.written:
        path = inside
    else:
        path = docker.on_host(inside, launch.container)
    text = findings.read(path) if path else None
    if text is None:
        raise Refusal(f"{flag.place}: --config: {name} is not on this machine, and the launch depends on it")
    document = Document(text, as_mapping(parse_document(str(text), name)))
    start = 1 if words and not _is_flag(words[0]) else 0  # after the model
    words[start:start] = flags_of(document, launch.engine, findings)
    findings.remark(f"{flag.place}: the options in {name} are copied into the config")
    return words
