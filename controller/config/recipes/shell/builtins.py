"""The commands that change a shell's own state."""

import re
from collections.abc import Sequence
from pathlib import PurePath

from tidegate.controller.config.recipes import docker
from tidegate.controller.config.recipes.shell.conditions import single_brackets
from tidegate.controller.config.recipes.shell.scope import Scope
from tidegate.controller.config.recipes.shell.syntax import Node
from tidegate.controller.config.recipes.shell.words import Expander
from tidegate.controller.config.recipes.text import (
    TRY_RUNNING,
    Word,
    gap_in,
    is_unknown,
    known,
    names,
    shown,
    unknown,
    without_unset,
)
from tidegate.controller.errors import Refusal

NAMES = names("[ test true : false cd pushd set shift unset getopts exit return break continue")
_PROFILE = re.compile(r"(bashrc|zshrc|profile|conda\.sh|activate)$")
_SETS_NO_KEY = re.compile(r"output of `\S*(conda|mamba|pyenv|pixi|brew|ssh-agent)`")


class Jump(Exception):
    def __init__(self, kind: str, status: bool = True) -> None:
        self.kind = kind
        self.status = status


class Return(Jump):
    pass


def assign(node: Node, expand: Expander, export: bool = False) -> None:
    scope = expand.scope
    name = node["Name"]["Value"]
    value = dict(scope.value(name)) if node.get("Append") or "Index" in node else {}
    if "Array" in node:
        for element in node["Array"].get("Elems", []):
            if "Index" in element:
                value[expand.text(element["Index"])] = expand.text(element.get("Value"))
                continue
            for word in expand.words([element["Value"]]):
                value[str(len(value))] = word
        scope.findings.spend(expand.place(node), len(value) // 10)
    else:
        index = expand.index(node, name)
        value[index] = (value.get(index, "") if node.get("Append") else "") + expand.text(node.get("Value"))
    scope.assign(name, value, export)


def declare(node: Node, expand: Expander) -> None:
    scope = expand.scope
    export = node["Variant"]["Value"] == "export"
    unexport = False
    for argument in node.get("Args", []):
        if "Name" not in argument:
            for word in expand.words([argument["Value"]]):
                name, equals, text = word.partition("=")
                if word.startswith("="):
                    raise Refusal(f"{word.place}: this sets no variable in Bash; take out the spaces around the =")
                if word.startswith("-") and "n" in word and not export:
                    raise Refusal(f"{word.place}: a variable that stands for another is not followed; {TRY_RUNNING}")
                if word.startswith("-"):
                    unexport = "n" in word
                    export = "x" in word or (export and not unexport)
                elif without_unset(name):
                    scope.assign(known(name, "what is exported"), {"0": text} if equals else scope.value(name), export)
        elif not argument.get("Naked"):
            assign(argument, expand, export)
        elif export:
            name = argument["Name"]["Value"]
            scope.assign(name, scope.value(name), export)
        elif unexport:
            scope.exported.discard(argument["Name"]["Value"])


def included(words: Sequence[Word], scope: Scope, may_fail: bool) -> Word | None:
    """Return the script that `source` or `eval` runs in this shell."""
    place = words[0].place
    findings = scope.findings
    read_text = " ".join(words[1:] if words[0] == "eval" else words[1:2])
    if (
        is_unknown(read_text)
        and not _SETS_NO_KEY.search(gap_in(read_text, "") or "")
        and not _PROFILE.search(read_text)
    ):
        findings.unread_variables = read_text
    if words[0] == "eval":
        return Word(read_text, words[-1].place if len(words) == 2 else place)
    path = PurePath(scope.path(read_text))
    if path.match("bin/activate") and not words[2:] and not gap_in(read_text, ""):
        scope.python = str(path.with_name("python"))
        return None
    on_host = str(path) if scope.is_here or str(path) in findings.written else None
    if scope.container and on_host is None:
        on_host = docker.on_host(str(path), scope.container)
    script = findings.read(on_host) if on_host and not _PROFILE.search(path.name) else None
    if script is None and not may_fail and not _PROFILE.search(path.name):
        findings.unread_variables = unknown(place, f"{shown(read_text)}, which is not on this machine")
    if script is None:
        findings.note(f"{place}: {read_text} is not read; add to `env` what it sets for the engine, such as a key")
    return script


def run(words: Sequence[Word], scope: Scope) -> bool | None:
    name, *rest = words
    place = name.place
    match name:
        case "[" | "test":
            return single_brackets(rest[:-1] if name == "[" else rest, scope, place)
        case "getopts" if scope.arguments:
            raise Refusal(f"{place}: `getopts` is not followed; write the values into the script, or {TRY_RUNNING}")
        case "false" | "getopts":
            return False
        case "cd" | "pushd":
            scope.folder = scope.path(rest[-1] if rest else scope.text("HOME") or ".")
        case "shift":
            count = int(rest[0]) if rest and rest[0].isdecimal() else 1
            scope.arguments = scope.arguments[count:]
        case "unset":
            for variable, _, index in (word.removesuffix("]").partition("[") for word in rest):
                others = scope.value(variable).items() if index else ()
                scope.variables[variable] = {key: text for key, text in others if key != index}
        case "set":
            _set(rest, scope)
        case "exit" if rest and rest != ["0"]:
            # A script's own checks are about the machine that it runs on, which need not be this one.
            scope.findings.stop = scope.findings.stop or place
            scope.failures += 1
        case "return":
            raise Return(name, rest in ([], ["0"]))
        case "exit" | "break" | "continue":
            raise Jump(name)
    return True


def _set(words: list[Word], scope: Scope) -> None:
    if "--" in words:
        scope.arguments = list(words[[*map(str, words)].index("--") + 1 :])
    elif options := re.search(r"(?:^| )([-+])(\w*a|\w*o allexport)", " ".join(words)):
        scope.exports_all = options[1] == "-"


def read(words: Sequence[Word], scope: Scope, given: Word | None, separators: str | None) -> None:
    """Run `read` or `mapfile`. Only a text that goes whole into one variable, or into one array, is followed."""
    targets = [word for word in words[1:] if word.isidentifier()]
    value = {"0": unknown(words[0].place, f"what `{words[0]}` reads")}
    if words[0] == "read" and given is not None and len(targets) == 1 and not is_unknown(given):
        if "-d" in words:
            value = {"0": given.strip()}
        elif re.fullmatch("-r?a|-ar", words[-2]) and len(separators or "") < 2:
            scope.findings.refuse_split_secret(given, (separators or "").strip() or None, words[0].place)
            line = without_unset(given).partition("\n")[0]
            fields = line.split((separators or "").strip() or None) if line else []
            value = {str(index): text for index, text in enumerate(fields)}
    for name in targets:
        scope.assign(name, value)
