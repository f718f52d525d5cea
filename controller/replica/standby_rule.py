"""Decide whether the next generation is to stand by, by what the hosts can spare. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum

from tidegate.controller.config.units import show_bytes
from tidegate.controller.tuning.backoff import Backoff
from tidegate.workers.spec import StandbyView

MOST_CACHE_SHARE = 0.04  # that `auto` gives a standby, where the two draw on the same memory


@dataclass(frozen=True)
class Host:
    address: str
    cost_bytes: int | None  # what the serving generation's processes took when they had done their imports
    spare_bytes: int  # above the floor, and beside all that the ranks may still take
    cache_bytes: int | None = None  # of its ranks, if their KV cache is in the host's memory


class Order(Enum):
    START = "start"
    END = "end"


@dataclass(frozen=True)
class State:
    why_none: str = "it starts once this generation has served for a moment"
    is_ready: bool = False
    failure: str = ""  # of one that never got ready; the next would fail alike
    backoff: Backoff = field(default_factory=Backoff)


def decide(
    state: State, now: float, wanted: bool | None, objection: str, hosts: Sequence[Host], parts: Sequence[StandbyView]
) -> tuple[State, Order | None]:
    """`wanted` is None for `auto`. `parts` has the view of each worker, or nothing if none of them has a standby."""
    failure = next((part.failure for part in parts if part.failure), "")
    if failure and not state.is_ready:
        state = replace(state, failure=f"it did not start: {failure}")
    why_none = objection or state.failure or (failure and f"it has ended: {failure}")
    why_none = why_none or next(filter(None, (_too_dear(host, wanted, is_running=bool(parts)) for host in hosts)), "")
    if why_none:
        backoff = state.backoff.fallen(now) if parts else state.backoff.interrupted()
        return State(why_none, failure=state.failure, backoff=backoff), Order.END if parts else None
    if parts:
        return replace(state, why_none="", is_ready=all(part.is_ready for part in parts)), None
    backoff = state.backoff.calm(now, 0)
    if not backoff.is_over(now):
        return replace(state, backoff=backoff), None
    return State(why_none="", backoff=backoff.risen(now)), Order.START


def _too_dear(host: Host, wanted: bool | None, is_running: bool) -> str:
    if is_running:
        return f"memory has run short on {host.address}" if host.spare_bytes < 0 else ""
    if host.cost_bytes is None:
        return f"what it would take on {host.address} is not known"
    cost = f"it would take {show_bytes(host.cost_bytes)} on {host.address}"
    if wanted is None and host.cache_bytes is not None and host.cost_bytes > MOST_CACHE_SHARE * host.cache_bytes:
        return f"{cost}, which is over {MOST_CACHE_SHARE:.0%} of the KV cache; `standby: true` accepts that"
    if host.cost_bytes > host.spare_bytes:
        return f"{cost}, which has less to spare"
    return ""
