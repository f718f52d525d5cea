"""The rule under pressure: idle cache gives way, then the chunk, and then prefills are held. Pure.

It goes by the worst rank. Memory is given up at once, and taken back once it has been free for the backoff's wait.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from tidegate.adapters.memory.profile import TOLERATED_SHORTFALL
from tidegate.adapters.memory.table import CLEAR_DIFFERENCE
from tidegate.controller.config.units import show_bytes
from tidegate.controller.tuning.backoff import Backoff


@dataclass(frozen=True)
class RankMemory:
    headroom_bytes: int  # what a step could take above the floor, with the allocator's cache given back
    available_bytes: int
    age_s: float
    returned_bytes: int = 0  # how far the KV cache was below its full size at that moment


@dataclass(frozen=True)
class Readings:
    ranks: Mapping[int, RankMemory]  # as they have reported to the controller
    scraped: Mapping[int, RankMemory] = field(default_factory=dict)  # as Prometheus has them, if that is asked
    may_rise: bool = True  # every rank's readings are fresh

    def with_more(self, size_bytes: int) -> "Readings":
        def raised(ranks: Mapping[int, RankMemory]) -> dict[int, RankMemory]:
            return {rank: replace(now, headroom_bytes=now.headroom_bytes + size_bytes) for rank, now in ranks.items()}

        return replace(self, ranks=raised(self.ranks), scraped=raised(self.scraped))


@dataclass(frozen=True)
class Needs:
    reserve_bytes: int  # for steps at full speed
    hold_bytes: int  # with less, even the smallest chunk of the longest prompt does not fit


@dataclass(frozen=True)
class Cache:
    """A KV cache whose size is the tuner's to choose."""

    full_tokens: int
    least_tokens: int
    page_tokens: int
    bytes_per_token: float
    granule_bytes: int  # its memory comes in steps of this size
    margin_bytes: int  # a smaller cache leaves so much free beside the step reserve
    present_tokens: int
    wanted_tokens: int
    is_busy: bool = False  # running requests need more than is wanted
    returned_bytes: int = 0
    unreturned_bytes: int = 0  # what the driver has kept of that

    def returns_bytes(self, kv_tokens: int) -> int:
        """Return the least that the cache is below its full size once it has that one."""
        return max(0, math.floor((self.full_tokens - kv_tokens) * self.bytes_per_token) - self.granule_bytes)

    def will_return_bytes(self, kv_tokens: int) -> int:
        """Return the same for a size that is only asked for, since running requests keep their blocks."""
        in_use_tokens = self.present_tokens if self.is_busy else max(0, self.present_tokens - self.wanted_tokens)
        left_tokens = min(self.present_tokens, kv_tokens + in_use_tokens)
        return max(self.returned_bytes, self.returns_bytes(left_tokens))

    def tokens_to_return(self, deficit_bytes: int) -> int:
        tokens = self.full_tokens - (deficit_bytes + self.margin_bytes + self.granule_bytes) / self.bytes_per_token
        return max(self.least_tokens, math.floor(tokens / self.page_tokens) * self.page_tokens)


@dataclass(frozen=True)
class Allowed:
    kv_tokens: int = 0
    reserve_bytes: int | None = None  # None is all that steps need
    hold: bool = False
    backoff: Backoff = field(default_factory=Backoff)


def decide(
    before: Allowed, now: float, readings: Readings, needs: Needs, cache: Cache | None
) -> tuple[Allowed, str | None]:
    """Return what is allowed from now on, with a reason if that has changed."""
    figures = [(rank, memory, "") for rank, memory in readings.ranks.items()]
    figures += [(rank, memory, " (from Prometheus)") for rank, memory in readings.scraped.items()]
    if not figures:
        return replace(before, backoff=before.backoff.interrupted()), None

    def at_full_size(memory: RankMemory) -> int:
        return memory.headroom_bytes - memory.returned_bytes if cache else memory.headroom_bytes

    rank, worst, source = min(figures, key=lambda figure: at_full_size(figure[1]))
    headroom_bytes, reason = at_full_size(worst), _describe(rank, worst, needs) + source

    after = _lowered(before, headroom_bytes, needs, cache)
    if after != before:
        after = replace(after, backoff=before.backoff.fallen(now))
    elif not readings.may_rise or _raised(before, headroom_bytes, needs, cache) == before:
        after = replace(before, backoff=before.backoff.interrupted())
    else:
        after = replace(before, backoff=(backoff := before.backoff.calm(now, headroom_bytes)))
        if backoff.is_over(now - max(memory.age_s for _, memory, _ in figures)):
            after = replace(_raised(before, backoff.least_bytes, needs, cache), backoff=backoff.risen(now))
            reason = f"every rank has stayed clear of the floor for {backoff.wait_s:g} s; {reason}"

    step_bytes = headroom_bytes + (cache.will_return_bytes(after.kv_tokens) if cache else 0)
    after = replace(after, hold=_holds(after, step_bytes, needs))
    needs_workspace = needs.hold_bytes >= needs.reserve_bytes  # without one, not even the smallest chunk is safe
    if before.hold and not after.hold and needs_workspace:
        after = replace(after, reserve_bytes=None, backoff=after.backoff.risen(now))
    return after, None if replace(after, backoff=before.backoff) == before else reason


