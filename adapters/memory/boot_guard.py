"""Keep the floor during a boot in the host's memory, where no allocator's cap sees a loader or a compiler."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from tidegate.adapters.domain.readings import Reading
from tidegate.adapters.memory.host import Pool
from tidegate.adapters.memory.meter import Meter

LAST_FLOOR_SHARE = 1 / 2  # a compiler may borrow the rest of the floor, but a host with less is in danger
INTERVAL_S = 0.02
MIB = 1 << 20

End = Callable[[str], None]  # it gets the cause, in a thread of the guard's


def during_load(meter: Meter, floor_bytes: int, end: End) -> contextlib.AbstractContextManager[None]:
    """End a load that crosses the floor or the limit."""
    return _watching(meter, floor_bytes, lambda: breach_in_load(meter.read(), floor_bytes), end)


def after_load(meter: Meter, floor_bytes: int, end: End) -> contextlib.AbstractContextManager[None]:
    """End a probe, a compilation, a warm-up or a graph capture that takes more of the floor than a sound boot does."""
    return _watching(meter, floor_bytes, lambda: breach_after_load(meter.host_memory(), floor_bytes), end)


def breach_in_load(reading: Reading, floor_bytes: int) -> str | None:
    cause = f"out of memory while loading the weights: with {reading.allocated_bytes // MIB:,} MiB in the rank"
    if reading.available_bytes < floor_bytes:
        return f"{cause}, {_describe(reading, floor_bytes)}"
    if reading.limit_bytes is not None and reading.allocated_bytes > reading.limit_bytes:
        return f"{cause}, it is past its memory.limit of {reading.limit_bytes // MIB:,} MiB"
    return None


def is_host_in_danger(memory: Pool | Reading, floor_bytes: int) -> bool:
    return memory.source != "cuda" and memory.available_bytes < floor_bytes * LAST_FLOOR_SHARE


def breach_after_load(memory: Pool | Reading | None, floor_bytes: int) -> str | None:
    """Allow half of the floor, since a sound boot runs steps right down to it, and warm-up is only estimated."""
    if memory is None or not is_host_in_danger(memory, floor_bytes):
        return None
    return f"out of memory while compiling, probing or warming up: {_describe(memory, floor_bytes)}"


def _describe(memory: Pool | Reading, floor_bytes: int) -> str:
    available_mib, floor_mib = memory.available_bytes // MIB, floor_bytes // MIB
    return f"the {memory.source} has {available_mib:,} MiB available, and memory.floor is {floor_mib:,} MiB"


@contextlib.contextmanager
def _watching(meter: Meter, floor_bytes: int, find_breach: Callable[[], str | None], end: End) -> Iterator[None]:
    """Watch nothing for a floor of 0, or on a discrete GPU, which raises an error by itself."""
    done = threading.Event()

    def watch() -> None:
        while not done.wait(INTERVAL_S):
            if cause := find_breach():
                end(cause)
                return

    if floor_bytes and meter.host_memory():
        threading.Thread(target=watch, name="tidegate-boot-guard", daemon=True).start()
    try:
        yield
    finally:
        done.set()
