"""A file whose content can be learned again, so that one which cannot be read or written is only warned of."""

import json
from pathlib import Path
from typing import Generic, TypeVar

from pydantic import TypeAdapter, ValidationError

from tidegate.controller import storage
from tidegate.controller.state.events import EventLog

Record = TypeVar("Record")


class LearnedFile(Generic[Record]):
    def __init__(self, kind: type[Record], path: Path | None, events: EventLog | None) -> None:
        self.record: Record | None = None
        self._path, self._events, self._is_unsaved = path, events, False
        try:
            if path:
                plain = json.loads(path.read_bytes(), object_hook=storage.with_field_names)
                self.record = TypeAdapter(kind).validate_python(plain)
        except FileNotFoundError:
            pass
        except ValidationError as error:
            self._warn(f"{path} is not used: {storage.first_problem(error)}")
        except (OSError, ValueError, RecursionError) as error:
            self._warn(f"{path} is not used: {error}")

    def keep(self, record: Record) -> None:
        self.record = record
        try:
            if self._path:
                self._path.parent.mkdir(exist_ok=True)
                storage.save_json(self._path, storage.with_stored_keys(record))
            self._is_unsaved = False
        except OSError as error:
            if not self._is_unsaved:
                self._warn(f"what was learned is not saved, and lasts only until a stop: {error}")
            self._is_unsaved = True

    def _warn(self, message: str) -> None:
        if self._events:
            self._events.add("warning", message)
