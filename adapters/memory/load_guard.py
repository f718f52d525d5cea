"""Keep the floor while the weights load, where they load into the host's memory and no allocator's cap sees all."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from tidegate.adapters.memory.meter import Meter
from tidegate.adapters.protocol.messages import Reading

INTERVAL_S = 0.02
MIB = 1 << 20


@contextlib.contextmanager
def watching(meter: Meter, floor_bytes: int, end: Callable[[str], None]) -> Iterator[None]:
    """Calls `end` from a thread of its own. A floor of 0 watches nothing."""
    done = threading.Event()

    def watch() -> None:
        while not done.wait(INTERVAL_S):
            if cause := breach(meter.read(), floor_bytes):
                end(cause)
                return

    if floor_bytes and meter.read().source != "cuda":
        threading.Thread(target=watch, name="tidegate-load-guard", daemon=True).start()
    try:
        yield
    finally:
        done.set()


def breach(reading: Reading, floor_bytes: int) -> str | None:
    said = f"out of memory while loading the weights: with {reading.allocated_bytes // MIB:,} MiB in the rank, "
    if reading.available_bytes < floor_bytes:
        left = f"{reading.available_bytes // MIB:,} MiB"
        return f"{said}the {reading.source} has {left} available, and memory.floor is {floor_bytes // MIB:,} MiB"
    if reading.limit_bytes is not None and reading.allocated_bytes > reading.limit_bytes:
        return f"{said}it is past its memory.limit of {reading.limit_bytes // MIB:,} MiB"
    return None
