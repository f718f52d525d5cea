"""A GPU's memory behind a tensor: fixed addresses, and memory of their own for only some of them.

All others share a small filler, so that no address faults: kernels may load whole tiles by stale block numbers.
Ranges here count the driver's granules.
"""

import bisect
import contextlib
from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import Any

from tidegate.adapters.resizing.cuda_driver import Driver
from tidegate.adapters.resizing.spans import joined, without

SLAB_GRANULES = 32  # the driver takes back only whole slabs, and each costs a call
FILLER_GRANULES = 8


class DeviceMemory:
    """What the regions of one rank share."""

    def __init__(self, driver: Driver) -> None:
        self.driver, granule_bytes = driver, driver.granule_bytes
        self.granule_bytes = granule_bytes
        self.staging = driver.reserve(SLAB_GRANULES * granule_bytes)
        self.fillers = {length: driver.create(length * granule_bytes) for length in (FILLER_GRANULES, 1)}
        self.overhead_bytes = sum(self.fillers) * granule_bytes
        for length, handle in self.fillers.items():
            self.prepare(handle, length * granule_bytes)

    def region(self, size_bytes: int, address: int | None = None) -> "DeviceRegion":
        """`address` is that of someone else's reservation, with nothing mapped."""
        return DeviceRegion(self, size_bytes, address)

    def synchronize(self) -> None:
        self.driver.synchronize()

    def prepare(self, handle: int, size_bytes: int, source: int | None = None) -> None:
        """Give a new slab the content at that address, or zeros."""
        driver = self.driver
        driver.map(self.staging, size_bytes, handle)
        driver.allow(self.staging, size_bytes)
        if source is None:
            driver.zero(self.staging, size_bytes)
        else:
            driver.copy(self.staging, source, size_bytes)
        driver.synchronize()
        driver.unmap(self.staging, size_bytes)


class DeviceRegion:
    """The device must be idle while it changes."""

    def __init__(self, memory: DeviceMemory, size_bytes: int, address: int | None) -> None:
        self._memory, self._driver, self._size_bytes = memory, memory.driver, size_bytes
        self._granule_bytes = memory.driver.granule_bytes
        whole = range(-(-size_bytes // self._granule_bytes))
        self.address = address or self._driver.reserve(len(whole) * self._granule_bytes)
        self._slabs: list[range] = []  # sorted
        self._fillers: dict[int, int] = {}  # lengths, by their starts
        self._fill([whole])

    def tensor(self) -> Any:
        import torch

        interface = {"shape": (self._size_bytes,), "typestr": "|u1", "data": (self.address, False), "version": 3}
        return torch.as_tensor(
            SimpleNamespace(__cuda_array_interface__=interface), device=f"cuda:{self._driver.device}"
        )

    @property
    def size_bytes(self) -> int:
        return sum(map(len, self._slabs)) * self._granule_bytes

    def keep(self, byte_spans: Sequence[range]) -> None:
        """Raises if it cannot grow. Without memory for a smaller slab, it keeps the larger one."""
        size = self._granule_bytes
        wanted = joined(range(span.start // size, -(-span.stop // size)) for span in byte_spans)
        stops = [span.stop for span in wanted]
        needs = {slab: _hull(slab, wanted, stops) for slab in self._slabs}
        self._drop([slab for slab, needed in needs.items() if not needed])
        for slab, needed in needs.items():
            if needed and needed != slab:
                with contextlib.suppress(MemoryError):
                    self._trim(slab, needed)
        for span in without(wanted, joined(self._slabs)):
            self._back(span)

    def _drop(self, slabs: Sequence[range]) -> None:
        self._slabs = sorted(set(self._slabs).difference(slabs), key=lambda slab: slab.start)
        for run in (runs := joined(slabs)):
            self._driver.unmap(*self._place(run))
        self._fill(runs)

    def _trim(self, slab: range, needed: range) -> None:
        address, size_bytes = self._place(needed)
        handle = self._driver.create(size_bytes)
        self._memory.prepare(handle, size_bytes, address)
        self._driver.unmap(*self._place(slab))
        self._slabs.remove(slab)
        self._map({needed: handle})
        self._fill(without([slab], [needed]))

    def _back(self, span: range) -> None:
        handles: dict[range, int] = {}
        try:
            for start in span[::SLAB_GRANULES]:
                slab = range(start, min(span.stop, start + SLAB_GRANULES))
                handles[slab] = self._driver.create(len(slab) * self._granule_bytes)
        except MemoryError:
            for handle in handles.values():
                self._driver.release(handle)
            raise
        near = range(span.start - FILLER_GRANULES + 1, span.stop)
        starts = [start for start in near if start in self._fillers and start + self._fillers[start] > span.start]
        covered = range(starts[0], starts[-1] + self._fillers[starts[-1]])
        for start in starts:
            del self._fillers[start]
        self._driver.unmap(*self._place(covered))
        self._map(handles)
        self._driver.zero(*self._place(span))
        self._fill(without([covered], [span]))

    def _map(self, handles: dict[range, int]) -> None:
        for slab, handle in handles.items():
            self._driver.map(*self._place(slab), handle)
            self._driver.release(handle)
            bisect.insort(self._slabs, slab, key=lambda own: own.start)
        for run in joined(handles):
            self._driver.allow(*self._place(run))

    def _fill(self, runs: Iterable[range]) -> None:
        for run in runs:
            start = run.start
            while start < run.stop:
                length = self._fillers[start] = FILLER_GRANULES if run.stop - start >= FILLER_GRANULES else 1
                self._driver.map(*self._place(range(start, start + length)), self._memory.fillers[length])
                start += length
            self._driver.allow(*self._place(run))

    def _place(self, span: range) -> tuple[int, int]:
        return self.address + span.start * self._granule_bytes, len(span) * self._granule_bytes


def _hull(slab: range, wanted: Sequence[range], stops: Sequence[int]) -> range:
    """From the first granule of the slab that is wanted to the last."""
    first, last = bisect.bisect_right(stops, slab.start), min(len(stops) - 1, bisect.bisect_left(stops, slab.stop))
    last -= last >= 0 and wanted[last].start >= slab.stop
    if first > last:
        return range(0)
    return range(max(slab.start, wanted[first].start), min(slab.stop, wanted[last].stop))
