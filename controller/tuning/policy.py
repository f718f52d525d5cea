"""Decide how much of their budgeted room the prefill steps may use, by the worst rank: down fast, up slowly. Pure."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from tidegate.controller.budget.rooms import FULL, Need
from tidegate.controller.config.units import show_bytes

CALM_S = 5
MAX_CALM_S = 160
RELAPSE_S = 30  # pressure that is back this soon after a rise doubles the wait for the next one


@dataclass(frozen=True)
class RankMemory:
    headroom_bytes: int  # what a step could take above the floor, with the rank's cache given back
    available_bytes: int
    age_s: float
    kv_tokens: int = 0  # the cache's size at that moment, if it is known


@dataclass(frozen=True)
class Readings:
    ranks: Mapping[int, RankMemory]
    source: str = ""
    stale_s: float = 5
    may_rise: bool = True

    @property
    def fresh(self) -> dict[int, RankMemory]:
        return {rank: memory for rank, memory in self.ranks.items() if memory.age_s <= self.stale_s}


@dataclass(frozen=True)
class TunerState:
    eighths: int = FULL
    calm_since: float | None = None
    calm_eighths: int = FULL  # the least that there has been room for since then
    calm_s: float = CALM_S
    rose_at: float = -math.inf


def tune(state: TunerState, now: float, readings: Readings, needs: Mapping[int, Need]) -> tuple[TunerState, str | None]:
    """Returns the next state, with a reason if the room moved."""
    fresh = {rank: memory for rank, memory in readings.fresh.items() if rank in needs}
    restless = replace(state, calm_since=None, calm_eighths=FULL)
    if not fresh:
        return restless, None
    worst = min(fresh, key=lambda rank: fresh[rank].headroom_bytes / max(1, needs[rank].room_bytes))
    found = _describe(worst, fresh[worst], needs[worst]) + (f" (from {readings.source})" if readings.source else "")

    if (possible := needs[worst].eighths_in(fresh[worst].headroom_bytes)) < state.eighths:
        relapse = now - state.rose_at < RELAPSE_S
        quiet = now - state.rose_at > 2 * MAX_CALM_S
        calm_s = min(MAX_CALM_S, 2 * state.calm_s) if relapse else CALM_S if quiet else state.calm_s
        return replace(restless, eighths=possible, calm_s=calm_s, rose_at=now - RELAPSE_S), found

    clear = min(needs[rank].eighths_in(m.headroom_bytes - needs[rank].margin_bytes) for rank, m in fresh.items())
    if not readings.may_rise or len(fresh) < len(needs) or clear <= state.eighths:
        return restless, None
    state = replace(state, calm_eighths=min(state.calm_eighths, clear))
    if state.calm_since is None:
        return replace(state, calm_since=now), None
    if now - max(memory.age_s for memory in fresh.values()) - state.calm_since < state.calm_s:
        return state, None
    eighths = min(state.calm_eighths, max(2, 2 * state.eighths))
    reason = f"every rank has stayed clear of the floor for {state.calm_s:g} s; {found}"
    return replace(restless, eighths=eighths, rose_at=now), reason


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
