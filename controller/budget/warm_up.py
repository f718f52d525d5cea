"""Solve the equation again once the cache exists and warm-up is over, with measurements in place of estimates. Pure."""

import collections
import contextlib
import dataclasses
from collections.abc import Mapping

from tidegate.adapters.domain.cache import FractionRule
from tidegate.adapters.domain.readings import Reading
from tidegate.adapters.protocol.messages import Confirmation, Offer
from tidegate.controller.budget.agreement import KEPT_SHARES, open_ledgers
from tidegate.controller.budget.fitting import Budget, BudgetRequest, Fitting
from tidegate.controller.budget.ledger import (
    ENGINE_ESTIMATE,
    RankBudget,
    bytes_for,
    move_to,
    tokens_in,
    usual_margin_bytes,
)
from tidegate.controller.budget.offers import profile_of
from tidegate.controller.config.units import show_bytes
from tidegate.controller.config.values import KvPin
from tidegate.controller.errors import Refusal

WHOLE, HALF, NONE = KEPT_SHARES

Confirmations = Mapping[int, Confirmation]


class WarmUpTookMore(Refusal):
    short_bytes = 0


def late_bytes(offers: Mapping[int, Offer], confirmations: Confirmations, state_slots: int = 0) -> dict[int, int]:
    """Return what each rank's own allocator has taken beyond its KV cache and the engine's figure for graphs."""
    late = {}
    for rank, offer in offers.items():
        confirmed, graphs_bytes = confirmations[rank], offer.engine.graphs_bytes
        cache_bytes = bytes_for(confirmed.kv_tokens, offer.kv)
        if confirmed.addresses:  # what a large cache saves on the estimate must not pass for smaller graphs
            cache_bytes = min(cache_bytes, round(confirmed.kv_tokens * confirmed.addresses.bytes_per_token))
        planned_bytes = cache_bytes + offer.kv.fixed_bytes + _states(offer, state_slots)
        taken_bytes = confirmed.reading.reserved_bytes - offer.reading.reserved_bytes - planned_bytes
        late[rank] = max(-graphs_bytes, taken_bytes if offer.warmed_up else taken_bytes - graphs_bytes)
    return late


def readings_for_claims(offers: Mapping[int, Offer], confirmations: Confirmations) -> dict[int, Reading]:
    """Return each rank's memory as it is once the pressure that has come during warm-up is over.

    The cache grows to its full size then. A cap from the present reading would leave the steps nothing beside it.
    """
    calm = _without_pressure(offers, confirmations)
    return {
        rank: max(confirmed.reading, calm[rank], key=lambda reading: reading.available_bytes)
        for rank, confirmed in confirmations.items()
    }


def capture_tokens(offers: Mapping[int, Offer], request: BudgetRequest, agreed: Budget) -> int:
    """Return the largest chunk that warm-up may still leave memory for, so that the engine captures a graph of it."""
    pinned = dataclasses.replace(request, kv=KvPin(tokens=agreed.kv_tokens), context_tokens=agreed.context_tokens)
    with contextlib.suppress(Refusal):
        is_estimate = agreed.ranks[0].item("graphs").origin == ENGINE_ESTIMATE
        late = {} if is_estimate else {rank.rank: _late_in(rank, offers[rank.rank]) for rank in agreed.ranks}
        estimate_share = min(HALF, agreed.estimate_share)
        hopeful = _fitting(offers, pinned, agreed.state_slots, estimate_share, HALF, late=late).best()
        return max(agreed.chunk_tokens, hopeful.chunk_tokens)
    return agreed.chunk_tokens


def settle(
    offers: Mapping[int, Offer],
    request: BudgetRequest,
    agreed: Budget,
    confirmations: Confirmations,
    most_chunk_tokens: int,
) -> Budget:
    """A cache that can be resized makes up for the difference. Otherwise an open context or the chunk does."""
    measured = _as_measured(offers, request, agreed, confirmations)
    sized = _resized(measured, request, agreed, confirmations, most_chunk_tokens)
    pinned = dataclasses.replace(request, kv=KvPin(tokens=sized.kv_tokens))
    for margin_share in (HALF, NONE):  # the other half of the margin was for warm-up
        for estimate_share in (share for share in KEPT_SHARES if share <= agreed.estimate_share):
            fitting = _fitting(measured, pinned, agreed.state_slots, estimate_share, margin_share, most_chunk_tokens)
            if fitting.fits(fitting.least):
                return _as_offered(fitting.best(), sized, measured)
    least = fitting.budget(fitting.least)
    rank = least.ranks[least.limited_by]
    short_bytes = bytes_for(sized.kv_tokens, measured[rank.rank].kv) - rank.kv_bytes
    refusal = WarmUpTookMore(
        f"graph capture, warm-up and rehearsed steps took more than planned on rank {rank.rank}, which leaves it "
        f"{show_bytes(short_bytes)} short; the next boot allows for it"
    )
    refusal.short_bytes = short_bytes
    raise refusal


def concessions(agreed: Budget, settled: Budget) -> list[str]:
    """Name what `settle` had to give up."""
    sizes = (
        ("chunk", agreed.chunk_tokens, settled.chunk_tokens),
        ("chunk at the longest context", agreed.min_chunk_tokens, settled.min_chunk_tokens),
        ("context", agreed.context_tokens, settled.context_tokens),
    )
    return [f"the {name} from {before:,} to {now:,} tokens" for name, before, now in sizes if now < before]


