"""Keep the floor while a weight daemon loads its shard. It has no link to the controller, and ends with a message."""

import contextlib
import os
import sys
from collections.abc import Iterator

from tidegate.adapters.memory import boot_guard
from tidegate.adapters.memory.meter import open_meter
from tidegate.adapters.protocol.levers import Lever
from tidegate.adapters.protocol.settings import Settings


@contextlib.contextmanager
def within_floor(settings: Settings, device_index: int) -> Iterator[None]:
    import torch

    if Lever.CAP not in settings.levers:
        yield
        return
    if settings.device == "cuda":
        torch.cuda.set_device(device_index)
    meter, floor_bytes = open_meter(settings.device, settings.limit_bytes), settings.daemon_floor_bytes or 0
    reading = meter.read()
    meter.cap(reading.reserved_bytes + reading.usable_bytes - floor_bytes)
    with boot_guard.during_load(meter, floor_bytes, _end):
        yield


def _end(cause: str) -> None:
    print(f"MemoryError: {cause}", file=sys.stderr, flush=True)
    os._exit(1)
