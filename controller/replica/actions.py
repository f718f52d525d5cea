"""What the supervisor can have done, and what it then gets to see."""

from dataclasses import dataclass

from tidegate.adapters.protocol.levers import Lever
from tidegate.controller.errors import EngineFailure, Lost, Refusal, TidegateError
from tidegate.controller.state.incidents import OUT_OF_MEMORY, FailedRank, cause_of


@dataclass(frozen=True)
class Adopt:
    """Take over the engine that the last controller left serving."""


@dataclass(frozen=True)
class Prepare:
    """Have every worker there, every old process gone, and every node checked."""


@dataclass(frozen=True)
class Launch:
    """Start the next generation, and boot it."""


@dataclass(frozen=True)
class Announce:
    first: bool


@dataclass(frozen=True)
class Watch:
    """Look at the workers once."""


@dataclass(frozen=True)
class Drain:
    """Let the running requests finish."""

    stopping: bool
    reason: str = ""  # unless the operator has asked for it
    gives_way: bool = False  # to other models


@dataclass(frozen=True)
class Sleep:
    """Give the memory up with the engine alive, wait for the next turn, and wake."""


@dataclass(frozen=True)
class EndEngine:
    detail: str
    wait_s: float = 0  # until the next launch
    failure: str = ""  # both for the events
    warning: str = ""
    doubles_margin: bool = False  # it has run out of memory while it served


@dataclass(frozen=True)
class Switch:
    """End the engine, and put the new config on trial."""


@dataclass(frozen=True)
class Revert:
    """End the engine, and go back to the last config that booted."""

    cause: str


@dataclass(frozen=True)
class Wait:
    seconds: float
    detail: str = ""


@dataclass(frozen=True)
class Rest:
    """Run nothing, until the model is wanted."""


@dataclass(frozen=True)
class ShutDown:
    """Remove the workers, with whatever they run. The last action."""

    error: TidegateError | None = None


Action = (
    Adopt | Prepare | Launch | Announce | Watch | Drain | Sleep | EndEngine | Switch | Revert | Wait | Rest | ShutDown
)


@dataclass(frozen=True)
class Done:
    pass


@dataclass(frozen=True)
class CutShort:
    """A stop, a restart or a new config has interrupted the action, or the standby that it waited for has failed."""


@dataclass(frozen=True)
class Failed:
    """The engine is known to be dead or stuck, or its boot has ended."""

    error: TidegateError
    gist: str  # its first line, without secrets

    @property
    def cause(self) -> str:
        return cause_of(self.error)

    @property
    def ran_out(self) -> bool:
        return self.cause == OUT_OF_MEMORY

    @property
    def worker_lost(self) -> bool:
        return isinstance(self.error, Lost)

    @property
    def may_come_from_keeping(self) -> bool:
        """Tell whether kept weights could be the cause. A config that does not fit beside them fits nowhere."""
        if isinstance(self.error, EngineFailure):
            return not self.error.precedes_keeping
        return not isinstance(self.error, Refusal)


@dataclass(frozen=True)
class BootFailed:
    """A boot has failed, with all that bears on whether the next may get further."""

    failure: Failed
    precautions: str = ""  # with which it may not run out of memory again
    misfit: Lever | None = None  # whose hooks met other insides than they took the build to have
    had_kept_weights: bool = False
    has_moved_weights: bool = False  # it has loaded them, and was to keep them
    had_kept_cache: bool = False
    was_standby: bool = False


@dataclass(frozen=True)
class Leaking:
    """The engine still serves, but its own growth keeps prefills held."""

    description: str


@dataclass(frozen=True)
class Unfit:
    error: TidegateError


@dataclass(frozen=True)
class Unwanted:
    """The model starts on demand, and there is none."""


@dataclass(frozen=True)
class MaySleep:
    """The engine has finished its requests, and need not end to give way."""


@dataclass(frozen=True)
class Silent:
    """Some worker gives no view, and is not known to be dead."""

    description: str
    engine_answers: bool | None  # None if it could not be asked

    def as_failure(self) -> Failed:
        message = f"{self.description}, and the engine does not answer either"
        return Failed(Lost(message), message)


Outcome = Done | CutShort | Failed | BootFailed | Leaking | Unfit | Unwanted | MaySleep | Silent


@dataclass(frozen=True)
class Observation:
    outcome: Outcome
    now: float  # on a clock that only goes forward
    time: float = 0  # of day
    stop: bool = False
    restart: bool = False  # each request is seen once
    ranks: tuple[FailedRank, ...] = ()
    change: bool = False  # seen until the switch
    cold: bool = False  # with a restart
    takes_over: bool = False  # a full standby is to follow this generation
    is_needed: bool = False  # other replicas would end with this one
    leaving_reason: str = ""  # why it is to give up a memory that models share; seen until it has
    standbys_refusal: Failed | None = None  # of the kept weights; each is seen once
