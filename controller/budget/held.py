"""The ranks' memory as it will be once they have adopted a kept cache, which until then looks like another's. Pure."""

import collections
import dataclasses
from collections.abc import Mapping
from typing import TypeVar

from tidegate.adapters.protocol.messages import Confirmation, Loaded, Offer

Asked = TypeVar("Asked", Loaded, Offer, Confirmation)


def as_if_cold(questions: Mapping[int, Asked]) -> dict[int, Asked]:
    """Count what the agents hold as available, and a cache that is agreed but not mapped yet as taken."""
    freed: collections.Counter[str] = collections.Counter()
    for asked in questions.values():
        for pool in {asked.reading.pool, asked.reading.host}:
            freed[pool] += asked.held_bytes - _unmapped_bytes(asked)

    def corrected(asked: Asked) -> Asked:
        reading, unmapped_bytes = asked.reading, _unmapped_bytes(asked)
        free_bytes, on_host = reading.free_bytes, reading.host_available_bytes
        reading = dataclasses.replace(
            reading,
            available_bytes=reading.available_bytes + freed[reading.pool],
            reserved_bytes=reading.reserved_bytes + unmapped_bytes,
            allocated_bytes=reading.allocated_bytes + unmapped_bytes,
            free_bytes=None if free_bytes is None else max(0, free_bytes + freed[reading.pool]),
            host_available_bytes=None if on_host is None else on_host + freed[reading.host],
        )
        return dataclasses.replace(asked, reading=reading, held_bytes=0)

    return {rank: corrected(asked) for rank, asked in questions.items()}


def _unmapped_bytes(asked: Loaded | Offer | Confirmation) -> int:
    return asked.unmapped_bytes if isinstance(asked, Confirmation) else 0
