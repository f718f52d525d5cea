"""Once the KV cache is fixed, the chunk follows what is measured: after warm-up, and again as real steps run."""

import dataclasses
from collections.abc import Mapping, Sequence

from tidegate.adapters.protocol.messages import Confirmation, Offer
from tidegate.controller.budget.fitting import Budget, BudgetRequest, Fitting, open_ledgers
from tidegate.controller.budget.ledger import MEASURED, Late, Ledger, bytes_for, move_to
from tidegate.controller.budget.shares import shares
from tidegate.controller.config.schema import KvPin
from tidegate.controller.config.units import show_bytes
from tidegate.controller.errors import Refusal


class WarmUpTookMore(Refusal):
    pass


def late_bytes(
    offers: Mapping[int, Offer], confirmations: Mapping[int, Confirmation], on_cpu: bool, state_slots: int = 0
) -> dict[int, int]:
    """By rank: what it holds now beyond its offer's reading, its KV cache and the engine's figure for graphs."""
    before = shares({rank: offer.reading for rank, offer in offers.items()}, 0)
    after = shares({rank: confirmed.reading for rank, confirmed in confirmations.items()}, 0)
    late = {}
    for rank, offer in offers.items():
        grown = confirmations[rank].reading.reserved_bytes - offer.reading.reserved_bytes
        taken = grown if on_cpu else before[rank].free_bytes - after[rank].free_bytes  # a host has other users
        planned = bytes_for(confirmations[rank].kv_tokens, offer.kv) + offer.kv.fixed_bytes
        planned += offer.kv.states.bytes_for(state_slots) if offer.kv.states else 0
        graphs_bytes = offer.engine.graphs_bytes
        late[rank] = max(-graphs_bytes, taken - planned - (0 if offer.warmed_up else graphs_bytes))
    return late


