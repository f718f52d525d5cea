"""What the worker tells the engine's processes before they start."""

import dataclasses
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass

from tidegate.adapters.protocol.keeping import Keep
from tidegate.adapters.protocol.levers import MANAGING, Levers
from tidegate.adapters.protocol.weights import KeepWeights
from tidegate.adapters.protocol.wire import restore

VARIABLE = "TIDEGATE_RANK_SETTINGS"


def rank_number(grid: tuple[int, ...], dp_rank: int, stage: int, tp_rank: int) -> int:
    dp, pp, tp = grid
    return (dp_rank % dp * pp + stage) * tp + tp_rank  # attention DP's groups lie within TP, and add no ranks


@dataclass(frozen=True)
class UserAdapter:
    name: str
    path: str
    module: str


@dataclass(frozen=True)
class DiskSettings:
    root: str
    size_bytes: int  # for all ranks of this host
    fingerprint: str
    host_ranks: tuple[int, ...]
    is_cold: bool = False  # no file in the root is to be kept
    distrusts_files: bool = False  # this fingerprint's are not


@dataclass(frozen=True)
class Settings:
    engine: str
    device: str
    socket_path: str
    adapters: tuple[UserAdapter, ...]
    limit_bytes: int | None
    answer_timeout_s: float
    levers: Levers = MANAGING  # if the build has every hook; the controller's `Capabilities` have the last word
    grid: tuple[int, ...] = (1, 1, 1)  # the sizes of DP, PP and TP
    resumes: bool = False  # whether there is a gateway to resume streams for
    step_timeout_s: float = 0  # the least that a collective waits for the other ranks
    checks_answers: bool = True
    follows_wrong_answers: bool = False  # the last generation was ended for them
    local_ranks: tuple[int, ...] = ()  # those of this node
    disk: DiskSettings | None = None  # for prefixes
    keep: Keep = dataclasses.field(default_factory=Keep)
    weights: KeepWeights = dataclasses.field(default_factory=KeepWeights)

    @property
    def holder_path(self) -> str:
        """Return where the agent takes the memory that it is to hold."""
        return f"{self.socket_path}.holder"

    def knob_socket_path(self, dp_rank: int) -> str:
        """Return where the knobs go, for an engine that has no route for live settings."""
        return f"{self.socket_path}.knobs-{dp_rank}"

    def steps_path(self, rank: int) -> str:
        return f"{self.socket_path}.steps-{rank}"

    def as_env(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(dataclasses.asdict(self))}

    @classmethod
    def from_env(cls, env: Mapping[str, str] = os.environ) -> "Settings":
        return restore(cls, json.loads(env[VARIABLE]))
