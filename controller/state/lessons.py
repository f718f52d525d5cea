"""What running out of memory has taught, in a stored format: one set of precautions for each config."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from tidegate.adapters.protocol.messages import Measurement
from tidegate.controller.budget.precautions import Precautions
from tidegate.controller.state.events import EventLog
from tidegate.controller.state.learned_file import LearnedFile

KEPT_CONFIGS = 50


@dataclass(frozen=True)
class _Stored:
    format: Literal["tidegate-lessons"] = "tidegate-lessons"
    version: Literal[1, 2] = 2
    configs: dict[str, Precautions] = field(default_factory=dict)  # by fingerprint, the latest last
    # Version 1 had one config's precautions, and steps that did not say which build, weights or GPU had run them.
    steps_key: str = ""
    steps: tuple[Measurement, ...] = ()
    precautions_key: str = ""
    precautions: Precautions = field(default_factory=Precautions)


class Lessons:
    def __init__(self, folder: Path | None = None, events: EventLog | None = None) -> None:
        self._file = LearnedFile(_Stored, folder and folder / "lessons.json", events)

    def precautions(self, fingerprint: str) -> Precautions:
        return self._configs.get(fingerprint, Precautions())

    def keep(self, fingerprint: str, precautions: Precautions) -> None:
        if precautions == self.precautions(fingerprint):
            return
        others = [(key, kept) for key, kept in self._configs.items() if key != fingerprint]
        configs = dict([*others, (fingerprint, precautions)][-KEPT_CONFIGS:])
        stored = self._file.record or _Stored()
        self._file.keep(dataclasses.replace(stored, version=2, configs=configs))

    @property
    def _configs(self) -> dict[str, Precautions]:
        stored = self._file.record or _Stored()
        return {stored.precautions_key: stored.precautions} if stored.version == 1 else stored.configs
