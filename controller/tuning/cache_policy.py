"""Decide the size of the KV cache, by the worst rank. It gives way before the steps do, and comes back slowly. Pure."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tidegate.controller.budget.rooms import FULL, Need
from tidegate.controller.config.units import MIB, show_bytes
from tidegate.controller.tuning.patience import Patience
from tidegate.controller.tuning.policy import RankMemory, Readings

GROWING = Patience(least_s=10, most_s=320, relapse_s=60)
LENDING = Patience(least_s=30, most_s=3840, relapse_s=3840)
WORTH_LENDING = 100  # a loan is at least one such part of the cache
GAP_BYTES = 256 * MIB  # a smaller cache stays so far clear of the steps' room, or a sixteenth of its size
LEAD_TICKS, MOST_LEAD_BYTES = 2, 2048 * MIB  # a reading is up to a tick old, and the next move is a tick away


@dataclass(frozen=True)
class CacheBounds:
    boot_tokens: int
    least_tokens: int
    page_tokens: int
    bytes_per_token: Mapping[int, float]  # by rank

    def headroom_bytes(self, rank: int, memory: RankMemory, kv_tokens: int) -> int:
        """What a reading would have been at that size."""
        given_up_bytes = round(((memory.kv_tokens or kv_tokens) - kv_tokens) * self.bytes_per_token[rank])
        rounding_bytes = memory.rounding_bytes * (self.boot_tokens <= kv_tokens != memory.kv_tokens)
        headroom_bytes = memory.headroom_bytes + given_up_bytes + rounding_bytes
        return headroom_bytes + memory.uncounted_bytes * (headroom_bytes >= 0)

    @property
    def gap_tokens(self) -> int:
        return min(self.boot_tokens // 16, round(GAP_BYTES / max(self.bytes_per_token.values())))

    def lead_tokens(self, trend_tokens: Sequence[int]) -> int:
        """What a process that keeps taking memory will have taken before the next move. Neither one large step
        nor memory that comes and goes is a trend."""
        losses = sorted([0, 0, *(before - after for before, after in itertools.pairwise(trend_tokens))])
        loss = max(0, losses[-2] + losses[0])
        return min(
            LEAD_TICKS * loss, self.boot_tokens // 4, round(MOST_LEAD_BYTES / max(self.bytes_per_token.values()))
        )

    @property
    def least_loan_tokens(self) -> int:
        return max(self.page_tokens, self.boot_tokens // WORTH_LENDING)

    def freed_tokens(self, needs: Mapping[int, Need]) -> int:
        return min(int(need.freed_bytes / self.bytes_per_token[rank]) for rank, need in needs.items())

    def rounded_down(self, kv_tokens: int) -> int:
        return max(self.least_tokens, kv_tokens // self.page_tokens * self.page_tokens)


@dataclass(frozen=True)
class CacheTuner:
    kv_tokens: int  # without a loan
    lent: bool = False
    spare_tokens: int = 0  # in a loan beside the steps' room: what the budget has turned out not to need
    trend_tokens: tuple[int, ...] = ()  # at the last ticks: what there was room for beyond the size at boot
    growing: Patience = GROWING
    lending: Patience = LENDING

    def restless(self) -> "CacheTuner":
        return replace(self, growing=self.growing.restless(), lending=self.lending.restless())


def size_cache(
    state: CacheTuner, now: float, readings: Readings, needs: Mapping[int, Need], bounds: CacheBounds, may_lend: bool
) -> tuple[CacheTuner, str | None]:
    """Returns the next state, with a reason if the size moved."""
    fresh = {rank: memory for rank, memory in readings.fresh.items() if rank in needs}

    def headroom(rank: int, kv_tokens: int) -> int:
        return bounds.headroom_bytes(rank, fresh[rank], kv_tokens)

    def spare_bytes(rank: int, kv_tokens: int) -> int:
        headroom_bytes, room_bytes = headroom(rank, kv_tokens), needs[rank].room_bytes
        return headroom_bytes + min(room_bytes, fresh[rank].uncounted_bytes) * (headroom_bytes < 0) - room_bytes

    def room_for(rank: int, margin_bytes: int = 0) -> int:
        more_bytes = spare_bytes(rank, state.kv_tokens) - margin_bytes
        return state.kv_tokens + math.floor(more_bytes / bounds.bytes_per_token[rank])

    def short_at(kv_tokens: int) -> list[int]:
        return [rank for rank in fresh if needs[rank].eighths_in(headroom(rank, kv_tokens)) < FULL]

    def why_short(rank: int, kv_tokens: int) -> str:
        said = f"rank {rank} has {show_bytes(fresh[rank].available_bytes)} available, and the steps would be "
        return f"{said}{show_bytes(-spare_bytes(rank, kv_tokens))} short of their room"

    spares = [int(spare_bytes(rank, bounds.boot_tokens) / bounds.bytes_per_token[rank]) for rank in fresh]
    state = replace(state, trend_tokens=(*state.trend_tokens[-3:], min(spares)) if spares else ())
    lead_tokens = bounds.lead_tokens(state.trend_tokens)
    giving_way = state.kv_tokens < bounds.boot_tokens  # or noise could start it
    if pressed := short_at(soon_tokens := state.kv_tokens + lead_tokens * giving_way):
        worst = min(pressed, key=room_for)
        kv_tokens = min(state.kv_tokens, bounds.rounded_down(room_for(worst) - lead_tokens - bounds.gap_tokens))
        moved = state.lent or kv_tokens < state.kv_tokens
        return fall_back(state, now, kv_tokens), why_short(worst, soon_tokens) if moved else None
    if pressed := short_at(with_spare := state.kv_tokens + state.spare_tokens):
        fallen = replace(state, spare_tokens=0, lending=state.lending.fallen(now))
        return fallen, why_short(min(pressed, key=room_for), with_spare)
    if state.lent and (pressed := [rank for rank, memory in fresh.items() if memory.uncounted_bytes]):
        return fall_back(state, now, state.kv_tokens), f"rank {pressed[0]} is under its floor"
    if state.lent and not may_lend:
        return replace(state.restless(), lent=False, spare_tokens=0), "short prompts have turned out to need the room"
    if not readings.may_rise or len(fresh) < len(needs):
        return state.restless(), None
    clear_tokens = min(room_for(rank, need.margin_bytes) for rank, need in needs.items())
    if state.kv_tokens < bounds.boot_tokens:
        whole = all(spare_bytes(rank, bounds.boot_tokens) >= need.margin_bytes for rank, need in needs.items())
        clear_tokens = bounds.boot_tokens if whole else min(clear_tokens, bounds.boot_tokens - 1)
        return _grow(state, now, now - readings.age_s, clear_tokens, bounds)
    spare_tokens = min(bounds.freed_tokens(needs), clear_tokens - bounds.boot_tokens)
    if not may_lend or spare_tokens < (state.spare_tokens + bounds.least_loan_tokens if state.lent else 0):
        return state.restless(), None
    return _lend(state, now, now - readings.age_s, spare_tokens)


def fall_back(state: CacheTuner, now: float, kv_tokens: int) -> CacheTuner:
    """To that size, and with no loan."""
    fallen = replace(state.restless(), kv_tokens=kv_tokens, lent=False, spare_tokens=0)
    if state.lent:
        return replace(fallen, lending=state.lending.fallen(now))
    return replace(fallen, growing=state.growing.fallen(now))


def _grow(
    state: CacheTuner, now: float, read_at: float, clear_tokens: int, bounds: CacheBounds
) -> tuple[CacheTuner, str | None]:
    whole = clear_tokens >= bounds.boot_tokens
    possible = bounds.boot_tokens if whole else bounds.rounded_down(clear_tokens - bounds.gap_tokens)
    if not whole and possible < state.kv_tokens + max(1, bounds.gap_tokens):
        return state.restless(), None
    if not (patience := state.growing.calm(now, possible)).is_over(read_at):
        return replace(state, growing=patience), None
    return replace(state, kv_tokens=patience.possible, growing=patience.risen(now)), _why_risen(patience)


def _lend(state: CacheTuner, now: float, read_at: float, spare_tokens: int) -> tuple[CacheTuner, str | None]:
    if not (patience := state.lending.calm(now, spare_tokens)).is_over(read_at):
        return replace(state, lending=patience), None
    return replace(state, lent=True, spare_tokens=patience.possible, lending=patience.risen(now)), _why_risen(patience)


def _why_risen(patience: Patience) -> str:
    return f"every rank has had the memory free for {patience.wait_s:g} s"
