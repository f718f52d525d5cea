"""The profiles that boots have measured, in a stored format: one file for each fingerprint."""

import contextlib
import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tidegate.adapters.domain.steps import Measurement, Probed
from tidegate.adapters.memory.profile import highest
from tidegate.controller.budget.stored import Bytes, Stored, StoredProbe
from tidegate.controller.state.events import EventLog
from tidegate.controller.state.learned_file import LearnedFile

KEPT_PROFILES = 50


@dataclass(frozen=True)
class KeptProfile:
    """A profile, with what a later boot must know of the one that measured it."""

    probed: Probed
    logits_bytes: int | None  # the budget that the probe ran with
    free_bytes: int  # what the weights had left then
    late_bytes: int | None = None  # what the ranks' own allocators took in warm-up, beyond the engine's estimate


class StoredProfile(Stored):
    format: Literal["tidegate-profile"] = "tidegate-profile"
    version: Literal[1] = 1
    probed: StoredProbe
    logits_bytes: Bytes | None
    free_bytes: Bytes
    late_bytes: Bytes | None = None


class Profiles:
    def __init__(self, folder: Path | None = None, events: EventLog | None = None) -> None:
        self._folder, self._events = folder and folder / "profiles", events
        self._files: dict[str, LearnedFile[StoredProfile]] = {}

    def get(self, fingerprint: str) -> KeptProfile | None:
        stored = self._file(fingerprint).record if fingerprint else None
        return stored.restore(KeptProfile) if stored else None

    def keep(self, fingerprint: str, profile: KeptProfile) -> None:
        """Store it, unless the fingerprint is empty, as that of a launch which cannot be known again."""
        if not fingerprint:
            return
        self._file(fingerprint).keep(profile)
        with contextlib.suppress(OSError):
            paths = sorted(self._folder.glob("*.json"), key=lambda path: -path.stat().st_mtime) if self._folder else []
            for path in paths[KEPT_PROFILES:]:
                path.unlink()

    def raise_by(self, fingerprint: str, steps: Iterable[Measurement]) -> None:
        if stored := self.get(fingerprint):
            probed = dataclasses.replace(stored.probed, served=highest(stored.probed.served, steps))
            self.keep(fingerprint, dataclasses.replace(stored, probed=probed))

    def forget(self, fingerprint: str) -> None:
        self._file(fingerprint).forget()

    def _file(self, fingerprint: str) -> LearnedFile[StoredProfile]:
        if fingerprint not in self._files:
            path = self._folder and self._folder / f"{fingerprint}.json"
            self._files[fingerprint] = LearnedFile(StoredProfile, path, self._events)
        return self._files[fingerprint]
