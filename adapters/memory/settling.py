"""Wait until memory holds still. A compiler or a loader's helper may be on its way out with gigabytes."""

import time
from collections.abc import Callable

from tidegate.adapters.domain.readings import Reading
from tidegate.adapters.memory.table import NOISE_BYTES

INTERVAL_S = 0.15
MIN_READINGS = 4  # the first two agree just as well when nothing has begun to move
MAX_READINGS = 40


def settled(read: Callable[[], Reading], sleep: Callable[[float], None] = time.sleep) -> Reading:
    """Return a steady reading, or the worst of the last ones if the memory never settles."""
    readings = [read()]
    while len(readings) < MAX_READINGS:
        sleep(INTERVAL_S)
        readings.append(read())
        moved = abs(readings[-1].usable_bytes - readings[-2].usable_bytes)
        if len(readings) >= MIN_READINGS and moved <= NOISE_BYTES:
            return readings[-1]
    return min(readings[-MIN_READINGS:], key=lambda reading: reading.usable_bytes)
