"""What is kept of a failure."""

import re
from dataclasses import dataclass

from tidegate.adapters.memory.recorder import Step
from tidegate.adapters.protocol.messages import Sample
from tidegate.controller.config.units import show_bytes
from tidegate.controller.errors import EngineFailure, Lost, Stalled, TidegateError, WrongAnswers

CAUSES = ("died", "stalled", "lost", "out_of_memory", "leak", "wrong_answers", "operator")
DIED, STALLED, LOST, OUT_OF_MEMORY, LEAK, WRONG_ANSWERS, OPERATOR = CAUSES
# How a worker tells of a process that is gone and has sent no error.
_SILENT_END = re.compile(r"ranks? [\d to]+ on \S+: (its process \(pid \d+\) ended|the engine was killed by signal 9 )")


@dataclass(frozen=True)
class FailedRank:
    rank: int
    node: str
    sample: Sample  # its last
    age_s: float
    steps: tuple[Step, ...]

    def __str__(self) -> str:
        reserved, available = map(show_bytes, (self.sample.reading.reserved_bytes, self.sample.reading.usable_bytes))
        memory = f"rank {self.rank} had {reserved} reserved and {available} available"
        if not self.steps:
            return memory
        step = self.steps[-1]
        size = f"{step.chunk_tokens:,} tokens on a prefix of {step.prefix_tokens:,}"
        return f"{memory}; its last chunk was {size}, with {show_bytes(step.headroom_bytes)} of headroom"


@dataclass(frozen=True)
class Incident:
    time: float
    generation: int
    cause: str
    message: str
    ranks: tuple[FailedRank, ...] = ()

    @property
    def is_unexplained(self) -> bool:
        """Tell whether a process has just gone, as when someone kills it. A request's harm shows as an error."""
        return self.cause == DIED and _SILENT_END.match(self.message) is not None

    def __str__(self) -> str:
        return "\n  ".join([f"generation {self.generation} failed: {self.message}", *map(str, self.ranks)])


def cause_of(error: TidegateError) -> str:
    if isinstance(error, Stalled):
        return STALLED
    if isinstance(error, WrongAnswers):
        return WRONG_ANSWERS
    # Any code may raise a plain MemoryError, so that counts here, but does not have a first boot tried again.
    if isinstance(error, EngineFailure) and (error.out_of_memory or "MemoryError" in str(error).partition("\n")[0]):
        return OUT_OF_MEMORY
    return LOST if isinstance(error, Lost) else DIED
