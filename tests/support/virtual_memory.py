"""Stands in for the CUDA driver's virtual memory, and is as strict. A granule's content is one value."""

import functools
import itertools
import os
import select


def _may_fail(method):
    @functools.wraps(method)
    def call(driver, *arguments, **named):
        if error := driver.fault(method.__name__):
            raise error
        return method(driver, *arguments, **named)

    return call


class Driver:
    granule_bytes, device = 16, 0

    def __init__(self, free_granules):
        self.free_granules, self._numbers, self._next_address = free_granules, itertools.count(1), 1 << 20
        self._blocks, self._handles, self._mappings, self._allowed = {}, set(), {}, set()
        self.fault = lambda name: None  # gives the error with which a call of that name fails, having done nothing
        self._exported = {}  # the handle for the writing end of a pipe, whose other end stands for the memory

    @_may_fail
    def reserve(self, size_bytes):
        self._next_address += 1 << 20
        return self._next_address

    @_may_fail
    def create(self, size_bytes):
        if size_bytes // self.granule_bytes > self.free_granules:
            raise MemoryError
        self.free_granules -= size_bytes // self.granule_bytes
        handle = next(self._numbers)
        self._handles.add(handle)
        self._blocks[handle] = ["garbage"] * (size_bytes // self.granule_bytes)
        return handle

    @_may_fail
    def export(self, handle):
        assert handle in self._handles
        descriptor, watcher = os.pipe()
        self._exported[watcher] = handle
        return descriptor

    @_may_fail
    def take(self, descriptor):
        inode = os.fstat(descriptor).st_ino
        (handle,) = (handle for watcher, handle in self._exported.items() if os.fstat(watcher).st_ino == inode)
        self._handles.add(handle)
        return handle

    @_may_fail
    def release(self, handle):
        self._handles.remove(handle)
        self.collect()

    def end_process(self):
        """Only exported memory outlives it."""
        self._handles, self._mappings, self._allowed = set(), {}, set()
        self.collect()

    @_may_fail
    def upload(self, address, content):
        self.write(address, content)

    @_may_fail
    def download(self, address, into):
        into.raw = self.read(address)

    @_may_fail
    def map(self, address, size_bytes, handle):
        granules = self._granules(address, size_bytes)
        assert handle in self._handles and len(granules) == len(self._blocks[handle])
        assert self._mappings.keys().isdisjoint(granules)
        self._mappings |= {granule: (handle, index) for index, granule in enumerate(granules)}

    @_may_fail
    def allow(self, address, size_bytes):
        self._allowed.update(self._whole_mappings(address, size_bytes))

    @_may_fail
    def unmap(self, address, size_bytes):
        for granule in self._whole_mappings(address, size_bytes):
            del self._mappings[granule]
            self._allowed.discard(granule)
        self.collect()

    @_may_fail
    def zero(self, address, size_bytes):
        for granule in self._granules(address, size_bytes):
            self.write(granule, 0)

    @_may_fail
    def copy(self, target, source, size_bytes):
        for to, of in zip(self._granules(target, size_bytes), self._granules(source, size_bytes), strict=True):
            self.write(to, self.read(of))

    @_may_fail
    def synchronize(self):
        """It does all at once."""

    def read(self, address):
        block, index = self._find(address)
        return block[index]

    def write(self, address, value):
        block, index = self._find(address)
        block[index] = value

    def _find(self, address):
        assert address in self._allowed, "an illegal address"
        handle, index = self._mappings[address]
        return self._blocks[handle], index

    def _granules(self, address, size_bytes):
        assert size_bytes and not address % self.granule_bytes and not size_bytes % self.granule_bytes
        return range(address, address + size_bytes, self.granule_bytes)

    def _whole_mappings(self, address, size_bytes):
        granules = self._granules(address, size_bytes)
        (_, first), *_, (handle, last) = (self._mappings[granule] for granule in (granules[0], *granules))
        assert first == 0 and last == len(self._blocks[handle]) - 1
        return granules

    def collect(self):
        """Free the memory that has no handle, no mapping and no open descriptor in any process."""
        poll = select.poll()
        for watcher in self._exported:
            poll.register(watcher, select.POLLERR)
        for watcher, _ in poll.poll(0):
            del self._exported[watcher]
            os.close(watcher)
        used = {*self._handles, *self._exported.values(), *(handle for handle, _ in self._mappings.values())}
        for handle in self._blocks.keys() - used:
            self.free_granules += len(self._blocks.pop(handle))
