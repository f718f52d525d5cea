"""The kinds of value that a config's keys have, and how each is read from what was typed."""

import contextlib
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainValidator,
    TypeAdapter,
)

from tidegate.controller.config import references, units
from tidegate.controller.errors import suggest
from tidegate.workers.spec import Address

MAX_RANKS = 4096
MAX_ENGINE_ARGS = 1000
MAX_ENGINE_ARGS_CHARS = 128 << 10
MAX_TEXT_CHARS = 4095  # the longest path


@dataclass(frozen=True)
class KvPin:
    """A pinned KV size: per rank in bytes, or in tokens."""

    bytes: int | None = None
    tokens: int | None = None


def or_auto(parse: Callable[[Any], Any]) -> PlainValidator:
    return PlainValidator(lambda value: None if value is None or str(value).strip().lower() == "auto" else parse(value))


def _positive(parse: Callable[[Any], int]) -> Callable[[Any], int]:
    def checked(value: Any) -> int:
        if (number := parse(value)) == 0:
            raise ValueError("it must be more than 0")
        return number

    return checked


def one_of(*options: str) -> Callable[[Any], str]:
    def checked(value: Any) -> str:
        if (word := str(value).strip().lower()) not in options:
            raise ValueError(f"{value!r} is not known; {suggest(word, options)}")
        return word

    return checked


def switch(value: Any) -> bool:
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValueError:
        raise ValueError(f"{value!r} is not auto, true or false") from None


def matching(pattern: str, expected: str) -> AfterValidator:
    def checked(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError(f"{value!r} is not {expected}")
        return value

    return AfterValidator(checked)


size_bytes = _positive(units.parse_bytes)
token_count = _positive(units.parse_tokens)


def _tokens_within(low: int, high: int) -> Callable[[Any], int]:
    def checked(value: Any) -> int:
        if not low <= (tokens := token_count(value)) <= high:
            raise ValueError(f"it must be from {low} to {high:,} tokens")
        return tokens

    return checked


chunk_tokens = _tokens_within(1, 1 << 24)
context_tokens = _tokens_within(16, 1 << 27)


def kv_pin(value: Any) -> KvPin:
    return KvPin(tokens=token_count(value)) if units.says_tokens(value) else KvPin(bytes=size_bytes(value))


def number_within(low: float, high: float) -> Callable[[Any], float]:
    def checked(value: Any) -> float:
        if not low <= (number := units.parse_number(value)) <= high:
            raise ValueError(f"it must be from {low} to {high}")
        return number

    return checked


def fraction(value: Any) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (number := float(str(value))) <= 1:
            return number
    raise ValueError(f"{value!r} is not a number above 0 and up to 1, such as 0.85")


def _word(value: Any) -> Any:
    if isinstance(value, str) and "\0" in value:
        raise ValueError("it has a NUL character")
    if isinstance(value, str) and (half := re.search("[\ud800-\udc7f\udd00-\udfff]", value)):  # others stand for bytes
        raise ValueError(f"it has {half[0]!a}, which is half of a character")
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float) else value


def not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it must be a whole number")
    return value


def _shell_words(text: str) -> list[str]:
    """Split the text as a shell does.

    A backslash joins two lines. Before a flag it also does once YAML has folded them into one.
    """

    def joined(match: re.Match[str]) -> str:
        return match[0] if match[0][0] == "'" else re.sub(r"(?s)\\\r?\n|(\\.)", r"\1", match[0])

    pieces = r"""(?s)(?P<folded>(?<!\S)\\\s+(?=-))|'[^']*'|"(?:\\.|[^"\\])*"|\\\r\n|\\."""
    return shlex.split(re.sub(pieces, lambda match: "" if match["folded"] else joined(match), text))


def _split_arguments(value: Any) -> Any:
    """Takes one string, a list of words, or a list of `--flag value` lines."""
    if not isinstance(value, str | list):
        return value
    items = [] if isinstance(value, str) else value
    if sum(len(item) for item in items or [value] if isinstance(item, str)) > MAX_ENGINE_ARGS_CHARS:
        raise ValueError(f"it is longer than the limit of {MAX_ENGINE_ARGS_CHARS:,} characters")
    words: list[Any] = [*_shell_words(value)] if isinstance(value, str) else []
    for item in items:
        if isinstance(item, str) and (pair := re.fullmatch(r"(--?[\w.-]+)\s+(\S.*)", item, re.DOTALL)):
            words += [pair[1], pair[2]] if pair[2][0] in "{[" else _shell_words(item)  # JSON keeps its quotes
        else:
            words.append(item)
    if len(words) > MAX_ENGINE_ARGS:
        raise ValueError(f"it has more than the limit of {MAX_ENGINE_ARGS:,} words")
    return words


def _line(value: str) -> str:
    line = value.strip()
    if len(line) > MAX_TEXT_CHARS:
        raise ValueError(f"it is longer than the limit of {MAX_TEXT_CHARS:,} characters")
    return line


Word = Annotated[str, BeforeValidator(_word)]
Text = Annotated[Word, AfterValidator(_line), matching(r"[^\n]+", "one line of text")]
Count = Annotated[int, BeforeValidator(not_a_flag), Field(ge=1, le=MAX_RANKS)]
Seconds = Annotated[float, Field(ge=0, le=24 * 3600)]
Arguments = Annotated[list[Word], BeforeValidator(_split_arguments)]
Listen = Annotated[Address, PlainValidator(units.parse_address)]
Variables = dict[Annotated[str, matching(r"[A-Za-z_][\w.]*", "a variable's name")], Word]
# By the time that a config is parsed, `loading.bind` has replaced its references, and only their escapes are left.
Env = Annotated[Variables, AfterValidator(lambda env: {name: references.unescape(env[name]) for name in env})]
EngineArguments = Annotated[Arguments, AfterValidator(lambda words: [references.unescape(word) for word in words])]
Commands = Annotated[list[Word], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
