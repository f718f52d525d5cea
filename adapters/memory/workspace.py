"""The workspace: one block of the step reserve's size, allocated and freed once, which then stays in the cache.

The allocator cuts every step's tensors out of that block. Without it, each chunk asks for a little more than any cached
block holds, and reserved memory grows with the square of the prompt. It has one size or is not there at all: a tensor
that outlives its step can keep a block from being released, and a small block could then never become a large one.
"""

import contextlib
from collections.abc import Callable

from tidegate.adapters.memory.gauge import Gauge
from tidegate.adapters.memory.meter import Meter
from tidegate.adapters.memory.table import NOISE_BYTES

# Meanwhile the engine does without the lasting tensors that steps may have made in the workspace.
SetAside = Callable[[], contextlib.AbstractContextManager[object]]


class Workspace:
    def __init__(self, meter: Meter, gauge: Gauge, scratch_set_aside: SetAside) -> None:
        self._meter, self._gauge, self._scratch_set_aside = meter, gauge, scratch_set_aside
        self.size_bytes = 0
        self.is_stuck = False  # the last release did not return it
        self._reserved_with_it_bytes = 0  # apart from the KV cache

    def carve(self, size_bytes: int) -> None:
        """Call this right after a release, on the stream that runs the steps."""
        self.size_bytes, self.is_stuck = self._meter.carve(size_bytes), False
        self._meter.take_peaks()  # the block itself was never in use
        self._gauge.begin_step()
        self._reserved_with_it_bytes = self._reserved_bytes

    def release(self) -> None:
        """Give the allocator's whole cache back, and find out whether the workspace went with it."""
        with self._scratch_set_aside() if self.size_bytes else contextlib.nullcontext():
            self._meter.release()
        self._gauge.released()
        self.is_stuck = 2 * self._gauge.stuck_bytes >= self.size_bytes > NOISE_BYTES
        if not self.is_stuck:
            self.size_bytes = 0
        self._reserved_with_it_bytes = self._reserved_bytes

    def check(self) -> None:
        """Notice whether an `empty_cache` of the engine's has dropped it."""
        if self.size_bytes and self._reserved_bytes < self._reserved_with_it_bytes - self.size_bytes // 2:
            self.size_bytes, self.is_stuck, self._gauge.stuck_bytes = 0, False, 0

    @property
    def _reserved_bytes(self) -> int:
        return self._gauge.reading.reserved_bytes - self._meter.mapped_bytes
