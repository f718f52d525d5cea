"""The ranks' memory as it will be once the other replicas on their hosts have taken what is theirs. Pure."""

import dataclasses
from collections.abc import Mapping
from typing import TypeVar

from tidegate.adapters.protocol.messages import Confirmation, Loaded, Loading, Offer, Question

Asked = TypeVar("Asked", bound=Question)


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
