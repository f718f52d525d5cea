"""Decide how much of their budgeted room the prefill steps may use, by the worst rank: down fast, up slowly. Pure."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from tidegate.controller.budget.rooms import FULL, Need
from tidegate.controller.config.units import show_bytes
from tidegate.controller.tuning.patience import Patience

CALM_S = 5
PATIENCE = Patience(CALM_S, most_s=160, relapse_s=30)


@dataclass(frozen=True)
class RankMemory:
    headroom_bytes: int  # what a step could take above the floor, with the rank's cache given back
    available_bytes: int
    age_s: float
    kv_tokens: int = 0  # the cache's size at that moment, if it is known
    uncounted_bytes: int = 0  # a pinned workspace, which adds to the headroom once that is no longer negative
    rounding_bytes: int = 0  # what the cache has beyond its tokens' share, and would not have at its size at boot


@dataclass(frozen=True)
class Readings:
    ranks: Mapping[int, RankMemory]
    source: str = ""
    stale_s: float = 5
    may_rise: bool = True

    @property
    def fresh(self) -> dict[int, RankMemory]:
        return {rank: memory for rank, memory in self.ranks.items() if memory.age_s <= self.stale_s}

    @property
    def age_s(self) -> float:
        """Of the oldest fresh one."""
        return max(memory.age_s for memory in self.fresh.values())


@dataclass(frozen=True)
class TunerState:
    eighths: int = FULL
    patience: Patience = PATIENCE


def tune(state: TunerState, now: float, readings: Readings, needs: Mapping[int, Need]) -> tuple[TunerState, str | None]:
    """Returns the next state, with a reason if the room moved."""
    fresh = {rank: memory for rank, memory in readings.fresh.items() if rank in needs}
    restless = replace(state, patience=state.patience.restless())
    if not fresh:
        return restless, None
    worst = min(fresh, key=lambda rank: fresh[rank].headroom_bytes / max(1, needs[rank].room_bytes))
    found = _describe(worst, fresh[worst], needs[worst]) + (f" (from {readings.source})" if readings.source else "")

    if (possible := needs[worst].eighths_in(fresh[worst].headroom_bytes)) < state.eighths:
        return TunerState(possible, state.patience.fallen(now)), found

    clear = min(needs[rank].eighths_in(m.headroom_bytes - needs[rank].margin_bytes) for rank, m in fresh.items())
    if not readings.may_rise or len(fresh) < len(needs) or clear <= state.eighths:
        return restless, None
    patience = state.patience.calm(now, clear)
    if not patience.is_over(now - readings.age_s):
        return replace(state, patience=patience), None
    eighths = min(patience.possible, max(2, 2 * state.eighths))
    reason = f"every rank has stayed clear of the floor for {patience.wait_s:g} s; {found}"
    return TunerState(eighths, patience.risen(now)), reason


def room_now(eighths: int, readings: Readings, needs: Mapping[int, Need]) -> tuple[int, str | None]:
    """As `tune`, with no waiting. A hold goes by this."""
    fresh = {rank: memory.headroom_bytes for rank, memory in readings.fresh.items() if rank in needs}
    possible = min((needs[rank].eighths_in(headroom) for rank, headroom in fresh.items()), default=eighths)
    if possible < eighths:
        worst = min(fresh, key=lambda rank: needs[rank].eighths_in(fresh[rank]))
        return possible, _describe(worst, readings.ranks[worst], needs[worst])
    if len(fresh) == len(needs):
        clear = min(need.eighths_in(fresh[rank] - need.margin_bytes) for rank, need in needs.items())
        if clear > eighths:
            return clear, "every rank has more room again"
    return eighths, None


def _describe(rank: int, memory: RankMemory, need: Need) -> str:
    has = f"rank {rank} has {show_bytes(memory.available_bytes)} available"
    if memory.headroom_bytes < 0:
        return f"{has}, {show_bytes(-memory.headroom_bytes)} under the floor even with its own cache given back"
    return (
        f"{has}; a step has {show_bytes(memory.headroom_bytes)} above the floor and wants {show_bytes(need.room_bytes)}"
    )
