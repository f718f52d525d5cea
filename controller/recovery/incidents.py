"""What is kept of a failure, and what follows from it for the next launch. Pure."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tidegate.adapters.messages import Offer, Sample
from tidegate.adapters.recorder import Step
from tidegate.controller.budget.fitting import CHUNK_STEP_TOKENS, Wishes
from tidegate.controller.budget.ledger import chunk_page_tokens
from tidegate.controller.errors import EngineFailure, Lost, Stalled, TidegateError
from tidegate.controller.units import MIB, show_bytes

DIED, STALLED, LOST, OUT_OF_MEMORY, OPERATOR = CAUSES = ("died", "stalled", "lost", "out_of_memory", "operator")
MAX_BACK_OFF_S = 300
STABLE_S = 600  # after serving this long, the next failure counts as a first one
MAX_CAUTION = 3
CAUTION_FRACTION, LEAST_CAUTION_BYTES = 0.02, 256 * MIB
_NO_MEMORY = re.compile(
    r"OutOfMemory|out of memory|can(no|')t allocate memory|ALLOC_FAILED|running low on memory", re.I
)


@dataclass(frozen=True)
class LastWords:
    rank: int
    node: str
    sample: Sample
    age_s: float  # of the sample
    steps: tuple[Step, ...]


@dataclass(frozen=True)
class Incident:
    time: float
    generation: int
    cause: str
    message: str
    ranks: tuple[LastWords, ...]

    def __str__(self) -> str:
        return "\n".join([f"generation {self.generation} failed: {self.message}", *map(_describe, self.ranks)])


def cause_of(error: TidegateError) -> str:
    if isinstance(error, Stalled):
        return STALLED
    if isinstance(error, EngineFailure) and (ran_out(error) or "MemoryError" in str(error)):
        return OUT_OF_MEMORY
    return LOST if isinstance(error, Lost) else DIED


def ran_out(error: EngineFailure) -> bool:
    """Going by the allocator, the driver or the host. Any code may raise a plain MemoryError."""
    return error.oom_killed or bool(_NO_MEMORY.search(str(error)))


def back_off_s(failures: int) -> float:
    """For that many failures in a row. The first launch is at once."""
    return 0 if failures <= 1 else min(MAX_BACK_OFF_S, 5 << min(failures - 2, 16))


def careful(wishes: Wishes, offers: Mapping[int, Offer], caution: int, chunk_pinned: bool) -> Iterator[Wishes]:
    """From the most careful down, since a pinned size or context may leave no room for a margin.

    Each death for lack of memory halves the chunk, and takes a margin from the KV cache.
    """
    if caution:
        page = chunk_page_tokens(offer.kv for offer in offers.values())
        least = max(CHUNK_STEP_TOKENS, wishes.min_chunk_tokens or 0, wishes.max_chunk_tokens >> caution)
        chunk_tokens = min(wishes.max_chunk_tokens, -(-least // page) * page)
        wishes = wishes if chunk_pinned else dataclasses.replace(wishes, max_chunk_tokens=chunk_tokens)
        memory_bytes = min(offer.reading.limit_bytes or offer.reading.total_bytes for offer in offers.values())
        margin_bytes = max(LEAST_CAUTION_BYTES, round(memory_bytes * CAUTION_FRACTION))
        for margins in range(caution, 0, -1):
            yield dataclasses.replace(wishes, floor_bytes=wishes.floor_bytes + margins * margin_bytes)
    yield wishes


def _describe(last: LastWords) -> str:
    reserved, available = map(show_bytes, (last.sample.reading.reserved_bytes, last.sample.reading.usable_bytes))
    said = f"  rank {last.rank} had {reserved} reserved and {available} available"
    if not last.steps:
        return said
    step = last.steps[-1]
    shape = f"{step.chunk_tokens:,} tokens on a prefix of {step.prefix_tokens:,}"
    return f"{said}; its last chunk was {shape}, with {show_bytes(step.headroom_bytes)} of headroom"
