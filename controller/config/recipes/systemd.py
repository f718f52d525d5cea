"""A systemd unit, with its drop-ins."""

import getpass
import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterator

from tidegate.controller.config.recipes.commands import Commands
from tidegate.controller.config.recipes.findings import Findings
from tidegate.controller.config.recipes.shell.scope import Scope
from tidegate.controller.config.recipes.text import Word, known, names, unknown, unset
from tidegate.controller.errors import Refusal

IS_A_UNIT = re.compile(r"(?:[ \t]*(?:[#;].*)?\n)*[ \t]*\[(Unit|Service|Install|Container)\]")
_READ = names("Environment EnvironmentFile PassEnvironment UnsetEnvironment WorkingDirectory ExecStartPre ExecStart")
_OF_THE_SUPERVISOR = re.compile(r"Type|Restart\w*|Timeout\w+|Kill\w+|Standard\w+|Syslog\w+|StartLimit\w+|ExecStop\w*")
_PIECE = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|(?:\\.|[^\s"'\\])+""")
_WORD = re.compile(f"(?:{_PIECE.pattern})+")
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "s": " "} | {sign: sign for sign in "\\\"'; "}
_FILE_LINE = re.compile(r"""(?m)^[ \t]*(\w+)[ \t]*=[ \t]*(?:'([^']*)'|"((?:\\.|[^"\\])*)"|((?:\\\n|.)*))""")


def read_unit(text: Word, findings: Findings) -> None:
    if re.search(r"(?m)^\[Container\]", text):
        raise Refusal(f"{text.place}: a Quadlet file is not read; import the unit that `systemctl cat` prints for it")
    drop_ins = sorted(glob.glob(glob.escape(f"{findings.path}.d") + "/*.conf"))  # noqa: PTH207
    settings: defaultdict[str, list[Word]] = defaultdict(list)
    for unit in filter(None, (text, *map(findings.read, drop_ins))):
        for key, value in _service_settings(unit):
            settings[key] = [*settings[key], value] if value else []
    user = settings["User"][-1] if settings.get("User") else None
    home = os.path.expanduser(f"~{user}") if user else findings.environment.get("HOME", "~")  # noqa: PTH111
    findings.environment = {} if home.startswith("~") else {"HOME": home}  # a unit has no other variable of this shell
    scope = Scope(findings, str(findings.folder))
    for value in settings["WorkingDirectory"]:
        scope.folder = scope.path(_specified(re.sub("^-?~", "%h", value).removeprefix("-"), value, findings))
    _set_variables(settings, scope)
    commands = Commands(findings)
    for value in (*settings["ExecStartPre"], *settings["ExecStart"]):
        if words := list(_command(value, scope)):
            commands.run(words, scope.copy())
    unused = [key for key, values in settings.items() if values and key not in _READ]
    if lost := [key for key in unused if not _OF_THE_SUPERVISOR.fullmatch(key)]:
        findings.note(f"these settings are not used, and belong in the unit that runs Tidegate: {', '.join(lost)}")
    if replaced := [key for key in unused if key not in lost]:
        findings.remark(f"Tidegate starts and stops the engine itself, so it leaves out {', '.join(replaced)}")


def _service_settings(unit: Word) -> Iterator[tuple[str, Word]]:
    section = joined = ""
    first_line = 0
    for number, line in enumerate([*map(str.strip, unit.split("\n")), ""]):
        if line.startswith(("#", ";")):
            continue
        if not joined:
            first_line = number
        joined += line.removesuffix("\\") + " "
        if line.endswith("\\"):
            continue
        key, equals, value = map(str.strip, joined.partition("="))
        if key.startswith("["):
            section = key
        elif section == "[Service]" and equals and key.isidentifier():
            yield key, Word(value, unit.place + first_line)
        elif section == "[Service]" and key:
            raise Refusal(f"{unit.place + first_line}: this is no setting; does the line before it lack a backslash?")
        joined = ""


