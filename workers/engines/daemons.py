"""The seam between Tidegate and an engine's weight daemon."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tidegate.workers.engines.flags import has_any, values_of
from tidegate.workers.spec import LaunchSpec


@dataclass(frozen=True)
class DaemonPlace:
    """Where one node's daemon is found."""

    folder: Path
    ports: tuple[int, ...]  # for its rendezvous on the first node, and for a draft model's
    health_port: int


class DaemonKind(ABC):
    """Weights are shared as file descriptors. That works between containers, and a rank's outlast the daemon."""

    marker: str  # a file in the package of every build that can share them so
    unfit_flags: Mapping[str, str]  # each with what the daemon does not take

    def objection(self, engine_args: Sequence[str]) -> str:
        if has_any("--weight-cache-mode", engine_args) or "ipc_cache" in values_of("--load-format", engine_args):
            return "engine_args chooses a weight cache itself"
        for flag, feature in self.unfit_flags.items():
            if has_any(flag, engine_args):
                return f"the engine's weight daemon does not take {feature}"
        return ""

    @abstractmethod
    def arguments(self, launcher: Sequence[str], spec: LaunchSpec, place: DaemonPlace) -> list[str]:
        """Return the daemon's command line, made from that of the engine's launcher."""

    @abstractmethod
    def client_arguments(self, place: DaemonPlace) -> list[str]:
        """Return the words for the end of the engine's command line."""

    def env(self, place: DaemonPlace) -> dict[str, str]:
        """Return the variables for both the daemon and the engine."""
        return {}

    @abstractmethod
    def is_ready(self, spec: LaunchSpec, place: DaemonPlace) -> bool: ...
