"""Write a parsed config's values as a config spells them. Pure."""

import shlex
from collections.abc import Iterator, Sequence

from tidegate.controller.config.schema import Section
from tidegate.controller.config.units import spell_bytes
from tidegate.controller.config.values import KvPin

_WORD_LISTS = ("engine_args", "container.args")
_SIZES = ("memory.floor", "memory.limit", "prefix_cache.disk.size")
_WITHOUT_AUTO = (
    "request_log",
    "container",
    "memory.limit",
    "memory.fraction",
    "_file",
    ".tls",
    "_url",
    ".address",
    ".disk",
)


def flatten(key: str, value: object) -> Iterator[tuple[str, str]]:
    """Yield each dotted key under that one with its value. Keys that are not set and have no `auto` are left out."""
    if isinstance(value, Section | dict):
        for name, inner in dict(value).items():
            yield from flatten(f"{key}.{name}".lstrip("."), inner)
    elif isinstance(value, list) and key in _WORD_LISTS:
        # Quoting would spell a secret in a way that `Secrets.scrub` does not know.
        if value:
            yield key, " ".join(value) if all(word == shlex.quote(word) for word in value) else repr(value)
    elif isinstance(value, list):
        for index, inner in enumerate(value):
            yield from flatten(f"{key}[{index}]", inner)
    elif value is not None:
        yield key, _spell(key, value)
    elif not key.endswith(_WITHOUT_AUTO):
        yield key, "auto"


def _spell(key: str, value: object) -> str:
    match value:
        case KvPin(bytes=int(size)):
            return spell_bytes(size)
        case KvPin():
            return f"{value.tokens} tokens"
        case bool():
            return str(value).lower()
        case int() if key in _SIZES or key.endswith("_bytes"):
            return spell_bytes(value)
        case float():
            return f"{value:.12g}"
    return str(value)


def by_flag(words: Sequence[str]) -> list[tuple[str, ...]]:
    """Group a command line's words into its flags, each with its values."""
    groups: list[tuple[str, ...]] = []
    for word in words:
        starts_a_flag = word.startswith("-") and not word[1:2].isdigit()
        if starts_a_flag or not groups:
            groups.append((word,))
        else:
            groups[-1] += (word,)
    return groups