def _set_variables(settings: defaultdict[str, list[Word]], scope: Scope) -> None:
    findings = scope.findings
    for value in settings["PassEnvironment"]:
        for name in value.split():
            scope.assign(name, {"0": scope.text(name) or unset(value.place, name)}, export=True)
    for value in settings["Environment"]:
        for name, equals, text in (word.partition("=") for word in _words(value, findings)):
            if not equals:
                raise Refusal(f"{value.place}: Environment takes NAME=VALUE; put a value with spaces in quotes")
            scope.assign(name, {"0": text}, export=True)
    for value in settings["EnvironmentFile"]:
        path = scope.path(known(_specified(value.removeprefix("-"), value, findings), "EnvironmentFile"))
        _require_access(path, value)
        content = findings.read(path)
        if content is None and not value.startswith("-"):
            raise Refusal(f"{value.place}: {path} is not on this machine, and the launch depends on its variables")
        if content is None:
            findings.note(f"{value.place}: {path} is not on this machine; add to `env` what it sets, such as a key")
        for name, literal, quoted, bare in _FILE_LINE.findall(content or ""):
            text = literal or re.sub(r'\\(["\\$`])', r"\1", quoted) or re.sub(r"\\\n|\\(.)", r"\1", bare).strip()
            scope.assign(name, {"0": text}, export=True)
    for value in settings["UnsetEnvironment"]:
        scope.variables |= {name: {} for name in value.split()}


def _require_access(path: str, setting: Word) -> None:
    """Refuse a file in a folder that is closed to this user, which would seem absent although systemd reads it."""
    try:
        os.stat(path)  # noqa: PTH116
    except PermissionError:
        raise Refusal(f"{setting.place}: {path} cannot be read; run the import as a user who may read it") from None
    except (OSError, ValueError):
        return


def _command(value: Word, scope: Scope) -> Iterator[Word]:
    """Yield the words. systemd splits a `$NAME` that stands alone, and never a `${NAME}`."""

    def variable(match: re.Match[str]) -> str:
        if match[1] is None:
            return "$"
        text = scope.text(match[1])
        return unset(value.place, match[1]) if text is None else text

    line = value.lstrip("-@:+!")
    prefixes = value.removesuffix(line)
    words = _words(Word(line, value.place), scope.findings)
    if "@" in prefixes:  # the second word only names the process
        del words[1:2]
    for word in words:
        if ":" in prefixes:
            yield Word(word, value.place)
        elif alone := re.fullmatch(r"\$(\w+)", word):
            yield from (Word(text, value.place) for text in _split(variable(alone), value))
        else:
            yield Word(re.sub(r"\$\$|\$\{(\w+)\}", variable, word), value.place)


def _words(value: Word, findings: Findings) -> list[str]:
    return [_specified(word, value, findings) for word in _split(value, value)]


def _split(text: str, setting: Word) -> list[str]:
    """Split at blanks, and undo quotes and C's escapes. Unlike a shell, systemd reads those in either kind of quote."""

    def unescaped(escape: re.Match[str]) -> str:
        code = escape[1]
        return chr(int(code[1:], 16)) if code[1:] else _ESCAPES.get(code, escape[0])

    def plain(piece: re.Match[str]) -> str:
        return re.sub(r"\\(x[0-9a-fA-F]{2}|.)", unescaped, piece[0][1:-1] if piece[0][0] in "\"'" else piece[0])

    if _WORD.sub("", text).strip():
        raise Refusal(f"{setting.place}: no closing quotation")
    return [_PIECE.sub(plain, word) for word in _WORD.findall(text)]


def _specified(text: str, setting: Word, findings: Findings) -> str:
    """Fill in specifiers such as `%h`."""
    unit = findings.path
    values = {"%": "%", "h": findings.environment.get("HOME"), "u": getpass.getuser(), "n": unit.name, "N": unit.stem}
    values["i"] = values["I"] = unit.stem.partition("@")[2]
    return re.sub(
        r"%([A-Za-z%])", lambda match: values.get(match[1]) or unknown(setting.place, f"systemd's {match[0]}"), text
    )
