"""What the worker tells the engine's processes before they start."""

import dataclasses
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass

from tidegate.adapters.protocol.levers import ALL_LEVERS, Levers
from tidegate.adapters.protocol.wire import restore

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
    probe: bool = True
    levers: Levers = ALL_LEVERS

    @property
    def knob_socket_path(self) -> str:
        """For an engine that has no route of its own for live settings."""
        return self.socket_path + ".knobs"

    def steps_path(self, rank: int) -> str:
        return f"{self.socket_path}.steps-{rank}"

    def as_env(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(dataclasses.asdict(self))}

    @classmethod
    def from_env(cls, env: Mapping[str, str] = os.environ) -> "Settings":
        return restore(cls, json.loads(env[VARIABLE]))
