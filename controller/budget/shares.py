"""Split a device's or a host's memory among the ranks that draw on it."""

import collections
import math
from collections.abc import Mapping
from dataclasses import dataclass

from tidegate.adapters.domain.readings import Reading


@dataclass(frozen=True)
class Share:
    """The part of a pool that is one rank's to spend."""

    total_bytes: int
    non_torch_bytes: int  # in use outside the ranks' own figures: the driver, NCCL, other processes
    floor_bytes: int
    free_bytes: int  # what is left after those and after what the rank holds


def shares(readings: Mapping[int, Reading], floor_bytes: int) -> dict[int, Share]:
    """Ranks on one device, host or cgroup split it evenly, its floor too. Cgroups split their host in the same way.
    A limit takes over where it is tighter."""
    sharers: collections.Counter[str] = collections.Counter()
    reserved: collections.Counter[str] = collections.Counter()
    for reading in readings.values():
        for pool in {reading.pool, reading.host}:
            sharers[pool] += 1
            reserved[pool] += reading.reserved_bytes

    def share(reading: Reading) -> Share:
        count, host = sharers[reading.pool], reading.host
        total, floor = reading.total_bytes // count, math.ceil(floor_bytes / count)
        outside = total - (reading.available_bytes + reserved[reading.pool]) // count
        if reading.host_available_bytes is not None:
            on_host = (reading.host_available_bytes + reserved[host] - floor_bytes) // sharers[host]
            outside = max(outside, total - floor - on_host)
        if reading.limit_bytes is not None and reading.limit_bytes - floor_bytes < total - outside - floor:
            total, outside, floor = reading.limit_bytes, 0, floor_bytes
        return Share(total, outside, floor, total - outside - floor - reading.reserved_bytes)

    return {rank: share(reading) for rank, reading in readings.items()}
