"""What running out of memory has taught, in a stored format: one set of precautions for each config."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from pydantic import Field

from tidegate.adapters.memory.exhaustion import EMPTY_BYTES
from tidegate.controller.budget.precautions import Precautions
from tidegate.controller.budget.stored import Amount, Bytes, PositiveCount, Stored, StoredStep
from tidegate.controller.state.events import EventLog
from tidegate.controller.state.learned_file import LearnedFile, with_latest

KEPT_CONFIGS = 50
QUIET_S = 24 * 3600  # without running out of memory: a day has every kind of traffic


class StoredPrecautions(Stored):
    max_chunk_tokens: PositiveCount | None = None
    max_requests: PositiveCount | None = None
    too_large: tuple[StoredStep, ...] = ()
    added_margin_bytes: Bytes = Field(default=0, alias="warm_up_bytes")
    free_then_bytes: Bytes = Field(default=0, alias="room_bytes")


class StoredLesson(StoredPrecautions):
    is_untried: bool = False
    # In seconds since 1970.
    margin_set_at: Amount = 0
    sizes_set_at: Amount = 0
    sizes_end_at: Amount = 0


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
    """Nothing here lasts for good, since another process may have been the cause.

    An added margin halves for each day on which it has not been raised. Smaller sizes end after a day. If the next boot
    needs them again, they last twice as long as they had been in force, so that ever fewer boots fail for trying.
    """

    def __init__(
        self, folder: Path | None = None, events: EventLog | None = None, clock: Callable[[], float] = time.time
    ) -> None:
        self._file, self._clock = LearnedFile(StoredLessons, folder and folder / "lessons.json", events), clock
        stored = self._file.record or StoredLessons()
        self._configs = stored.configs
        if stored.version == 1:
            self._configs = {stored.precautions_key: _dated(stored.precautions, self._file.saved_at)}

    def precautions(self, fingerprint: str) -> Precautions:
        lesson = self._lesson(fingerprint)
        precautions = lesson.restore(Precautions)
        if precautions.lowers_sizes and self._clock() >= lesson.sizes_end_at:
            return precautions.margin_only()
        return precautions

    def keep(self, fingerprint: str, precautions: Precautions) -> None:
        now, before = self._clock(), self._lesson(fingerprint)
        in_force = self.precautions(fingerprint)
        if precautions == in_force == before.restore(Precautions):
            return
        lesson = _dated(precautions, now)
        if precautions.added_margin_bytes == before.added_margin_bytes:
            lesson = lesson.model_copy(update={"margin_set_at": before.margin_set_at})
        if in_force.lowers_sizes:
            lesson = lesson.model_copy(update=before.model_dump(include={"sizes_set_at", "sizes_end_at"}))
        elif before.restore(Precautions).lowers_sizes:  # they have ended, and no boot has served without them
            lesson = lesson.model_copy(update={"sizes_end_at": now + 2 * max(QUIET_S, now - before.sizes_set_at)})
        self._configs = with_latest(self._configs, fingerprint, lesson, KEPT_CONFIGS)
        stored = self._file.record or StoredLessons()
        self._file.keep(stored.model_copy(update={"version": 2, "configs": self._configs}))

    def _lesson(self, fingerprint: str) -> StoredLesson:
        return _with_aged_margin(self._configs.get(fingerprint, StoredLesson()), self._clock())


def _dated(precautions: Precautions | StoredPrecautions, set_at: float) -> StoredLesson:
    times = {"margin_set_at": set_at, "sizes_set_at": set_at, "sizes_end_at": set_at + QUIET_S}
    return StoredLesson.model_validate(precautions).model_copy(update=times)


def _with_aged_margin(lesson: StoredLesson, now: float) -> StoredLesson:
    days = int((now - lesson.margin_set_at) // QUIET_S)
    if days <= 0:
        return lesson
    added_bytes = lesson.added_margin_bytes >> days
    if added_bytes < EMPTY_BYTES:
        added_bytes = 0
    set_at = lesson.margin_set_at + days * QUIET_S
    return lesson.model_copy(update={"added_margin_bytes": added_bytes, "margin_set_at": set_at})
