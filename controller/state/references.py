"""The canary's answers in earlier boots, in a stored format: one reference for each fingerprint."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import Field

from tidegate.controller.budget.stored import Stored
from tidegate.controller.state.events import EventLog
from tidegate.controller.state.learned_file import LearnedFile, with_latest
from tidegate.workers.engines.canary import Answer

KEPT_REFERENCES = 50


@dataclass(frozen=True)
class Reference:
    answers: tuple[Answer, ...]
    spread: float | None = None  # how far a second boot was from them; None until one has agreed


class StoredReference(Stored):
    answers: tuple[tuple[dict[str, float], ...], ...]
    spread: float | None = Field(default=None, ge=0, le=1)


class StoredReferences(Stored):
    format: Literal["tidegate-canary"] = "tidegate-canary"
    version: Literal[1] = 1
    references: dict[str, StoredReference] = Field(default_factory=dict)  # the latest last


class References:
    """An empty key is that of a launch which cannot be known again, and has no reference."""

    def __init__(self, folder: Path, events: EventLog) -> None:
        self.path = folder / "canary.json"
        self._file = LearnedFile(StoredReferences, self.path, events)

    def get(self, key: str) -> Reference | None:
        stored = self._stored.get(key)
        return stored.restore(Reference) if stored else None

    def keep(self, key: str, reference: Reference) -> None:
        if key:
            self._file.keep({"references": with_latest(self._stored, key, reference, KEPT_REFERENCES)})

    @property
    def _stored(self) -> dict[str, StoredReference]:
        return self._file.record.references if self._file.record else {}
