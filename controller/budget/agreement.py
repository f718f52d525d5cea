"""Choose the one KV size, context and chunk that every rank can hold."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from tidegate.adapters.protocol.messages import Offer, StateCost
from tidegate.controller.budget.fitting import Budget, BudgetRequest, Fitting, open_ledgers
from tidegate.controller.budget.ledger import ENGINE_ESTIMATE, LAST_BOOT, Late, Ledger, bytes_for
from tidegate.controller.budget.offers import with_probe
from tidegate.controller.budget.rooms import SMALLEST_LOGITS_BYTES
from tidegate.controller.config.schema import KvPin
from tidegate.controller.errors import Refusal

BELIEFS = (1, 1 / 2, 1 / 4, 0)
LEAST_STATE_SLOTS = 2
LIKELY_SPARED = 1 / 4  # of the estimate for graphs


def agree(
    offers: Mapping[int, Offer],
    request: BudgetRequest,
    last_late_bytes: Mapping[int, int] | None = None,
    ceiling_tokens: int | None = None,
) -> Budget:
    """A pinned size or context that does not fit is refused, never clamped. The ceiling is a provisional agreement."""
    late = {rank: Late(size, LAST_BOOT) for rank, size in (last_late_bytes or {}).items()}
    ledgers, states = open_ledgers(offers, request, late), offers[min(offers)].kv.states
    for slots, belief in ((slots, belief) for slots in _state_slots(states) for belief in BELIEFS):
        _adjust(ledgers, slots, belief)
        if (fitting := Fitting(ledgers, request, ceiling_tokens)).fits(fitting.least):
            break
    budget = fitting.best()
    if states:
        _adjust(ledgers, slots + _more_slots(states, budget, ledgers, bool(request.kv)), belief)
        budget = fitting.budget(budget.workload)
    return dataclasses.replace(budget, warnings=tuple(_warnings(budget, states)))


def streamed_logits_bytes(offers: Mapping[int, Offer], request: BudgetRequest, probed_bytes: int) -> int:
    """A streaming indexer is nearly as fast in a small budget, so that goes down before the chunk does. 0 keeps it.

    The graphs are not measured yet, and it cannot be changed once they are, so it allows for twice their estimate.
    """
    late_bytes, best = {rank: offer.engine.graphs_bytes for rank, offer in offers.items()}, (0, 0)
    halves = [probed_bytes >> n for n in range(1, 4) if probed_bytes >> n >= SMALLEST_LOGITS_BYTES]
    for size_bytes in (0, *halves):
        with contextlib.suppress(Refusal):
            budget = agree(with_probe(offers, logits_bytes=size_bytes), request, late_bytes)
            best = max(best, (budget.min_chunk_tokens, size_bytes), key=lambda found: found[0])
            if budget.min_chunk_tokens >= request.max_chunk_tokens:
                break
    return best[1] if best[0] else min(halves, default=0)


def capture_tokens(offers: Mapping[int, Offer], request: BudgetRequest, agreed: Budget) -> int:
    """The largest step to capture in a graph, while the graphs' size is only an estimate.

    The chunk grows if they take less, and a step outside the graphs is slower and takes more memory than one inside.
    """
    estimated = all(rank.item("graphs").origin == ENGINE_ESTIMATE for rank in agreed.ranks)
    if not (estimated and offers[min(offers)].engine.rehearses) or agreed.chunk_tokens >= request.max_chunk_tokens:
        return agreed.chunk_tokens
    spared = {rank: -round(offer.engine.graphs_bytes * LIKELY_SPARED) for rank, offer in offers.items()}
    with contextlib.suppress(Refusal):
        pinned = dataclasses.replace(request, kv=KvPin(tokens=agreed.kv_tokens), context_tokens=agreed.context_tokens)
        return max(agreed.chunk_tokens, agree(offers, pinned, spared).chunk_tokens)
    return agreed.chunk_tokens


def state_blocks(offers: Mapping[int, Offer], kv_tokens: int) -> int | None:
    """The requests that can run at once, if each needs a block of that cache for its state."""
    costs = [offer.kv for offer in offers.values() if offer.kv.block_bytes]
    return min((int(cost.fixed_blocks + bytes_for(kv_tokens, cost) / cost.block_bytes) for cost in costs), default=None)


def _adjust(ledgers: Sequence[Ledger], state_slots: int, belief: float) -> None:
    for ledger in ledgers:
        ledger.state_slots, ledger.belief = state_slots, belief


def _state_slots(states: StateCost | None) -> Iterator[int]:
    """For all requests, then for half of them, and so on."""
    if states is None:
        yield 0
        return
    for halvings in range(states.requests.bit_length()):
        yield max(LEAST_STATE_SLOTS, (states.requests >> halvings) * states.slots_per_request)


def _more_slots(states: StateCost, budget: Budget, ledgers: Sequence[Ledger], pinned: bool) -> int:
    """For cached prefixes: what the context leaves goes to the two caches in the engine's own proportion."""
    if budget.state_slots < states.requests * states.slots_per_request:
        return 0
    held_bytes, ratio, more = states.bytes_for(budget.state_slots), states.kv_ratio, []
    for ledger, rank in zip(ledgers, budget.ranks, strict=True):
        cost = ledger.offer.kv
        kept_bytes = bytes_for(budget.kv_tokens if pinned else budget.context_tokens + cost.spare_tokens, cost)
        share_bytes = kept_bytes * ratio if pinned else (rank.kv_bytes + held_bytes) * ratio / (1 + ratio)
        more.append(min(share_bytes - held_bytes, rank.kv_bytes - kept_bytes - 1))
    return max(0, int(min(more)) // states.slot_bytes)


def _warnings(budget: Budget, states: StateCost | None) -> Iterator[str]:
    if budget.belief < 1:
        yield (
            f"only {budget.belief:.0%} of the estimates for graphs, encoders and wide batches fits; "
            "the boot goes on, and measures what they really take"
        )
    if states and (requests := budget.state_slots // states.slots_per_request) < states.requests:
        yield f"the state cache has room for {requests} running requests, not {states.requests}"