def _lowered(allowed: Allowed, headroom_bytes: int, needs: Needs, cache: Cache | None) -> Allowed:
    if cache:
        # What a shrink did not return counts as returned here, or the cache would shrink again for one shortage.
        for_cache_bytes = headroom_bytes + cache.unreturned_bytes
        if _is_short(for_cache_bytes + cache.returns_bytes(allowed.kv_tokens), needs.reserve_bytes, needs):
            kv_tokens = cache.tokens_to_return(needs.reserve_bytes - for_cache_bytes)
            allowed = replace(allowed, kv_tokens=min(allowed.kv_tokens, kv_tokens))
        headroom_bytes += cache.will_return_bytes(allowed.kv_tokens)
    if allowed.reserve_bytes is None:
        is_short = _is_short(headroom_bytes, needs.reserve_bytes, needs)
    else:
        is_short = headroom_bytes < allowed.reserve_bytes
    if is_short:
        return replace(allowed, reserve_bytes=_with_hysteresis(headroom_bytes, needs))
    return allowed


def _raised(allowed: Allowed, headroom_bytes: int, needs: Needs, cache: Cache | None) -> Allowed:
    """The steps get their reserve back before the cache grows."""
    step_bytes = headroom_bytes + (cache.will_return_bytes(allowed.kv_tokens) if cache else 0)
    if _is_short(step_bytes, needs.reserve_bytes, needs):
        reserve_bytes = _with_hysteresis(step_bytes, needs)
        is_worth_it = (
            allowed.reserve_bytes is not None and _with_hysteresis(reserve_bytes, needs) > allowed.reserve_bytes
        )
        return replace(allowed, reserve_bytes=reserve_bytes) if is_worth_it else allowed
    allowed = replace(allowed, reserve_bytes=None)
    if cache is None:
        return allowed
    for_cache_bytes = headroom_bytes + cache.unreturned_bytes
    if not _is_short(for_cache_bytes, needs.reserve_bytes, needs):
        return replace(allowed, kv_tokens=cache.full_tokens)
    kv_tokens = cache.tokens_to_return(needs.reserve_bytes - for_cache_bytes)
    is_worth_it = (kv_tokens - allowed.kv_tokens) * cache.bytes_per_token >= cache.margin_bytes
    return replace(allowed, kv_tokens=kv_tokens) if is_worth_it else allowed


def _holds(allowed: Allowed, headroom_bytes: int, needs: Needs) -> bool:
    """A hold does not wait for the backoff: no request waits for memory that is there."""
    if allowed.reserve_bytes is None:
        return False
    if allowed.hold:
        clear_bytes = min(needs.reserve_bytes, needs.hold_bytes + round(needs.reserve_bytes * CLEAR_DIFFERENCE))
        return _is_short(headroom_bytes, clear_bytes, needs)
    return _is_short(headroom_bytes, needs.hold_bytes, needs)


def _is_short(headroom_bytes: int, wanted_bytes: int, needs: Needs) -> bool:
    return headroom_bytes < max(0, wanted_bytes - needs.reserve_bytes * TOLERATED_SHORTFALL)


def _with_hysteresis(headroom_bytes: int, needs: Needs) -> int:
    """Return a reserve that is clearly under the headroom, so that noise does not move it."""
    return max(0, headroom_bytes - round(needs.reserve_bytes * CLEAR_DIFFERENCE))


def _describe(rank: int, memory: RankMemory, needs: Needs) -> str:
    available = f"rank {rank} has {show_bytes(memory.available_bytes)} available"
    if memory.headroom_bytes < 0:
        return f"{available}, {show_bytes(-memory.headroom_bytes)} under the floor even with its own cache given back"
    headroom, reserve = show_bytes(memory.headroom_bytes), show_bytes(needs.reserve_bytes)
    return f"{available}; a step has {headroom} above the floor and wants {reserve}"
