"""`${NAME}` and `${NAME:-default}` in a config's `env` and `engine_args`. `$${` stands for a literal `${`."""

import re
from collections.abc import Mapping

_TOKEN = re.compile(r"\$\$\{|\$\{(?:(?P<name>[A-Za-z_][A-Za-z0-9_]*)(?::-(?P<default>(?:(?!\$\{)[^}])*))?\})?")


def escape(text: str) -> str:
    """Spell the text so that none of it is taken for a reference."""
    return text.replace("${", "$${")


def unescape(text: str) -> str:
    return text.replace("$${", "${")


def expand(text: str, environment: Mapping[str, str]) -> str:
    """Return the literal text. A variable's value is never searched for references of its own."""

    def value_of(token: re.Match[str]) -> str:
        name = token["name"]
        default = token["default"]
        if token[0] == "$${":
            return "${"
        if name is None:
            raise ValueError("a reference is ${NAME} or ${NAME:-default}; for a literal ${, write $${")
        if default is not None:
            return environment.get(name) or default
        if name not in environment:
            raise ValueError(f"{name} is not set in the environment; export it, or write ${{{name}:-default}}")
        return environment[name]

    return _TOKEN.sub(value_of, text)
