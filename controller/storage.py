"""Files that Tidegate keeps for itself, as JSON."""

import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from boltons.fileutils import atomic_save

if TYPE_CHECKING:
    from pydantic import ValidationError

# Fields whose keys in boot reports and lessons are older than their names.
_KEYS = {"shape": "rung", "request": "wishes", "added_margin_bytes": "warm_up_bytes", "free_then_bytes": "room_bytes"}
_FIELDS = {key: field for field, key in _KEYS.items()}


def save_json(path: Path, plain: object) -> None:
    """Whole or not at all, also after a power cut."""
    with atomic_save(str(path), overwrite_part=True) as file:
        assert file is not None
        file.write(json.dumps(plain, indent=1).encode() + b"\n")


def with_stored_keys(record: Any) -> dict[str, Any]:
    return dataclasses.asdict(record, dict_factory=lambda fields: {_KEYS.get(name, name): v for name, v in fields})


def with_field_names(stored: dict[str, Any]) -> dict[str, Any]:
    """The reverse, as JSON's `object_hook`."""
    return {_FIELDS.get(key, key): value for key, value in stored.items()}


def first_problem(error: "ValidationError") -> str:
    first = error.errors()[0]
    return f"{'.'.join(_KEYS.get(str(part), str(part)) for part in first['loc'])}: {first['msg']}"
