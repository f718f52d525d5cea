"""Move the chunk size and the release threshold by the worst rank's memory: down fast, up slowly. Pure."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from tidegate.controller.knobs import DEFAULT_EMPTY_CACHE_TOKENS, Range
from tidegate.controller.units import MIB, show_bytes

STALE_S = 5
TIGHTEN_EVERY_S = 2  # long enough for the last move to show in the samples
CALM_S = 8
MAX_CALM_MARGIN_BYTES = 256 * MIB
SMALLEST_TOKENS = 256  # below this, prefill slows down much and saves little
MIN_LEVELS = 3


@dataclass(frozen=True)
class RankMemory:
    available_bytes: int
    age_s: float


@dataclass(frozen=True)
class Scale:
    """Level 0 is full speed. Each further level halves both knobs."""

    chunks: Range
    smallest_chunk_tokens: int
    ranks: int
    idle_available_bytes: int  # of the tightest rank, right after boot

    @property
    def top_level(self) -> int:
        return max(MIN_LEVELS, math.ceil(math.log2(self.chunks.high / self.smallest_chunk_tokens)))

    def knobs(self, level: int) -> dict[str, int]:
        step = self.chunks.step
        smallest = min(self.chunks.high, math.ceil(self.smallest_chunk_tokens / step) * step)
        return {
            "chunk_tokens": max(smallest, (self.chunks.high >> level) // step * step),
            "empty_cache_tokens": max(SMALLEST_TOKENS, DEFAULT_EMPTY_CACHE_TOKENS >> level),
        }


@dataclass(frozen=True)
class TunerState:
    level: int = 0
    tightened_at: float = -math.inf
    calm_since: float | None = None


def tune(
    state: TunerState, now: float, memory: Mapping[int, RankMemory], floor_bytes: int, scale: Scale
) -> tuple[TunerState, str | None]:
    """Returns the next state, with a reason if the level moved."""
    fresh = {rank: sample.available_bytes for rank, sample in memory.items() if sample.age_s <= STALE_S}
    restless = replace(state, calm_since=None)
    if not fresh:
        return restless, None
    worst = min(fresh, key=fresh.__getitem__)
    found = f"rank {worst} has {show_bytes(fresh[worst])} available"

    if fresh[worst] < floor_bytes:
        if state.level == scale.top_level or now - state.tightened_at < TIGHTEN_EVERY_S:
            return restless, None
        return TunerState(state.level + 1, now), f"{found}, under the floor of {show_bytes(floor_bytes)}"

    # Memory that hovers at the floor must not flip the knobs; but an idle rank must always be able to clear the margin.
    margin = min(MAX_CALM_MARGIN_BYTES, max(0, scale.idle_available_bytes - floor_bytes) // 4)
    if len(fresh) < scale.ranks or fresh[worst] < floor_bytes + margin:
        return restless, None
    if state.calm_since is None:
        return replace(state, calm_since=now), None
    if state.level == 0 or now - state.calm_since < CALM_S:
        return state, None
    reason = f"every rank has stayed clear of the floor of {show_bytes(floor_bytes)} for {CALM_S} s; {found}"
    return replace(state, level=state.level - 1, calm_since=now), reason
