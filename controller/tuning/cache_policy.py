"""Decide the size of the KV cache, by the worst rank. It gives way before the steps do, and comes back slowly. Pure."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from tidegate.controller.budget.rooms import FULL, Need
from tidegate.controller.config.units import MIB, show_bytes
from tidegate.controller.tuning.policy import RankMemory, Readings

CALM_S, MAX_CALM_S = 10, 320
RELAPSE_S = 60  # pressure that is back this soon after a rise doubles the wait for the next one
LEND_AFTER_S, MAX_LEND_AFTER_S = 30, 3840
GAP_BYTES = 256 * MIB  # a smaller cache stays so far clear of the steps' room, or a sixteenth of its size


@dataclass(frozen=True)
class CacheBounds:
    boot_tokens: int
    least_tokens: int
    page_tokens: int
    bytes_per_token: Mapping[int, float]  # by rank

    def headroom_bytes(self, rank: int, memory: RankMemory, kv_tokens: int) -> int:
        """What a reading would have been at that size."""
        return memory.headroom_bytes + round(((memory.kv_tokens or kv_tokens) - kv_tokens) * self.bytes_per_token[rank])

    @property
    def gap_tokens(self) -> int:
        return min(self.boot_tokens // 16, round(GAP_BYTES / max(self.bytes_per_token.values())))

    def rounded_down(self, kv_tokens: int) -> int:
        return max(self.least_tokens, kv_tokens // self.page_tokens * self.page_tokens)


@dataclass(frozen=True)
class CacheTuner:
    kv_tokens: int  # without a loan
    lent: bool = False
    calm_since: float | None = None
    calm_tokens: int = 0  # the least that there has been room for since then
    calm_s: float = CALM_S
    rose_at: float = -math.inf
    lend_after_s: float = LEND_AFTER_S


def size_cache(
    state: CacheTuner, now: float, readings: Readings, needs: Mapping[int, Need], bounds: CacheBounds, may_lend: bool
) -> tuple[CacheTuner, str | None]:
    """Returns the next state, with a reason if the size moved."""
    fresh = {rank: memory for rank, memory in readings.fresh.items() if rank in needs}
    headroom = {rank: bounds.headroom_bytes(rank, memory, state.kv_tokens) for rank, memory in fresh.items()}

    def room_for(rank: int, margin_bytes: int = 0) -> int:
        spare_bytes = headroom[rank] - needs[rank].room_bytes - margin_bytes
        return state.kv_tokens + math.floor(spare_bytes / bounds.bytes_per_token[rank])

    if pressed := [rank for rank in fresh if needs[rank].eighths_in(headroom[rank]) < FULL]:
        worst = min(pressed, key=room_for)
        kv_tokens = min(state.kv_tokens, bounds.rounded_down(room_for(worst) - bounds.gap_tokens))
        said = f"rank {worst} has {show_bytes(fresh[worst].available_bytes)} available, and the steps would be "
        said += f"{show_bytes(needs[worst].room_bytes - headroom[worst])} short of their room"
        moved = state.lent or kv_tokens < state.kv_tokens
        return fall_back(state, now, kv_tokens), said if moved else None

    restless = replace(state, calm_since=None)
    if state.lent and not may_lend:
        return replace(restless, lent=False), "short prompts have turned out to need the room"
    if state.lent or not readings.may_rise or len(fresh) < len(needs):
        return restless, None
    clear = min(room_for(rank, need.margin_bytes) for rank, need in needs.items())
    possible = bounds.boot_tokens if clear >= bounds.boot_tokens else bounds.rounded_down(clear - bounds.gap_tokens)
    whole = state.kv_tokens == bounds.boot_tokens
    if possible < min(bounds.boot_tokens, state.kv_tokens + max(1, bounds.gap_tokens)) or (whole and not may_lend):
        return restless, None
    if state.calm_since is None:
        return replace(state, calm_since=now, calm_tokens=possible), None
    possible, wait_s = min(state.calm_tokens, possible), state.lend_after_s if whole else state.calm_s
    if now - max(memory.age_s for memory in fresh.values()) - state.calm_since < wait_s:
        return replace(state, calm_tokens=possible), None
    risen = replace(restless, kv_tokens=possible, lent=whole, rose_at=now)
    return risen, f"every rank has had the memory free for {wait_s:g} s"


def fall_back(state: CacheTuner, now: float, kv_tokens: int) -> CacheTuner:
    """To that size, and with no loan. The sooner after a rise, the longer the wait for the next."""
    since_s, fallen = now - state.rose_at, replace(state, kv_tokens=kv_tokens, lent=False, calm_since=None)
    if state.lent:
        wait_s = LEND_AFTER_S if since_s > MAX_LEND_AFTER_S else min(MAX_LEND_AFTER_S, 2 * state.lend_after_s)
        return replace(fallen, lend_after_s=wait_s, rose_at=now - RELAPSE_S)
    if since_s < RELAPSE_S:
        return replace(fallen, calm_s=min(MAX_CALM_S, 2 * state.calm_s), rose_at=now - RELAPSE_S)
    return replace(fallen, calm_s=CALM_S if since_s > 2 * MAX_CALM_S else state.calm_s)
