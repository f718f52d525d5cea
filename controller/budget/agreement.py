"""Choose the one KV size, context and chunk that every rank can hold. Pure."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tidegate.adapters.domain.cache import StateCost
from tidegate.adapters.protocol.messages import Offer
from tidegate.controller.budget.fitting import Budget, BudgetRequest, Fitting
from tidegate.controller.budget.ledger import Ledger, bytes_for
from tidegate.controller.budget.offers import profile_of
from tidegate.controller.budget.shares import shares

# An estimate or the margin gives way in these steps before a boot is refused: all of it is kept, then half, then none.
KEPT_SHARES = (1, 1 / 2, 0)


def agree(
    offers: Mapping[int, Offer],
    request: BudgetRequest,
    late_bytes: Mapping[int, int] | None = None,
    ceiling_tokens: int | None = None,
) -> Budget:
    """Refuse a pinned size or a stated context that does not fit. The ceiling is a provisional agreement."""
    ledgers, profile = open_ledgers(offers, request, late_bytes or {}), profile_of(offers)
    states = offers[min(offers)].kv.states

    def fitting_with(**changes: Any) -> Fitting:
        changed = [dataclasses.replace(ledger, **changes) for ledger in ledgers]
        return Fitting(changed, profile, request, ceiling_tokens)

    concessions = itertools.product(_state_slots(states), KEPT_SHARES)
    fittings = [fitting_with(state_slots=slots, estimate_share=share) for slots, share in concessions]
    budget = next((fitting for fitting in fittings if fitting.fits(fitting.least)), fittings[-1]).best()
    if states:
        slots = budget.state_slots + _more_slots(states, budget, ledgers, bool(request.kv))
        budget = fitting_with(state_slots=slots, estimate_share=budget.estimate_share).budget(budget.workload)
    return dataclasses.replace(budget, warnings=tuple(_warnings(budget, states)))


def open_ledgers(offers: Mapping[int, Offer], request: BudgetRequest, late_bytes: Mapping[int, int]) -> list[Ledger]:
    split = shares({rank: offer.reading for rank, offer in offers.items()}, request.floor_bytes)
    return [
        Ledger(
            rank,
            offer,
            split[rank],
            request.added_margin_bytes,
            late_bytes.get(rank),
            leaves_to_host=request.on_cpu and request.kv is None and offer.reading.limit_bytes is None,
            fraction=request.fraction,
        )
        for rank, offer in sorted(offers.items())
    ]


def state_blocks(offers: Mapping[int, Offer], kv_tokens: int) -> int | None:
    """Return how many requests can run at once, if each needs a block of that cache for its state."""
    costs = [offer.kv for offer in offers.values() if offer.kv.block_bytes]
    return min((int(cost.fixed_blocks + bytes_for(kv_tokens, cost) / cost.block_bytes) for cost in costs), default=None)


def _state_slots(states: StateCost | None) -> Iterator[int]:
    """Yield the slots for all requests, then for half of them, and so on. SGLang needs at least two."""
    if states is None:
        yield 0
        return
    for halvings in range(states.requests.bit_length()):
        yield max(2, (states.requests >> halvings) * states.slots_per_request)


def _more_slots(states: StateCost, budget: Budget, ledgers: Sequence[Ledger], pinned: bool) -> int:
    """What the context leaves goes to cached states and to the KV cache, in the engine's own proportion."""
    if budget.state_slots < states.requests * states.slots_per_request:
        return 0
    state_bytes, ratio, more = states.bytes_for(budget.state_slots), states.kv_ratio, []
    for ledger, rank in zip(ledgers, budget.ranks, strict=True):
        cost = ledger.offer.kv
        kept_bytes = bytes_for(budget.kv_tokens if pinned else budget.context_tokens + cost.spare_tokens, cost)
        share_bytes = kept_bytes * ratio if pinned else (rank.kv_bytes + state_bytes) * ratio / (1 + ratio)
        more.append(min(share_bytes - state_bytes, rank.kv_bytes - kept_bytes - 1))
    return max(0, int(min(more)) // states.slot_bytes)


def _warnings(budget: Budget, states: StateCost | None) -> Iterator[str]:
    if budget.estimate_share < 1:
        yield (
            f"only {budget.estimate_share:.0%} of the estimates for graphs, encoders and wide batches fits; "
            "the boot goes on, and measures what they really take"
        )
    if states and (requests := budget.state_slots // states.slots_per_request) < states.requests:
        yield f"the state cache is enough for {requests} running requests, not {states.requests}"
