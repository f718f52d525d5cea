"""What a running rank knows of its memory: the latest reading, its peaks, and how much of it is only cache."""

import collections
import dataclasses
from collections.abc import Callable

from tidegate.adapters.memory import pools
from tidegate.adapters.memory.meter import Meter
from tidegate.adapters.memory.table import NOISE_BYTES

PEAK_WINDOW_S = 30  # longer than a scrape interval, so that no peak falls between two scrapes
QUIET_READINGS = 8


class Gauge:
    """Make it right after a release. It is not safe for two threads."""

    def __init__(self, meter: Meter, sharers: int, clock: Callable[[], float]) -> None:
        self._meter, self._sharers, self._clock = meter, sharers, clock
        self.reading, self._graphs = meter.read(), pools.usage()
        self._peaks: collections.deque[tuple[float, int, int]] = collections.deque()
        self._quiet = collections.deque([self._allocated_bytes], QUIET_READINGS)  # allocated between steps
        self._began, self._step_peaks, self._began_empty = self.reading, (0, 0), False
        self._overhead_bytes = 0  # reserved, unused, and not to be had back: graph pools and the rest of split blocks
        self.stuck_bytes = 0  # what the last release did not return beyond that: blocks with a live tensor in them
        self.calibrate()
        meter.take_peaks()

    @property
    def cache_bytes(self) -> int:
        """What the steps have taken and a release would return, once the running one is over."""
        return max(0, self._reserved_bytes - min(self._quiet) - self._overhead_bytes - self.stuck_bytes)

    def spare_bytes(self, floor_bytes: int) -> int:
        """Return what this rank could still reserve above the floor. It is negative if others have crossed that."""
        reading = self.reading
        spare_bytes = (reading.available_bytes - floor_bytes) // self._sharers
        if reading.limit_bytes is None:
            return spare_bytes
        return min(spare_bytes, reading.limit_bytes - floor_bytes - reading.reserved_bytes)

    def refresh(self, in_step: bool) -> None:
        self._note(self._meter.take_peaks())
        self.reading, self._graphs = self._meter.read(), pools.usage()
        if not in_step:
            self._quiet.append(self._allocated_bytes)

    def shift(self, grown_bytes: int) -> None:
        """The KV cache or the weights have grown by that much, which is in use and no cache of the allocator's."""
        self._quiet.extend([size_bytes + grown_bytes for size_bytes in self._quiet] * QUIET_READINGS)
        self.refresh(in_step=True)

    def calibrate(self) -> None:
        """Call this right after a release, with no step running."""
        self._quiet.extend([self._allocated_bytes] * QUIET_READINGS)
        self._overhead_bytes, self.stuck_bytes = self._reserved_bytes - self._allocated_bytes, 0

    def released(self) -> None:
        """Call this right after any release."""
        self.refresh(in_step=True)
        self.stuck_bytes = max(
            0, self._reserved_bytes - min(*self._quiet, self._allocated_bytes) - self._overhead_bytes
        )

    def begin_step(self) -> None:
        self._glance()
        self._quiet.append(self._allocated_bytes)
        self._began, self._step_peaks = self.reading, (0, 0)
        self._began_empty = self.cache_bytes < NOISE_BYTES

    def end_step(self) -> tuple[int | None, int]:
        """Return the step's live peak if that is known, and how much it added to the reserved memory."""
        self._glance()
        live_bytes: int | None = max(0, self._step_peaks[1] - self._began.allocated_bytes)
        if not self._meter.knows_live_peak:  # then the growth shows it, from an empty cache
            live_bytes = max(0, self._step_peaks[0] - self._began.reserved_bytes) if self._began_empty else None
        return live_bytes, self.reading.reserved_bytes - self._began.reserved_bytes

    def recent_peaks(self) -> tuple[int, int]:
        return (
            max([self.reading.reserved_bytes, *(reserved for _, reserved, _ in self._peaks)]),
            max([self.reading.allocated_bytes, *(allocated for _, _, allocated in self._peaks)]),
        )

    @property
    def _reserved_bytes(self) -> int:
        """Leave out the pools of decode graphs, which come and go but are never cache."""
        return self.reading.reserved_bytes - self._graphs.reserved_bytes

    @property
    def _allocated_bytes(self) -> int:
        return self.reading.allocated_bytes - self._graphs.allocated_bytes

    def _glance(self) -> None:
        """Ask only the allocator, since the driver's answer can wait for the device."""
        peaks, (reserved, allocated) = self._meter.take_peaks_and_usage()
        self._graphs = pools.usage()
        self._note(peaks)
        available = self.reading.available_bytes - (reserved - self.reading.reserved_bytes)
        self.reading = dataclasses.replace(
            self.reading, available_bytes=max(0, available), reserved_bytes=reserved, allocated_bytes=allocated
        )

    def _note(self, peaks: tuple[int, int]) -> None:
        now, (reserved, allocated) = self._clock(), peaks
        self._step_peaks = max(self._step_peaks[0], reserved), max(self._step_peaks[1], allocated)
        self._peaks.append((now, reserved, allocated))
        while self._peaks[0][0] < now - PEAK_WINDOW_S:
            self._peaks.popleft()
