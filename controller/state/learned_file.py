"""A file whose content can be learned again, so that one which cannot be read or written is only warned of."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Generic, TypeVar

from pydantic import ValidationError

from tidegate.controller import storage
from tidegate.controller.budget.stored import Stored
from tidegate.controller.state.events import EventLog

Record = TypeVar("Record", bound=Stored)
Entry = TypeVar("Entry")


def with_latest(entries: Mapping[str, Entry], key: str, entry: Entry, most_entries: int) -> dict[str, Entry]:
    """Return the entries with that one last, and without the oldest if there are too many."""
    others = [item for item in entries.items() if item[0] != key]
    return dict([*others, (key, entry)][-most_entries:])


class LearnedFile(Generic[Record]):
    """Without a path, the record lasts only as long as this object."""

    def __init__(self, kind: type[Record], path: Path | None, events: EventLog | None) -> None:
        self.record: Record | None = None
        self._kind, self._path, self._events = kind, path, events
        self._is_unsaved = False
        self.saved_at = 0.0  # of the file as it was opened
        try:
            if path:
                self.record = kind.model_validate(json.loads(path.read_bytes()))
                self.saved_at = path.stat().st_mtime
        except FileNotFoundError:
            pass
        except ValidationError as error:
            self._warn(f"{path} is not used: {storage.first_problem(error)}")
        except (OSError, ValueError, RecursionError) as error:
            self._warn(f"{path} is not used: {error}")

    def keep(self, content: object) -> None:
        """Store a dataclass or a mapping that has the record's fields."""
        try:
            self.record = self._kind.model_validate(content)
            if self._path:
                self._path.parent.mkdir(exist_ok=True)
                storage.save_json(self._path, self.record.as_json())
            self._is_unsaved = False
        except ValidationError as error:
            self._warn(f"what was learned is not kept: {storage.first_problem(error)}")
        except OSError as error:
            if not self._is_unsaved:
                self._warn(f"what was learned is not saved, and lasts only until a stop: {error}")
            self._is_unsaved = True

    def forget(self) -> None:
        self.record = None
        if self._path:
            with contextlib.suppress(OSError):
                self._path.unlink()

    def _warn(self, message: str) -> None:
        if self._events:
            self._events.add("warning", message)
