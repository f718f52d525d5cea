"""Decide whether the next generation is to stand by, and how far it boots, by what the memory allows. Pure."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum

from tidegate.controller.config.units import show_bytes
from tidegate.controller.tuning.backoff import Backoff
from tidegate.workers.spec import Stage, StandbyView

MOST_CACHE_SHARE = 0.04  # that `auto` gives a standby, where the two draw on the same memory
MOST_LOAN_SHARE = 1 / 4  # that `auto` lends its boot, since a full cache loses prefixes by that


@dataclass(frozen=True)
class Pool:
    """Memory that a standby draws on: a host's, a GPU's, or what a rank has under its limit."""

    name: str
    spare_bytes: int  # above the floor, and beside all that the serving ranks' steps may take
    imports_bytes: int | None  # what the serving generation's processes took when they had done their imports
    full_bytes: int | None  # what a full standby holds while it waits
    boot_bytes: int = 0  # what its boot takes beyond that
    margin_bytes: int = 0
    # The rest is for a pool that has KV caches.
    caches: int = 0
    cache_bytes: int | None = None  # their full size
    returned_bytes: int = 0  # how far they are below that
    can_give_bytes: int = 0  # how much smaller they may become


@dataclass(frozen=True)
class Wishes:
    wanted: bool | None  # None is `auto`
    objection: str = ""  # to any standby
    objection_to_full: str = ""


class Order(Enum):
    START = "start"
    BOOT = "boot"
    PARK = "pass its checks"
    END = "end"


@dataclass(frozen=True)
class State:
    why_none: str = "it starts once this generation has served for a moment"
    why_not_full: str = ""
    stage: Stage | None = None  # the least of its parts'
    room_bytes: int = 0  # what each rank's budget sets aside for it
    is_checked: bool = False  # `PARK` has been ordered
    failure: str = ""  # of one that never got ready; the next would fail alike
    full_failure: str = ""  # the same, of one that has only done its imports from then on
    peak_factor: int = 1  # it doubles when a boot has run the memory short, which its estimate may have caused
    backoff: Backoff = field(default_factory=Backoff)

    @property
    def is_ready(self) -> bool:
        return self.stage is Stage.PARKED or (self.stage is Stage.IMPORTED and bool(self.why_not_full))


def decide(
    state: State, now: float, wishes: Wishes, pools: Sequence[Pool], parts: Sequence[StandbyView]
) -> tuple[State, Order | None]:
    """`parts` has the view of each worker, or nothing if none of them has a standby."""
    stage = min((part.stage for part in parts), default=None)
    failure = next((part.failure for part in parts if part.failure), "")
    if failure:
        state = _after_failure(state, failure, parts)
    state = replace(state, stage=stage)
    has_booted = any(part.stage >= Stage.BOOTING for part in parts)
    why_none = wishes.objection or state.failure or (failure and f"it has ended: {failure}")
    if why_none:
        return _without(state, now, why_none)
    if short := next((pool for pool in pools if _is_short(pool, _taken_bytes(pool, state, has_booted))), None):
        if has_booted and stage is not Stage.PARKED:
            state = replace(state, peak_factor=2 * state.peak_factor)
        return _without(state, now, f"memory has run short on {short.name}")

    why_not_full = wishes.objection_to_full or state.full_failure
    if stage is Stage.PARKED or not has_booted:
        why_not_full = why_not_full or _first(_too_dear(pool, pool.full_bytes, wishes) for pool in pools)
    if not has_booted:
        why_not_full = why_not_full or _first(_borrows_too_much(pool, state, wishes) for pool in pools)
        why_not_full = why_not_full or _first(_no_room(pool, _peak_bytes(pool, state), state) for pool in pools)
    if has_booted and why_not_full:
        return _without(replace(state, full_failure=why_not_full), now, why_not_full)
    state = replace(state, why_not_full=why_not_full)
    if stage is None:
        return _towards_start(state, now, wishes, pools)
    state = replace(state, why_none="", room_bytes=_room_bytes(pools, state))
    if stage is Stage.IMPORTED and not (has_booted or why_not_full):
        has_room = all(_lacks_bytes(pool, _peak_bytes(pool, state), state) <= pool.margin_bytes for pool in pools)
        return state, Order.BOOT if has_room else None
    if stage is Stage.BOOTED and not state.is_checked:
        return replace(state, is_checked=True), Order.PARK
    return state, None


def loan_bytes(state: State, pools: Sequence[Pool]) -> int:
    """Return what a rank of the standby may take in its boot: its room, and all else that no serving step needs.

    An engine's warm-up takes more than a step does, and the budget leaves that much free as the engine's margin.
    """
    spare_bytes = min((pool.spare_bytes // pool.caches for pool in pools if pool.caches), default=0)
    return max(state.room_bytes, spare_bytes)


def _towards_start(state: State, now: float, wishes: Wishes, pools: Sequence[Pool]) -> tuple[State, Order | None]:
    """Memory is set aside after a calm spell, and the processes start once the caches have given it up."""
    for pool in pools:
        if why_none := _too_dear(pool, pool.imports_bytes, wishes) or _no_room(pool, pool.imports_bytes, state):
            return _without(state, now, why_none)
    backoff = state.backoff.calm(now, 0)
    if not backoff.is_over(now):
        return replace(state, backoff=backoff), None
    state = replace(state, why_none="", room_bytes=_room_bytes(pools, state), backoff=backoff)
    if any(_lacks_bytes(pool, pool.imports_bytes or 0, state) > 0 for pool in pools):
        return state, None
    return replace(state, is_checked=False, backoff=backoff.risen(now)), Order.START


def _after_failure(state: State, failure: str, parts: Sequence[StandbyView]) -> State:
    """One that has got ready is replaced. One whose loan was too small tries again with more."""
    stage = max(state.stage or Stage.IMPORTING, *(part.stage for part in parts))
    if stage is Stage.IMPORTING:
        return replace(state, failure=f"it did not start: {failure}")
    if stage not in (Stage.BOOTING, Stage.BOOTED):
        return state
    if any(part.out_of_memory for part in parts):
        return replace(state, peak_factor=2 * state.peak_factor)
    return replace(state, full_failure=f"a full one did not boot: {failure}")


def _without(state: State, now: float, why_none: str) -> tuple[State, Order | None]:
    """The room stays until the processes have ended."""
    if state.stage is None:
        return replace(state, why_none=why_none, room_bytes=0, backoff=state.backoff.interrupted()), None
    return replace(state, why_none=why_none, stage=None, backoff=state.backoff.fallen(now)), Order.END


def _peak_bytes(pool: Pool, state: State) -> int:
    return (pool.full_bytes or 0) + (pool.boot_bytes + pool.margin_bytes) * state.peak_factor


def _room_bytes(pools: Sequence[Pool], state: State) -> int:
    def needed_bytes(pool: Pool) -> int:
        if state.why_not_full:
            return pool.imports_bytes or 0
        return (pool.full_bytes or 0) if state.stage is Stage.PARKED else _peak_bytes(pool, state)

    return max((needed_bytes(pool) // pool.caches for pool in pools if pool.caches), default=0)


def _taken_bytes(pool: Pool, state: State, has_booted: bool) -> int:
    """Return the most that the standby may hold of the pool by now."""
    if state.stage is None:
        return 0
    if not has_booted:
        return pool.imports_bytes or 0
    return (pool.full_bytes or 0) if state.stage is Stage.PARKED else _peak_bytes(pool, state)


def _is_short(pool: Pool, taken_bytes: int) -> bool:
    """A cache that has shrunk for anything but the standby shows pressure too."""
    return min(pool.spare_bytes, pool.spare_bytes - pool.returned_bytes + taken_bytes) < 0


def _lacks_bytes(pool: Pool, needed_bytes: int, state: State) -> int:
    return needed_bytes - _taken_bytes(pool, state, has_booted=False) - pool.spare_bytes


def _too_dear(pool: Pool, cost_bytes: int | None, wishes: Wishes) -> str:
    if cost_bytes is None:
        return f"what it would take on {pool.name} is not known"
    if wishes.wanted is None and pool.cache_bytes is not None and cost_bytes > MOST_CACHE_SHARE * pool.cache_bytes:
        cost = f"it would take {show_bytes(cost_bytes)} on {pool.name}"
        return f"{cost}, which is over {MOST_CACHE_SHARE:.0%} of the KV cache; `standby: true` accepts that"
    return ""


def _borrows_too_much(pool: Pool, state: State, wishes: Wishes) -> str:
    peak_bytes = _peak_bytes(pool, state)
    if wishes.wanted or pool.cache_bytes is None or peak_bytes <= MOST_LOAN_SHARE * pool.cache_bytes:
        return ""
    cost = f"its boot would need {show_bytes(peak_bytes)} on {pool.name}"
    return f"{cost}, which is over {MOST_LOAN_SHARE:.0%} of the KV cache; `standby: true` accepts that"


def _no_room(pool: Pool, needed_bytes: int | None, state: State) -> str:
    if _lacks_bytes(pool, needed_bytes or 0, state) <= pool.can_give_bytes:
        return ""
    return f"it would need {show_bytes(needed_bytes or 0)} on {pool.name}, which has less to spare"


def _first(reasons: Iterable[str]) -> str:
    return next(filter(None, reasons), "")
