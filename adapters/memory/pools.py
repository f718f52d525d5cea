"""The graph pools of this process, for the governor: `empty_cache` does not return them, so it has to ask."""

import threading
import weakref
from typing import NamedTuple, Protocol

# Taken by whoever captures, frees or reads the device's memory: a release from another thread can spoil a capture.
lock = threading.RLock()


class Usage(NamedTuple):
    reserved_bytes: int = 0
    allocated_bytes: int = 0
    driver_bytes: int = 0  # the graphs themselves, which the allocator does not see

    @property
    def total_bytes(self) -> int:
        return self.reserved_bytes + self.driver_bytes


class Owner(Protocol):
    @property
    def usage(self) -> Usage: ...

    def fit_within(self, spare_bytes: int) -> bool: ...


_owners: weakref.WeakSet[Owner] = weakref.WeakSet()


def register(owner: Owner) -> None:
    with lock:
        _owners.add(owner)


def usage() -> Usage:
    with lock:
        return Usage(*map(sum, zip(*(owner.usage for owner in _owners), strict=True)))


def fit_within(spare_bytes: int) -> bool:
    """Tell every owner how far above the floor the rank is, negative if under it. Returns whether a pool was freed."""
    with lock:
        return sum(owner.fit_within(spare_bytes) for owner in list(_owners)) > 0
