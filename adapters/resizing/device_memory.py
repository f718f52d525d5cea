"""A GPU's memory behind a tensor: fixed addresses, and memory of their own for only some of them.

All others share a small filler, so that no address faults: kernels may load whole tiles by stale block numbers.
Ranges here count the driver's granules. Any call of the driver may fail: a change is then undone, or else tried again.
"""

import bisect
import contextlib
import itertools
import os
import time
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from tidegate.adapters.protocol.holding import Shelf, Slab
from tidegate.adapters.resizing.cuda_driver import Driver
from tidegate.adapters.resizing.spans import joined, without

SLAB_GRANULES = 32  # the driver takes back only whole slabs, and each costs a call
FILLER_GRANULES = 8
RETRY_PAUSES_S = (0, 0.1, 1)
_DRIVER_ERRORS = (MemoryError, OSError)


def _insist(call: Callable[..., None], *arguments: object) -> None:
    """Make a call that there is no way around, and give the driver time to find memory for it."""
    for pause_s in RETRY_PAUSES_S:
        with contextlib.suppress(*_DRIVER_ERRORS):
            return call(*arguments)
        time.sleep(pause_s)
    return call(*arguments)


class DeviceMemory:
    """What the regions of one rank share. With a shelf, the agent holds a descriptor for each of their slabs."""

    def __init__(self, driver: Driver, shelf: Shelf | None = None) -> None:
        self.shelf, self._numbers = shelf, itertools.count()
        self.driver, granule_bytes = driver, driver.granule_bytes
        self.granule_bytes = granule_bytes
        self.staging = driver.reserve(SLAB_GRANULES * granule_bytes)
        self.fillers = {length: driver.create(length * granule_bytes) for length in (FILLER_GRANULES, 1)}
        self.overhead_bytes = sum(self.fillers) * granule_bytes
        self.wipe_fillers()

    def wipe_fillers(self) -> None:
        for length, handle in self.fillers.items():
            self.prepare(handle, length * self.granule_bytes)

    def region(self, size_bytes: int, address: int | None = None) -> "DeviceRegion":
        """`address` is that of someone else's reservation, with nothing mapped."""
        return DeviceRegion(self, size_bytes, address, next(self._numbers))

    def tensor(self, address: int, size_bytes: int) -> Any:
        import torch

        interface = {"shape": (size_bytes,), "typestr": "|u1", "data": (address, False), "version": 3}
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=f"cuda:{self.driver.device}")

    def synchronize(self) -> None:
        _insist(self.driver.synchronize)

    def prepare(self, handle: int, size_bytes: int, source: int | None = None) -> None:
        """Give a new slab the content at that address, or zeros."""
        driver = self.driver
        driver.map(self.staging, size_bytes, handle)
        try:
            driver.allow(self.staging, size_bytes)
            if source is None:
                driver.zero(self.staging, size_bytes)
            else:
                driver.copy(self.staging, source, size_bytes)
        finally:
            self.synchronize()
            _insist(driver.unmap, self.staging, size_bytes)


