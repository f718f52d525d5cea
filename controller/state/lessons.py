"""What earlier boots and real steps have taught, in a stored format."""

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter, ValidationError

from tidegate.adapters.protocol.messages import Measurement
from tidegate.controller import storage
from tidegate.controller.budget.precautions import Precautions
from tidegate.controller.state.events import EventLog


@dataclass(frozen=True)
class Stored:
    """Each part counts only for the settings that its key is the fingerprint of."""

    format: Literal["tidegate-lessons"] = "tidegate-lessons"
    version: Literal[1] = 1
    steps_key: str = ""
    steps: tuple[Measurement, ...] = ()
    precautions_key: str = ""
    precautions: Precautions = field(default_factory=Precautions)


_STORED = TypeAdapter(Stored)


class Lessons:
    """All of it can be learned again, so a file that cannot be read or written is only warned of."""

    def __init__(self, folder: Path | None = None, events: EventLog | None = None) -> None:
        self._path, self._events = folder and folder / "lessons.json", events
        self._stored, self._unsaved = Stored(), False
        try:
            if self._path:
                plain = json.loads(self._path.read_bytes(), object_hook=storage.with_field_names)
                self._stored = _STORED.validate_python(plain)
        except FileNotFoundError:
            pass
        except ValidationError as error:
            self._warn(f"{self._path} is not used: {storage.first_problem(error)}")
        except (OSError, ValueError, RecursionError) as error:
            self._warn(f"{self._path} is not used: {error}")

    def steps(self, key: str) -> tuple[Measurement, ...]:
        steps = self._stored.steps if key == self._stored.steps_key else ()
        return tuple(step for step in steps if step.shape.chunk_tokens + step.shape.decodes > 0)

    def precautions(self, key: str) -> Precautions:
        return self._stored.precautions if key == self._stored.precautions_key else Precautions()

    def keep_steps(self, key: str, steps: Sequence[Measurement]) -> None:
        self._keep(dataclasses.replace(self._stored, steps_key=key, steps=tuple(steps)))

    def keep_precautions(self, key: str, precautions: Precautions) -> None:
        self._keep(dataclasses.replace(self._stored, precautions_key=key, precautions=precautions))

    def _keep(self, stored: Stored) -> None:
        self._stored = stored
        try:
            if self._path:
                storage.save_json(self._path, storage.with_stored_keys(stored))
            self._unsaved = False
        except OSError as error:
            if not self._unsaved:
                self._warn(f"what was learned is not saved, and lasts only until a stop: {error}")
            self._unsaved = True

    def _warn(self, message: str) -> None:
        if self._events:
            self._events.add("warning", message)
