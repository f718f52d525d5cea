"""Read a YAML or JSON file into plain data in which every value is still the text that was typed.

So `1.10`, `0755`, `no` and `12:30` reach the code that knows what they mean, and not YAML's guesses.
"""

import contextlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from tidegate.controller.errors import Refusal

MAX_FILE_BYTES = 1 << 20
MAX_VALUES = 5000  # each alias counts for all that it stands for, and so does its text against the file's limit
MAX_VALUE_CHARS = 128 << 10  # Linux takes no argument or variable that is longer
MAX_DEPTH = 32
MAX_BRACKETS = 50_000
STANDARD_INPUT = Path("standard input")
_NULL = "tag:yaml.org,2002:null"
_MERGE = "tag:yaml.org,2002:merge"


def read_text(path: Path) -> str:
    try:
        with open(0 if path is STANDARD_INPUT else path, "rb", closefd=path is not STANDARD_INPUT) as file:
            raw = file.read(MAX_FILE_BYTES + 1)
        if len(raw) > MAX_FILE_BYTES:
            raise Refusal(f"{path}: it is larger than the limit of 1 MiB")
        return raw.decode(json.detect_encoding(raw))
    except OSError as error:
        raise Refusal(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise Refusal(f"{path}: line {number} is not UTF-8 text; save the file as UTF-8") from error
    except ValueError as error:
        raise Refusal(f"{path}: {error}") from error


def parse_document(text: str, path: Path | str) -> Any:
    try:
        return _parse(text)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        hint = "; indent with spaces, not tabs" if "'\\t'" in str(error.problem) else ""
        raise Refusal(f"{path}: {line}{', '.join(filter(None, [error.context, error.problem]))}{hint}") from error
    except RecursionError as error:
        raise Refusal(f"{path}: it is nested too deeply, or refers to itself") from error
    except (ValueError, yaml.YAMLError) as error:
        raise Refusal(f"{path}: {error}") from error


def read_file(path: Path, setting: str) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise Refusal(f"{setting}: {path}: {error.strerror}") from error
    if len(content) > MAX_FILE_BYTES:
        raise Refusal(f"{setting}: {path} is larger than the limit of 1 MiB")
    return content


def _parse(text: str) -> Any:
    if text.lstrip().startswith("{"):
        try:  # YAML would choke on JSON's tabs
            plain = json.loads(text, object_pairs_hook=_unique, parse_int=str, parse_float=str)
        except json.JSONDecodeError:
            text = text.replace("\t", " ")  # YAML's flow style, or JSON with comments and trailing commas
        else:
            _require_few(_count(plain))
            return plain
    _require_small(text)
    documents = [node for node in yaml.compose_all(text, yaml.SafeLoader) if node.tag != _NULL]
    if len(documents) > 1:
        raise ValueError(f"line {documents[1].start_mark.line + 1} starts a second document; a config is only one")
    return _Reader().plain(documents[0]) if documents else None


def _unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"duplicate key {key!r}")
        mapping[key] = value
    return mapping


def _require_few(values: int) -> None:
    if values > MAX_VALUES:
        raise ValueError(f"it has more than the limit of {MAX_VALUES:,} values")


def _count(plain: Any) -> int:
    if isinstance(plain, dict):
        return 1 + sum(map(_count, plain.values()))
    if isinstance(plain, list):
        return 1 + sum(map(_count, plain))
    return 1


def _require_small(text: str) -> None:
    """Check the limits with libyaml, which takes milliseconds.

    PyYAML's own parser words its errors better, but takes seconds for a megabyte.
    """
    if text.count("[") > MAX_BRACKETS:  # libyaml reads through them all before its first event
        raise RecursionError
    nodes = depth = 0
    with contextlib.suppress(yaml.YAMLError):
        for event in yaml.parse(text, yaml.CSafeLoader):
            if isinstance(event, yaml.NodeEvent):
                nodes += 1
            if isinstance(event, yaml.CollectionStartEvent):
                depth += 1
            elif isinstance(event, yaml.CollectionEndEvent):
                depth -= 1
            _require_few(nodes // 2)  # a key is a node too
            if depth > MAX_DEPTH:
                raise RecursionError
            if isinstance(event, yaml.ScalarEvent) and len(event.value) > MAX_VALUE_CHARS:
                raise ValueError(f"it has a value that is longer than the limit of {MAX_VALUE_CHARS:,} characters")


class _Reader:
    def __init__(self) -> None:
        self._values = self._chars = 0

    def plain(self, node: yaml.Node) -> Any:
        self._values += 1
        _require_few(self._values)
        if not node.tag.startswith("tag:yaml.org,2002:") or ":python/" in node.tag:
            raise ValueError(f"line {node.start_mark.line + 1}: the tag {node.tag} means nothing here")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node)
        if isinstance(node, yaml.SequenceNode):
            return [self.plain(item) for item in node.value]
        return None if node.tag == _NULL else self._text(node.value)

    def _text(self, text: str) -> str:
        self._chars += len(text)
        if self._chars > MAX_FILE_BYTES:
            raise ValueError("with its aliases written out, it is larger than the limit of 1 MiB")
        return text

    def _mapping(self, node: yaml.MappingNode) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        stated: dict[str, Any] = {}
        lines: dict[str, int] = {}
        for key_node, value_node in node.value:
            key = key_node.value
            line = key_node.start_mark.line + 1
            value = self.plain(value_node)
            if not isinstance(key, str):
                raise ValueError(f"line {line}: a key must be a word")
            if key in lines:
                raise ValueError(f"duplicate key {key!r}, on lines {lines[key]} and {line}")
            lines[self._text(key)] = line
            if key_node.tag != _MERGE:
                stated[key] = value
                continue
            for base in value if isinstance(value, list) else [value]:
                if not isinstance(base, dict):
                    raise ValueError(f"line {line}: << can only merge mappings")
                merged = base | merged
        return merged | stated