def _fitting(
    offers: Mapping[int, Offer],
    request: BudgetRequest,
    state_slots: int,
    estimate_share: float,
    margin_share: float,
    most_chunk_tokens: int | None = None,
    ceiling_tokens: int | None = None,
    late: Mapping[int, int] | None = None,
) -> Fitting:
    ledgers = [
        dataclasses.replace(ledger, state_slots=state_slots, estimate_share=estimate_share, margin_share=margin_share)
        for ledger in open_ledgers(offers, request, late or {})
    ]
    return Fitting(ledgers, profile_of(offers), request, ceiling_tokens, most_chunk_tokens)


def _resized(
    offers: Mapping[int, Offer],
    request: BudgetRequest,
    agreed: Budget,
    confirmations: Confirmations,
    most_chunk_tokens: int,
) -> Budget:
    """Return the budget that sets the cache's size. A difference that the margin covers is not worth a resize."""
    addresses = [confirmed.addresses for confirmed in confirmations.values() if confirmed.addresses]
    if agreed.pinned or len(addresses) < len(confirmations):
        return agreed
    most_tokens = min(reserved.most_tokens for reserved in addresses)
    fitting = _fitting(
        offers, request, agreed.state_slots, agreed.estimate_share, WHOLE, most_chunk_tokens, most_tokens
    )
    if not fitting.fits(fitting.least):
        return agreed
    resized = fitting.best()
    difference_bytes = abs(resized.kv_tokens - agreed.kv_tokens) * addresses[0].bytes_per_token
    is_worth_it = difference_bytes > usual_margin_bytes(agreed.ranks[0].total_bytes) * HALF
    leaves_to_host = any(rank.item("left_to_host").bytes for rank in resized.ranks)
    return resized if is_worth_it and not leaves_to_host else agreed


def _as_measured(
    offers: Mapping[int, Offer], request: BudgetRequest, agreed: Budget, confirmations: Confirmations
) -> dict[int, Offer]:
    """Return the offers that the ranks would make now, with a token's bytes as the cache's own memory shows them."""
    late, readings = late_bytes(offers, confirmations, agreed.state_slots), _without_pressure(offers, confirmations)
    measured = {}
    for rank, offer in offers.items():
        cost, rule, addresses = offer.kv, offer.fraction_rule, confirmations[rank].addresses
        is_sized_by_engine = request.fraction is not None or offer.engine.most_kv_tokens is not None
        if addresses and not agreed.pinned and not is_sized_by_engine:
            cost = dataclasses.replace(cost, bytes_per_token=addresses.bytes_per_token)
        cache_bytes = bytes_for(agreed.kv_tokens, cost)
        rule = rule or FractionRule(offer.reading.total_bytes, offer.reading.reserved_bytes)
        measured[rank] = dataclasses.replace(
            offer,
            reading=readings[rank],
            kv=dataclasses.replace(cost, fixed_bytes=-cache_bytes - _states(offer, agreed.state_slots)),
            model_context_tokens=agreed.context_tokens,
            engine=dataclasses.replace(offer.engine, graphs_bytes=offer.engine.graphs_bytes + late[rank]),
            warmed_up=True,
            fraction_rule=rule,
        )
    return measured


def _without_pressure(offers: Mapping[int, Offer], confirmations: Confirmations) -> dict[int, Reading]:
    """Leave out what other processes have taken meanwhile: that is pressure, and the cache gets it back later.

    What else has gone from a pool is put down to the driver, up to the engine's estimate for its graphs.
    """
    taken: collections.Counter[str] = collections.Counter()
    estimated: collections.Counter[str] = collections.Counter()
    for rank, offer in offers.items():
        for pool in {offer.reading.pool, offer.reading.host}:
            taken[pool] += confirmations[rank].reading.reserved_bytes - offer.reading.reserved_bytes
            estimated[pool] += 0 if offer.warmed_up else offer.engine.graphs_bytes
    readings = {}
    for rank, offer in offers.items():
        before, now = offer.reading, confirmations[rank].reading
        expected_bytes = before.available_bytes - taken[before.pool]
        available_bytes = min(expected_bytes, max(now.available_bytes, expected_bytes - estimated[before.pool]))
        on_host = None if before.host_available_bytes is None else before.host_available_bytes - taken[before.host]
        readings[rank] = dataclasses.replace(
            before, available_bytes=available_bytes, reserved_bytes=now.reserved_bytes, host_available_bytes=on_host
        )
    return readings


def _as_offered(budget: Budget, sized: Budget, offers: Mapping[int, Offer]) -> Budget:
    """The offers stand as they were when they set the size, and the difference is the correction."""
    ranks = []
    for now, before in zip(budget.ranks, sized.ranks, strict=True):
        cost = offers[now.rank].kv
        left_to_host = before.item("left_to_host").bytes
        is_same_price = tokens_in(before.kv_bytes, cost) == before.kv_tokens
        offered_bytes = before.kv_bytes if is_same_price else bytes_for(before.kv_tokens, cost)
        corrected = move_to(now, "correction", now.kv_bytes - offered_bytes - left_to_host, cost)
        ranks.append(move_to(corrected, "left_to_host", left_to_host, cost))
    return dataclasses.replace(
        budget, ranks=tuple(ranks), limited_by=sized.limited_by, reason=sized.reason, pinned=sized.pinned
    )


def _late_in(budget: RankBudget, offer: Offer) -> int:
    return budget.item("graphs").bytes - offer.engine.graphs_bytes


def _states(offer: Offer, state_slots: int) -> int:
    return offer.kv.states.bytes_for(state_slots) if offer.kv.states else 0
