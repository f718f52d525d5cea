"""What a rank does for its own memory around each prefill step."""

import collections
import logging
import time
from collections.abc import Callable, Sequence

from tidegate.adapters.messages import Knobs, Sample
from tidegate.adapters.meter import Meter

PEAK_WINDOW_S = 30  # longer than a scrape interval, so that no peak falls between two scrapes

logger = logging.getLogger("tidegate")

# Per request of a prefill step: the tokens that are already computed, and the new ones.
Spans = Sequence[tuple[int, int]]


class Governor:
    def __init__(self, meter: Meter, knobs: Knobs) -> None:
        self._meter = meter
        self._applied = (knobs, 0)  # with the step; one value, because the sampler's thread reads it
        self._steps = self._tokens = self._releases = self._faults = 0
        self._peaks: collections.deque[tuple[float, int, int]] = collections.deque()

    @property
    def knobs(self) -> Knobs:
        return self._applied[0]

    def apply(self, knobs: Knobs) -> None:
        """Called between two steps, and between the same two on every rank. A late or repeated delivery is ignored."""
        previous = self.knobs
        if knobs.version <= previous.version:
            return
        self._applied = (knobs, self._steps)
        if 0 < knobs.empty_cache_tokens < previous.empty_cache_tokens:
            self._guarded(self._release)  # memory is short, and the next long prompt may be far off

    def after_prefill(self, read_spans: Callable[[], Spans]) -> None:
        self._guarded(lambda: self._count_and_release(read_spans()))

    def sample(self) -> Sample:
        reading = self._meter.read()
        now = time.monotonic()
        self._peaks.append((now, *self._meter.take_peaks()))
        while self._peaks[0][0] < now - PEAK_WINDOW_S:
            self._peaks.popleft()
        return Sample(
            reading,
            max(reading.reserved_bytes, *(reserved for _, reserved, _ in self._peaks)),
            max(reading.allocated_bytes, *(allocated for _, _, allocated in self._peaks)),
            *self._applied,
            prefill_steps=self._steps,
            prefill_tokens=self._tokens,
            releases=self._releases,
            faults=self._faults,
        )

    def count_fault(self) -> None:
        """Call this while handling the exception."""
        self._faults += 1
        if self._faults.bit_count() == 1:  # a fault on every step must not flood the log
            logger.exception("Tidegate's governor failed (fault %d); serving goes on", self._faults)

    def _count_and_release(self, spans: Spans) -> None:
        self._steps += 1
        self._tokens += sum(new for _, new in spans)
        # With mixed batches a decoding request rides along as one new token; it is no long prefill.
        longest = max((computed + new for computed, new in spans if new > 1), default=0)
        if 0 < self.knobs.empty_cache_tokens <= longest:
            self._release()

    def _release(self) -> None:
        self._meter.release()
        self._releases += 1

    def _guarded(self, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception:  # never fail a forward pass
            self.count_fault()
