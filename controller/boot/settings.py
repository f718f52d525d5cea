"""What a boot takes from the config, and from earlier launches."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from tidegate.adapters.protocol.levers import Lacks
from tidegate.controller.budget.fitting import BudgetRequest
from tidegate.controller.budget.precautions import Precautions
from tidegate.controller.state.lessons import Lessons
from tidegate.controller.state.profiles import Profiles
from tidegate.workers.engines.base import Engine
from tidegate.workers.engines.model import ModelShape
from tidegate.workers.spec import LaunchSpec, Layout

Pause = Callable[[Callable[[], bool]], None]  # holds the boot until that function says true


@dataclass(frozen=True)
class StatedLogits:
    size_bytes: int
    setting: str  # where the operator has stated it


@dataclass(frozen=True)
class BootSettings:
    engine: Engine
    model: ModelShape
    layout: Layout
    device: str
    mode: str  # as the operator has asked
    timeout_s: float
    probe: bool
    limited: bool  # by memory.limit
    request: BudgetRequest  # but for its largest chunk, which only the launched engine knows
    chunk_tokens: int | None  # that it is launched with; None leaves it to the engine
    stated_requests: int
    stated_logits: StatedLogits | None
    state_folder: Path
    fingerprint: Callable[[str], str]  # for that version of the engine
    memory_fingerprint: str
    ranks_fingerprint: str
    overridden: Lacks = field(default_factory=dict)  # by the operator's own scheduling flags

    def with_floor(self, floor_bytes: int) -> "BootSettings":
        """Put in the floor that the preflight has settled, since `auto` depends on the nodes."""
        return replace(self, request=replace(self.request, floor_bytes=floor_bytes))


@dataclass(frozen=True)
class Carryover:
    """What a boot takes from earlier launches and from the preflight."""

    lessons: Lessons = field(default_factory=Lessons)
    precautions: Precautions = field(default_factory=Precautions)
    profiles: Profiles = field(default_factory=Profiles)
    is_cold: bool = False  # the operator has asked for a new profile
    pins: Mapping[str, float | None] = field(default_factory=dict)
    misfits: Lacks = field(default_factory=dict)  # how managed boots of this build have failed
    specs: Sequence[LaunchSpec] = ()  # as the preflight has filled them in
    await_turn: Callable[[Pause], None] = lambda pause: None  # for memory that models share; the imports are done

    @property
    def adopts_weights(self) -> bool:
        return any(spec.weights.adopts for spec in self.specs)

    @property
    def adopts_cache(self) -> bool:
        return any(spec.keep.adopts for spec in self.specs)
