"""Split a device's or a host's memory among the ranks that draw on it."""

import collections
import math
from collections.abc import Mapping
from dataclasses import dataclass

from tidegate.adapters.messages import Reading


@dataclass(frozen=True)
class Share:
    """The part of a pool that is one rank's to spend."""

    total_bytes: int
    non_torch_bytes: int  # in use outside the ranks' own figures: the driver, NCCL, other processes
    floor_bytes: int
    free_bytes: int  # what is left after those and after what the rank holds


def shares(readings: Mapping[int, Reading], floor_bytes: int) -> dict[int, Share]:
    """Ranks on one device or host split it evenly, its floor too. A limit takes over where it is tighter."""
    sharers = collections.Counter(reading.pool for reading in readings.values())
    held: collections.Counter[str] = collections.Counter()
    for reading in readings.values():
        held[reading.pool] += reading.reserved_bytes

    def share(own: Reading) -> Share:
        count = sharers[own.pool]
        total, floor = own.total_bytes // count, math.ceil(floor_bytes / count)
        outside = total - (own.available_bytes + held[own.pool]) // count
        if own.limit_bytes is not None and own.limit_bytes - floor_bytes < total - outside - floor:
            total, outside, floor = own.limit_bytes, 0, floor_bytes
        return Share(total, outside, floor, total - outside - floor - own.reserved_bytes)

    return {rank: share(reading) for rank, reading in readings.items()}
