"""The ranks' memory as it will be once the other replicas on their hosts have taken what is theirs. Pure."""

import dataclasses
from collections.abc import Mapping
from typing import TypeVar

from tidegate.adapters.protocol.messages import Confirmation, Loaded, Loading, Offer, Question
from tidegate.controller.budget.fitting import Budget

Asked = TypeVar("Asked", bound=Question)


@dataclasses.dataclass(frozen=True)
class Neighbours:
    """The other models in a rank's memory."""

    lendable_bytes: int = 0  # what they hold, and may give it later
    coming: int = 0  # how many are yet to boot beside it
    coming_bytes: int = 0  # what those are taken to need before they have a cache


def shared_context_tokens(budget: Budget, neighbours: Neighbours) -> int:
    """Return an open context that leaves the coming models one as long, since no cache shrinks under its context."""
    if not neighbours.coming:
        return budget.context_tokens
    rank = budget.ranks[budget.limited_by]
    spare_bytes = rank.sum_of("beyond_fraction", "left_to_host") + rank.kv_bytes - neighbours.coming_bytes
    tokens = spare_bytes * rank.kv_tokens // max(1, rank.kv_bytes) // (1 + neighbours.coming)
    can_all_fit = tokens >= budget.chunk_tokens
    return min(budget.context_tokens, tokens) if can_all_fit else budget.context_tokens


def without_promised(questions: Mapping[int, Asked], promised_bytes: Mapping[str, int]) -> dict[int, Asked]:
    """`promised_bytes` is by pool. It then counts like any other process's memory."""

    def corrected(asked: Asked) -> Asked:
        if not (promised_bytes and isinstance(asked, Loading | Loaded | Offer | Confirmation)):
            return asked
        reading = asked.reading
        on_host_bytes = reading.host_available_bytes
        if on_host_bytes is not None:
            on_host_bytes = max(0, on_host_bytes - promised_bytes.get(reading.host, 0))
        available_bytes = max(0, reading.available_bytes - promised_bytes.get(reading.pool, 0))
        reading = dataclasses.replace(reading, available_bytes=available_bytes, host_available_bytes=on_host_bytes)
        return dataclasses.replace(asked, reading=reading)

    return {rank: corrected(asked) for rank, asked in questions.items()}
