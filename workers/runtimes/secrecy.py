"""Tell the secrets among an engine's variables and arguments by their names, and take them out of text."""

import re
from collections.abc import Iterable, Mapping, Sequence

HIDDEN = "[secret]"
MIN_CHARS = 4  # hiding a shorter value would garble the log, and protect nothing
_SECRET_NAME = re.compile(r"((^|[-_.]|api)keys?|token|passw(or)?d|[-_]pa(ss|t)|credentials?)([-_]id)?$|secret", re.I)
_NOT_SECRET = re.compile(r"true|false|none|auto|\d{1,6}", re.I)
_URL_PASSWORD = re.compile(r"://(?:[^/:@\s]*:)?([^/@\s]+)@")

_NAMED_VALUE = re.compile(r"""(?<![\w-])([\w-]+=|--[\w-]+[ \t]+)(?=("[^"]*"|'[^']*'|[^\s;&|"']+))""")
_KEY_NAME = r"(?:api[-_]?keys?|(?:hf|auth|access|hub|admin)[-_]token|passw(?:or)?d|secret|authorization)"
_BEHIND_SECRET_NAME = re.compile(
    rf"""((?:--(?:\w+-)*{_KEY_NAME}(?:=|['",]* +)|{_KEY_NAME}['"]?(?:=|: +))(?:Bearer +)?|Bearer +)"""
    r"""(?!None\b)(?:\[[^\]]*\]|'[^']*'|"[^"]*"|[^\s,)'"]+)""",
    re.I,
)


class Secrets:
    def __init__(self, values: Iterable[str] = ()) -> None:
        self.values = frozenset(
            value for value in values if len(value) >= MIN_CHARS and not _NOT_SECRET.fullmatch(value)
        )
        # Logs are read by the line, and often show a value as Python or JSON spells it.
        forms: set[str] = set()
        for value in self.values:
            forms.update([value, *value.splitlines(), repr(value)[1:-1], value.replace('"', '\\"')])
        self._forms = sorted((form for form in forms if len(form) >= MIN_CHARS), key=len, reverse=True)

    @classmethod
    def among(cls, env: Mapping[str, str], arguments: Sequence[str] = ()) -> "Secrets":
        values = [value for name, value in env.items() if _SECRET_NAME.search(name)]
        values += [password for text in (*env.values(), *arguments) for password in _URL_PASSWORD.findall(text)]
        after_secret_flag = False
        for argument in arguments:  # a flag may take several values
            if argument.startswith("--"):
                flag, _, argument = argument.partition("=")
                after_secret_flag = bool(_SECRET_NAME.search(flag))
            if after_secret_flag:
                values.append(argument)
        return cls(values)

    @classmethod
    def in_commands(cls, commands: Sequence[str]) -> "Secrets":
        """Find those that shell commands spell out, as `NAME=VALUE`, after a flag or in a URL."""
        text = "\n".join(commands)
        named = [(name.rstrip("= \t"), value.strip("\"'")) for name, value in _NAMED_VALUE.findall(text)]
        values = [value for name, value in named if _SECRET_NAME.search(name)] + _URL_PASSWORD.findall(text)
        return cls(value for value in values if not value.startswith("$"))

    def __or__(self, other: "Secrets") -> "Secrets":
        return Secrets(self.values | other.values)

    def scrub(self, text: str) -> str:
        for form in self._forms:
            text = text.replace(form, HIDDEN)
        return text


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def hide_named(text: str) -> str:
    """Hide each value that stands behind the name of a secret, however short it is and wherever it comes from."""
    return _BEHIND_SECRET_NAME.sub(rf"\1{HIDDEN}", text)
