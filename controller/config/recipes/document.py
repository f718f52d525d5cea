"""A recipe in YAML, with the line of each key."""

import contextlib
import functools
from dataclasses import dataclass
from typing import Any

import yaml
from pydantic import TypeAdapter, ValidationError

from tidegate.controller.config.recipes.text import Place, Word
from tidegate.controller.config.schema import Arguments
from tidegate.controller.errors import Refusal


@dataclass(frozen=True)
class Document:
    text: Word
    data: dict[str, Any]  # every value as the text that was typed

    @functools.cached_property
    def typed(self) -> dict[str, Any]:
        """As the recipe's own launcher reads it."""
        try:
            return as_mapping(next(filter(None, yaml.safe_load_all(self.text.expandtabs(1))), None))
        except (yaml.YAMLError, ValueError) as error:
            raise Refusal(f"{self.text.place}: {error}") from error

    @functools.cached_property
    def _root(self) -> yaml.Node | None:
        with contextlib.suppress(yaml.YAMLError):  # JSON may have tabs
            return next((own for own in yaml.compose_all(self.text) if isinstance(own, yaml.MappingNode)), None)
        return None

    def place(self, *keys: str | int) -> Place:
        """Where that value begins, or else the nearest one around it."""
        node, line = self._root, 0
        for key in keys:
            if isinstance(node, yaml.SequenceNode):
                pairs = [(own, own) for index, own in enumerate(node.value) if index == key]
            else:
                pairs = [own for own in node.value if own[0].value == key] if isinstance(node, yaml.MappingNode) else []
            if not pairs:
                break
            start, node = pairs[0]
            line = start.start_mark.line + (getattr(node, "style", None) in ("|", ">"))
        return self.text.place + line

    def words(self, command: Any, *keys: str) -> list[Word]:
        """A command that is a list of words, or one string that no shell reads."""
        if isinstance(command, list):
            return [Word(str(own), self.place(*keys, index)) for index, own in enumerate(command)]
        try:
            return [Word(own, self.place(*keys)) for own in TypeAdapter(Arguments).validate_python(command or "")]
        except ValidationError as error:
            problem = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise Refusal(f"{self.place(*keys)}: {keys[-1]}: {problem}") from None


def as_mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def is_true(value: Any) -> bool:
    return str(value).lower() in ("true", "yes", "on")
