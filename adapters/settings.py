"""What the worker tells the engine's processes before they start."""

import dataclasses
import json
import os
from dataclasses import dataclass

from tidegate.adapters.wire import restore

VARIABLE = "TIDEGATE_RANK_SETTINGS"


@dataclass(frozen=True)
class UserAdapter:
    name: str
    path: str
    module: str


@dataclass(frozen=True)
class Settings:
    engine: str
    device: str
    socket_path: str
    adapters: tuple[UserAdapter, ...]
    limit_bytes: int | None
    answer_timeout_s: float

    def as_env(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(dataclasses.asdict(self))}

    @classmethod
    def from_env(cls) -> "Settings":
        return restore(cls, json.loads(os.environ[VARIABLE]))
