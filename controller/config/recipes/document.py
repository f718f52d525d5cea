"""A recipe in YAML, with the line of each key."""

import contextlib
import functools
from dataclasses import dataclass
from typing import Any

import yaml
from pydantic import TypeAdapter, ValidationError

from tidegate.controller.config.recipes.text import Place, Word
from tidegate.controller.config.values import Arguments
from tidegate.controller.errors import Refusal


@dataclass(frozen=True)
class Document:
    text: Word
    data: dict[str, Any]  # every value as the text that was typed

    @functools.cached_property
    def typed(self) -> dict[str, Any]:
        """Return the data as the recipe's own launcher reads it."""
        try:
            return as_mapping(next(filter(None, yaml.safe_load_all(self.text.expandtabs(1))), None))
        except (yaml.YAMLError, ValueError) as error:
            raise Refusal(f"{self.text.place}: {error}") from error

    @functools.cached_property
    def _root(self) -> yaml.Node | None:
        with contextlib.suppress(yaml.YAMLError):  # JSON may have tabs
            return next((node for node in yaml.compose_all(self.text) if isinstance(node, yaml.MappingNode)), None)
        return None

    def place(self, *keys: str | int) -> Place:
        """Return where that value begins, or else the nearest one around it."""
        node = self._root
        line = 0
        for key in keys:
            if isinstance(node, yaml.SequenceNode):
                pairs = [(item, item) for index, item in enumerate(node.value) if index == key]
            elif isinstance(node, yaml.MappingNode):
                pairs = [(key_node, value_node) for key_node, value_node in node.value if key_node.value == key]
            else:
                pairs = []
            if not pairs:
                break
            start, node = pairs[0]
            line = start.start_mark.line
            is_block_text = getattr(node, "style", None) in ("|", ">")
            if is_block_text:
                line += 1
        return self.text.place + line

    def words(self, command: Any, *keys: str) -> list[Word]:
        """Split a command that is a list of words, or one string that no shell reads."""
        if isinstance(command, list):
            return [Word(str(word), self.place(*keys, index)) for index, word in enumerate(command)]
        try:
            return [Word(word, self.place(*keys)) for word in TypeAdapter(Arguments).validate_python(command or "")]
        except ValidationError as error:
            problem = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise Refusal(f"{self.place(*keys)}: {keys[-1]}: {problem}") from None


def as_mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def is_true(value: Any) -> bool:
    return str(value).lower() in ("true", "yes", "on")
