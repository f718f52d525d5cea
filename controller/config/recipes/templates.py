"""Fill in a Spark recipe's `{placeholders}` as its launcher does."""

import re
from collections.abc import Callable, Mapping

from tidegate.controller.config.documents import MAX_VALUE_CHARS
from tidegate.controller.config.recipes.text import Place
from tidegate.controller.errors import Refusal

_MAX_ROUNDS = 10
_BRACES = {0xFDD4: "{", 0xFDD5: "}"}  # Unicode keeps these marks out of all text


def formatted(command: str, values: Mapping[str, str], place: Place) -> str:
    """Fill in the command as Python's `str.format` does."""

    def value(match: re.Match[str]) -> str:
        if match[1] is not None and match[1] not in values:
            line = place + command.count("\n", 0, match.start())
            named = match[0] if match[1].isidentifier() else "what stands in braces"
            raise Refusal(f"{line}: {named} is not in `defaults`; a brace of the command's own must be doubled")
        return match[0][0] if match[1] is None else values[match[1]]

    return _bounded(r"\{\{|\}\}|\{([^{}]*)\}", value, command, place)


def substituted(command: str, values: Mapping[str, str], place: Place) -> str:
    """Fill in the text as sparkrun does. If it doubles an opening brace, all its doubled braces stand for one."""
    command = placeholders_filled(_undoubled(command), {key: _undoubled(text) for key, text in values.items()}, place)
    if left := re.search(r"(?<!\S)\{[a-z_]+\}(?!\S)", command):
        raise Refusal(f"{place + command.count(chr(10), 0, left.start())}: {left[0]} is not in `defaults`")
    return command.translate(_BRACES)


def _undoubled(text: str) -> str:
    """Hide each doubled brace from the placeholders. JSON that only ends in `}}` has none."""
    if "{{" not in text:
        return text
    hidden = {brace * 2: chr(mark) for mark, brace in _BRACES.items()}
    return re.sub(r"\{\{|\}\}|\{[\w.-]+\}", lambda match: hidden.get(match[0], match[0]), text)


def placeholders_filled(text: str, values: Mapping[str, str], place: Place) -> str:
    """Values may contain placeholders of their own, and other braces stay."""
    for _ in range(_MAX_ROUNDS):
        text = _bounded(r"\{([\w.-]+)\}", lambda match: values.get(match[1], match[0]), text, place)
    return text


def _bounded(pattern: str, value: Callable[[re.Match[str]], str], text: str, place: Place) -> str:
    if sum(len(value(match)) for match in re.finditer(pattern, text)) > MAX_VALUE_CHARS:
        raise Refusal(f"{place}: filled in, it is longer than the limit of {MAX_VALUE_CHARS:,} characters")
    return re.sub(pattern, value, text)
