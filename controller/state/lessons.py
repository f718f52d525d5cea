"""What running out of memory has taught, in a stored format: one set of precautions for each config."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from pydantic import Field

from tidegate.adapters.memory.exhaustion import EMPTY_BYTES
from tidegate.controller.budget.precautions import QUIET_S, Precautions
from tidegate.controller.budget.stored import Amount, Bytes, PositiveCount, Stored, StoredStep
from tidegate.controller.state.events import EventLog
from tidegate.controller.state.learned_file import LearnedFile

KEPT_CONFIGS = 50


class StoredPrecautions(Stored):
    max_chunk_tokens: PositiveCount | None = None
    max_requests: PositiveCount | None = None
    too_large: tuple[StoredStep, ...] = ()
    added_margin_bytes: Bytes = Field(default=0, alias="warm_up_bytes")
    free_then_bytes: Bytes = Field(default=0, alias="room_bytes")


class StoredLesson(StoredPrecautions):
    is_untried: bool = False
    margin_set_at: Amount | None = None  # in seconds since 1970


class StoredLessons(Stored):
    format: Literal["tidegate-lessons"] = "tidegate-lessons"
    version: Literal[1, 2] = 2
    configs: dict[str, StoredLesson] = Field(default_factory=dict)  # by fingerprint, the latest last
    # Version 1 had one config's precautions, and steps that did not say which build, weights or GPU had run them.
    steps_key: str = ""
    steps: tuple[StoredStep, ...] = ()
    precautions_key: str = ""
    precautions: StoredPrecautions = StoredPrecautions()


class Lessons:
    """An added margin halves for each whole day that has passed when the file is opened.

    Otherwise it would never end for a deployment that is stopped every night, and so has no quiet day of service.
    """

    def __init__(
        self, folder: Path | None = None, events: EventLog | None = None, clock: Callable[[], float] = time.time
    ) -> None:
        self._file, self._clock = LearnedFile(StoredLessons, folder and folder / "lessons.json", events), clock
        stored = self._file.record or StoredLessons()
        configs = stored.configs
        if stored.version == 1:
            configs = {stored.precautions_key: StoredLesson.model_validate(stored.precautions.model_dump())}
        self._configs = {fingerprint: _aged(lesson, clock()) for fingerprint, lesson in configs.items()}

    def precautions(self, fingerprint: str) -> Precautions:
        return self._configs.get(fingerprint, StoredLesson()).restore(Precautions)

    def keep(self, fingerprint: str, precautions: Precautions) -> None:
        if precautions == self.precautions(fingerprint):
            return
        before = self._configs.pop(fingerprint, StoredLesson())
        is_same_margin = precautions.added_margin_bytes == before.added_margin_bytes
        set_at = before.margin_set_at if is_same_margin and before.margin_set_at else self._clock()
        lesson = StoredLesson.model_validate(precautions).model_copy(update={"margin_set_at": set_at})
        self._configs = dict([*self._configs.items(), (fingerprint, lesson)][-KEPT_CONFIGS:])
        stored = self._file.record or StoredLessons()
        self._file.keep(stored.model_copy(update={"version": 2, "configs": self._configs}))


def _aged(lesson: StoredLesson, now: float) -> StoredLesson:
    if lesson.margin_set_at is None or now < lesson.margin_set_at + QUIET_S:
        return lesson
    days = int((now - lesson.margin_set_at) // QUIET_S)
    added_bytes = lesson.added_margin_bytes >> days
    if added_bytes < EMPTY_BYTES:
        added_bytes = 0
    set_at = lesson.margin_set_at + days * QUIET_S
    return lesson.model_copy(update={"added_margin_bytes": added_bytes, "margin_set_at": set_at})