def refit(offers: Mapping[int, Offer], request: BudgetRequest, agreed: Budget, late: Mapping[int, int]) -> Budget:
    """If no smaller chunk or context helps, up to half of the floor makes up for it until the next boot."""
    ledgers = _ledgers(offers, request, agreed, late)
    if grown := _grown(ledgers, request, agreed):
        return grown
    fitting = _within(ledgers, request, agreed)
    for ledger, least in zip(ledgers, fitting.ranks(fitting.least), strict=True):
        if bytes_for(agreed.kv_tokens, ledger.offer.kv) <= least.kv_bytes:
            continue
        # Then borrow enough for the agreed chunk and context: the smallest one would serve nobody.
        short = bytes_for(agreed.kv_tokens, ledger.offer.kv) - least.kv_bytes
        full = short + least.kv_bytes - ledger.itemise(agreed.workload).kv_bytes
        if short > ledger.share.floor_bytes // 2:
            raise WarmUpTookMore(
                f"{cause(late[ledger.rank])} on rank {ledger.rank} than planned, which leaves it "
                f"{show_bytes(short)} short; the next boot allows for it"
            )
        floor_bytes = ledger.share.floor_bytes - min(full, ledger.share.floor_bytes // 2)
        ledger.share = dataclasses.replace(ledger.share, floor_bytes=floor_bytes)
    return _as_offered(fitting.best(), ledgers, agreed)


def relearn(offers: Mapping[int, Offer], request: BudgetRequest, settled: Budget, late: Mapping[int, int]) -> Budget:
    """While it serves, the context and the floor are fixed too. If nothing fits, the correction exceeds the cushion."""
    request = dataclasses.replace(request, context_tokens=settled.context_tokens)
    ledgers = _ledgers(offers, request, settled, late)
    for ledger, rank in zip(ledgers, settled.ranks, strict=True):
        ledger.share = dataclasses.replace(ledger.share, floor_bytes=rank.item("floor").bytes)
    if grown := _grown(ledgers, request, settled):
        return grown
    fitting = _within(ledgers, request, settled)
    budget = fitting.best() if fitting.fits(fitting.least) else fitting.budget(fitting.least)
    return _as_offered(budget, ledgers, settled)


def _ledgers(
    offers: Mapping[int, Offer], request: BudgetRequest, agreed: Budget, late: Mapping[int, int]
) -> list[Ledger]:
    settled = {
        rank: dataclasses.replace(offer, model_context_tokens=agreed.context_tokens) for rank, offer in offers.items()
    }
    ledgers = open_ledgers(settled, _pinned(request, agreed), {r: Late(size, MEASURED) for r, size in late.items()})
    for ledger in ledgers:
        ledger.state_slots, ledger.belief = agreed.state_slots, agreed.belief
    return ledgers


def _pinned(request: BudgetRequest, agreed: Budget) -> BudgetRequest:
    return dataclasses.replace(request, kv=KvPin(tokens=agreed.kv_tokens))


def _grown(ledgers: Sequence[Ledger], request: BudgetRequest, agreed: Budget) -> Budget | None:
    """Larger chunks, if they leave half of the cushion. What the other half was for has been measured by now."""
    if agreed.min_chunk_tokens >= request.max_chunk_tokens and agreed.gap is None:
        return None
    for ledger in ledgers:
        ledger.cushion = 1 / 2
    fitting = Fitting(ledgers, dataclasses.replace(_pinned(request, agreed), context_tokens=agreed.context_tokens))
    if not fitting.fits(agreed.workload) or not fitting.fits(fitting.least):
        return None
    best = fitting.best()
    no_less = best.chunk_tokens >= agreed.chunk_tokens and best.min_chunk_tokens >= agreed.min_chunk_tokens
    return _as_offered(best, ledgers, agreed) if no_less else None


def _within(ledgers: Sequence[Ledger], request: BudgetRequest, agreed: Budget) -> Fitting:
    """No more than was agreed, with the cushion spent first."""
    for ledger in ledgers:
        ledger.cushion = 0
    fitting = Fitting(ledgers, dataclasses.replace(_pinned(request, agreed), max_chunk_tokens=agreed.chunk_tokens))
    for ledger in ledgers if not fitting.fits(fitting.least) else ():  # an estimate alone takes nothing away
        ledger.belief = 0
    fitting.min_chunks = [size for size in fitting.chunks if size <= agreed.min_chunk_tokens] or fitting.chunks[-1:]
    return fitting


def _as_offered(budget: Budget, ledgers: Sequence[Ledger], agreed: Budget) -> Budget:
    """The offers stand as they were made, and the difference is the correction."""
    ranks = []
    for ledger, now, before in zip(ledgers, budget.ranks, agreed.ranks, strict=True):
        short = max(0, bytes_for(agreed.kv_tokens, ledger.offer.kv) - now.kv_bytes)
        unused = max(0, now.kv_bytes - before.kv_bytes) - short
        for_host = max(0, unused + now.item("correction").bytes) if before.item("left_to_host").bytes else 0
        corrected = move_to(now, "correction", unused - for_host, ledger.offer.kv)
        ranks.append(move_to(corrected, "left_to_host", for_host, ledger.offer.kv))
    return dataclasses.replace(
        budget, ranks=tuple(ranks), limited_by=agreed.limited_by, reason=agreed.reason, pinned=agreed.pinned
    )


def cause(late_bytes: int) -> str:
    return (
        f"graph capture and warm-up took {show_bytes(late_bytes)} more"
        if late_bytes > 0
        else "rehearsed steps took more"
    )


def concessions(agreed: Budget, final: Budget) -> list[str]:
    """What `refit` had to give up."""
    found = [
        f"the {name} from {before:,} to {now:,} tokens"
        for name, before, now in (
            ("chunk", agreed.chunk_tokens, final.chunk_tokens),
            ("chunk at the longest context", agreed.min_chunk_tokens, final.min_chunk_tokens),
            ("context", agreed.context_tokens, final.context_tokens),
        )
        if now < before
    ]
    return found + [
        f"rank {now.rank}'s floor to {show_bytes(now.item('floor').bytes)}"
        for before, now in zip(agreed.ranks, final.ranks, strict=True)
        if now.item("floor").bytes < before.item("floor").bytes
    ]