class DeviceRegion:
    """The device must be idle while it changes."""

    def __init__(self, memory: DeviceMemory, size_bytes: int, address: int | None, number: int) -> None:
        self._number = number
        self._memory, self._driver, self._size_bytes = memory, memory.driver, size_bytes
        self._granule_bytes = memory.driver.granule_bytes
        whole = range(-(-size_bytes // self._granule_bytes))
        self.address = address or self._driver.reserve(len(whole) * self._granule_bytes)
        self._slabs: list[range] = []  # sorted
        self._fillers: dict[int, range] = {}  # by their starts
        self._displaced: dict[range, int] = {}  # the handles of slabs that hold content, and are yet to be mapped
        self._taken: dict[range, int] = {}  # the handles of kept slabs, until they are mapped
        self._whole = whole
        self._mend()

    def tensor(self) -> Any:
        return self._memory.tensor(self.address, self._size_bytes)

    @property
    def size_bytes(self) -> int:
        return sum(map(len, (*self._slabs, *self._displaced))) * self._granule_bytes

    @property
    def byte_spans(self) -> list[range]:
        """Return the bytes that have memory of their own."""
        size = self._granule_bytes
        return [range(run.start * size, run.stop * size) for run in joined([*self._slabs, *self._displaced])]

    def restore(self, slab: Slab, descriptor: int) -> None:
        """Take what an earlier process has put on the shelf. After the last slab, call `finish_restoring`."""
        start = slab.offset_bytes // self._granule_bytes
        span = range(start, start + slab.size_bytes // self._granule_bytes)
        if slab != self._slab(span) or span.stop > self._whole.stop:
            raise OSError(f"the kept {slab} does not fit this cache")
        self._taken[span] = self._driver.take(descriptor)

    def finish_restoring(self) -> None:
        """Map the slabs run by run, which takes far fewer calls than one by one."""
        handles, self._taken = self._taken, {}
        try:
            for run in joined(handles):
                self._unfill(run)
            self._map(handles)
        finally:
            for handle in handles.values():
                _insist(self._driver.release, handle)
        self._slabs = sorted([*self._slabs, *handles], key=lambda slab: slab.start)
        self._mend()

    def bare(self, byte_spans: Sequence[range]) -> None:
        """Unmap the fillers there, ahead of a `keep` or a restore. Nothing may use the region until that is over."""
        for span in byte_spans:
            self._unfill(range(span.start // self._granule_bytes, span.stop // self._granule_bytes))

    def keep(self, byte_spans: Sequence[range]) -> None:
        """Back those bytes. A slab that the driver fails to give up or to make smaller stays as it is.

        If it cannot grow, or leave every address mapped, it raises. No content is lost then, but the region must not
        be used until a later call has succeeded.
        """
        size = self._granule_bytes
        wanted = joined(range(span.start // size, -(-span.stop // size)) for span in byte_spans)
        stops = [span.stop for span in wanted]
        self._map_displaced()
        needs = {slab: _hull(slab, wanted, stops) for slab in self._slabs}
        try:
            for run in joined(slab for slab, needed in needs.items() if not needed):
                with contextlib.suppress(*_DRIVER_ERRORS):
                    self._drop(run)
            for slab, needed in needs.items():
                if needed and needed != slab:
                    with contextlib.suppress(*_DRIVER_ERRORS):
                        self._displace(slab, needed)
                    self._map_displaced()
            for span in without(wanted, joined(self._slabs)):
                self._back(span)
        finally:
            self._mend()

    def _drop(self, run: range) -> None:
        self._driver.unmap(*self._place(run))
        if shelf := self._memory.shelf:
            for slab in (slab for slab in self._slabs if slab.start in run):
                shelf.drop(self._slab(slab))
        self._slabs = [slab for slab in self._slabs if slab.start not in run]

    def _put_on_shelf(self, slab: range, handle: int) -> None:
        shelf = self._memory.shelf
        if shelf is None or shelf.problem:
            return
        try:
            descriptor = self._driver.export(handle)
        except _DRIVER_ERRORS as error:
            shelf.abandon(f"the driver has not exported a slab: {error}")
            return
        shelf.put(self._slab(slab), descriptor)
        os.close(descriptor)

    def _slab(self, span: range) -> Slab:
        return Slab(self._number, span.start * self._granule_bytes, len(span) * self._granule_bytes)

    def _displace(self, slab: range, needed: range) -> None:
        """Copy the needed part into a smaller slab, and give up the larger one."""
        address, size_bytes = self._place(needed)
        with contextlib.ExitStack() as undo:
            handle = self._driver.create(size_bytes)
            undo.callback(_insist, self._driver.release, handle)
            self._memory.prepare(handle, size_bytes, address)
            self._drop(slab)
            undo.pop_all()
        self._displaced[needed] = handle

    def _map_displaced(self) -> None:
        for slab in list(self._displaced):
            _insist(self._map, {slab: self._displaced[slab]})
            bisect.insort(self._slabs, slab, key=lambda other: other.start)
            self._put_on_shelf(slab, self._displaced[slab])
            _insist(self._driver.release, self._displaced.pop(slab))

    def _back(self, span: range) -> None:
        handles: dict[range, int] = {}
        with contextlib.ExitStack() as releases:  # from then on, a slab lives as long as its mapping
            for start in span[::SLAB_GRANULES]:
                slab = range(start, min(span.stop, start + SLAB_GRANULES))
                handles[slab] = self._driver.create(len(slab) * self._granule_bytes)
                releases.callback(_insist, self._driver.release, handles[slab])
            self._unfill(span)
            self._map(handles)
            self._slabs = sorted([*self._slabs, *handles], key=lambda slab: slab.start)
            _insist(self._driver.zero, *self._place(span))
            for slab, handle in handles.items():
                self._put_on_shelf(slab, handle)

    def _unfill(self, span: range) -> None:
        """Unmap every filler that reaches into the span."""
        near = range(span.start - FILLER_GRANULES + 1, span.stop)
        fillers = [self._fillers[start] for start in near if start in self._fillers]
        for run in joined(filler for filler in fillers if filler.stop > span.start):
            self._driver.unmap(*self._place(run))
            for start in run:
                self._fillers.pop(start, None)

    def _mend(self) -> None:
        """Map a filler at every address that has nothing."""
        for hole in without([self._whole], joined([*self._slabs, *self._displaced, *self._fillers.values()])):
            rest = hole.stop - len(hole) % FILLER_GRANULES
            fillers = [range(start, start + FILLER_GRANULES) for start in range(hole.start, rest, FILLER_GRANULES)]
            fillers += [range(start, start + 1) for start in range(rest, hole.stop)]
            _insist(self._map, {filler: self._memory.fillers[len(filler)] for filler in fillers})
            self._fillers |= {filler.start: filler for filler in fillers}

    def _map(self, handles: Mapping[range, int]) -> None:
        """Map all of them, or raise and leave none mapped."""
        with contextlib.ExitStack() as undo:
            for span, handle in handles.items():
                self._driver.map(*self._place(span), handle)
                undo.callback(_insist, self._driver.unmap, *self._place(span))
            for run in joined(handles):
                self._driver.allow(*self._place(run))
            undo.pop_all()

    def _place(self, span: range) -> tuple[int, int]:
        return self.address + span.start * self._granule_bytes, len(span) * self._granule_bytes


def _hull(slab: range, wanted: Sequence[range], stops: Sequence[int]) -> range:
    """Return the range from the first granule of the slab that is wanted to the last."""
    first, last = bisect.bisect_right(stops, slab.start), min(len(stops) - 1, bisect.bisect_left(stops, slab.stop))
    if last >= 0 and wanted[last].start >= slab.stop:
        last -= 1
    if first > last:
        return range(0)
    return range(max(slab.start, wanted[first].start), min(slab.stop, wanted[last].stop))
