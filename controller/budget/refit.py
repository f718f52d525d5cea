"""After graph capture and warm-up the KV cache is fixed. What they took beyond the plan lowers the chunk or context."""

import dataclasses
from collections.abc import Mapping

from tidegate.adapters.messages import Confirmation, Offer
from tidegate.controller.budget.agreement import Budget, Fitting, Wishes, open_ledgers
from tidegate.controller.budget.ledger import MEASURED, Late, bytes_for, move_to
from tidegate.controller.budget.shares import shares
from tidegate.controller.config import KvPin
from tidegate.controller.errors import Refusal
from tidegate.controller.units import show_bytes


def late_bytes(offers: Mapping[int, Offer], confirmations: Mapping[int, Confirmation], on_cpu: bool) -> dict[int, int]:
    """By rank: what it holds now beyond its offer's reading, its KV cache and the engine's figure for graphs."""
    before = shares({rank: offer.reading for rank, offer in offers.items()}, 0)
    after = shares({rank: confirmed.reading for rank, confirmed in confirmations.items()}, 0)
    late = {}
    for rank, offer in offers.items():
        grown = confirmations[rank].reading.reserved_bytes - offer.reading.reserved_bytes
        taken = grown if on_cpu else before[rank].free_bytes - after[rank].free_bytes  # a host has other users
        planned = bytes_for(confirmations[rank].kv_tokens, offer.kv) + offer.kv.fixed_bytes
        graphs_bytes = offer.engine.graphs_bytes
        late[rank] = max(-graphs_bytes, taken - planned - (0 if offer.warmed_up else graphs_bytes))
    return late


def refit(offers: Mapping[int, Offer], wishes: Wishes, agreed: Budget, late: Mapping[int, int]) -> Budget:
    """If no smaller chunk or context helps, up to half of the floor makes up for it until the next boot."""
    fixed = dataclasses.replace(wishes, kv=KvPin(tokens=agreed.kv_tokens), max_chunk_tokens=agreed.chunk_tokens)
    settled = {
        rank: dataclasses.replace(offer, model_context_tokens=agreed.context_tokens) for rank, offer in offers.items()
    }
    ledgers = open_ledgers(settled, fixed, {rank: Late(size, MEASURED) for rank, size in late.items()})
    for ledger in ledgers:
        ledger.cushioned = False
    fitting = Fitting(ledgers, fixed)
    fitting.min_chunks = [size for size in fitting.chunks if size <= agreed.min_chunk_tokens] or fitting.chunks[-1:]
    for ledger, least in zip(ledgers, fitting.ranks(fitting.least), strict=True):
        if bytes_for(agreed.kv_tokens, ledger.offer.kv) <= least.kv_bytes:
            continue
        # Then borrow enough for the agreed shape: the smallest one would serve nobody.
        short = bytes_for(agreed.kv_tokens, ledger.offer.kv) - least.kv_bytes
        full = short + least.kv_bytes - ledger.itemise(agreed.shape).kv_bytes
        if short > ledger.share.floor_bytes // 2:
            raise Refusal(
                f"graph capture and warm-up took {show_bytes(late[ledger.rank])} more on rank {ledger.rank} than "
                f"planned, which leaves it {show_bytes(short)} short; the next boot allows for it"
            )
        floor_bytes = ledger.share.floor_bytes - min(full, ledger.share.floor_bytes // 2)
        ledger.share = dataclasses.replace(ledger.share, floor_bytes=floor_bytes)
    budget = fitting.best()
    ranks = []
    for ledger, now, before in zip(ledgers, budget.ranks, agreed.ranks, strict=True):
        unused = max(0, now.kv_bytes - before.kv_bytes)  # the offers stand as they were made
        name = "left_to_host" if before.item("left_to_host").bytes else "cushion"
        ranks.append(move_to(now, name, unused, ledger.offer.kv))
    return dataclasses.replace(budget, ranks=tuple(ranks), limited_by=agreed.limited_by, reason=agreed.reason)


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
