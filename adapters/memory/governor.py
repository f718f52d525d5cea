"""What a rank does for its own memory: around each prefill step, and from its sampler's thread in between."""

import collections
import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable, Sequence

from tidegate.adapters.memory import pools
from tidegate.adapters.memory.gauge import Gauge
from tidegate.adapters.memory.meter import Meter
from tidegate.adapters.memory.recorder import Step
from tidegate.adapters.memory.workspace import Forecast, Span, shape_of
from tidegate.adapters.protocol.messages import CacheState, Claim, Counts, Knobs, Learned, ProbeShape, Sample

IDLE_S = 10
PRESSURE_RELEASE_EVERY_S = 1
WARM_UP_TOKENS = 32  # a tensor that outlives its step would pin the block, and those are born in the engine's warm-up
GRAIN_BYTES = 4 << 20
WORTH_CARVING = 1.04
AMPLE = 1.4  # times the live peak; what overflows such a workspace would overflow any, as on another stream
MOSTLY_FREE = 0.75  # of a workspace; the rest may be tensors that outlive their step
SMALL_BYTES = 24 << 20  # the allocator's pool of small blocks grows by about this much in a step

# Meanwhile the engine does without the lasting tensors that steps may have made in the workspace.
SetAside = Callable[[], contextlib.AbstractContextManager[object]]

logger = logging.getLogger("tidegate")


class Governor:
    """Without a forecast there is no workspace, and nothing is learned. A passive one only counts its releases."""

    def __init__(
        self,
        meter: Meter,
        knobs: Knobs,
        claim: Claim,
        forecast: Forecast | None = None,
        passive: bool = False,
        clock: Callable[[], float] = time.monotonic,
        record: Callable[[Step], None] = lambda step: None,
        scratch_set_aside: SetAside = contextlib.nullcontext,
    ) -> None:
        self.steps = 0  # counted by every step, and all that a decode step does here
        self.idle_answers = 0
        self.compiled = False  # in the running step, whose peak then has a kernel's tuning in it
        self._record, self._scratch_set_aside = record, scratch_set_aside
        self._tended_steps = -1
        self.knobs = knobs
        self.cache: CacheState | None = None  # if it can be resized
        self._meter, self._claim, self._forecast, self._passive, self._clock = meter, claim, forecast, passive, clock
        self._gauge = Gauge(meter, claim.sharers, clock)
        self._lock = pools.lock  # so that no reading or release falls into a graph capture
        self._counts: collections.Counter[str] = collections.Counter()
        self._knobs_step = 0
        self._spans: Sequence[Span] | None = None  # of the running prefill step
        self._predicted_bytes = self._workspace_bytes = self._carved_at_bytes = self._retried_bytes = 0
        self._beside_bytes = 0  # what steps take beside a workspace of any size
        self._should_fit = self._pinned = self._asleep = self._resizing = False
        self._idle_since: float | None = None
        self._pressed_at = -float(PRESSURE_RELEASE_EVERY_S)

    @property
    def in_prefill(self) -> bool:
        return self._spans is not None

    def apply(self, knobs: Knobs) -> None:
        """Called between two steps, and between the same two on every rank. A late or repeated delivery is ignored."""
        with self._lock:
            if knobs.version > self.knobs.version:
                self.knobs, self._knobs_step = knobs, self._counts["prefill_steps"]

    def before_prefill(self, read_spans: Callable[[], Sequence[Span]]) -> None:
        """Call this on the stream that runs the step: each stream has its own cached blocks."""
        self._guarded(lambda: self._begin(read_spans()))

    def after_prefill(self) -> None:
        self._guarded(self._end)

    def sample(self) -> Sample:
        """Also gives memory back, if the rank is idle or someone else is taking it."""
        with self._lock:
            if self._resizing:
                return self.latest()
            self._gauge.refresh(in_step=self._spans is not None)
            if self._spans is None and not self._asleep:
                self._guarded(self._tend)
            if self._forecast is not None:
                self._guarded(self._forecast.catch_up)
            return self.latest()

    def learned(self) -> Learned:
        with self._lock:
            return Learned(self._forecast.log.version, self._forecast.log.steps) if self._forecast else Learned(0, ())

    def sleep(self) -> None:
        """Before the engine unmaps its memory. Until `wake`, the allocator's figures mean nothing."""
        with self._lock:
            self._guarded(lambda: self._release("idle_releases"))
            self._asleep = True

    def wake(self) -> None:
        """The engine has put its own cap back, which may be above ours."""
        with self._lock:
            self._asleep = False
            if self._claim.cap_bytes is not None:
                self._meter.cap(self._claim.cap_bytes)

    def before_resize(self) -> None:
        """Samples repeat the last reading until `after_resize`."""
        with self._lock:
            self._resizing = True

    def before_growth(self, floor_bytes: int) -> int:
        """The same. Returns what the KV cache could take above that floor."""
        with self._lock:
            if not self._resizing:
                self._guarded(lambda: self._release("idle_releases"))
            self._resizing = True
            return self._gauge.headroom_bytes(floor_bytes) - self._gauge.cache_bytes

    def out_of_reach_bytes(self, short_bytes: int) -> int:
        """What a loan that is so much short must do without, if the cause is blocks that a tensor keeps from being
        released. Of those, steps can count only on a workspace. Call this after `before_growth`."""
        with self._lock:
            if not 0 < short_bytes <= self._gauge.stuck_bytes:
                return 0
            scattered_bytes = self._gauge.stuck_bytes - self._workspace_bytes
            return max(scattered_bytes, short_bytes + 2 * SMALL_BYTES + self._beside_bytes)

    def after_resize(self, cache: CacheState, size_bytes: int) -> None:
        with self._lock:
            grown_bytes = size_bytes - self._meter.mapped_bytes
            self._meter.count_mapped(size_bytes)
            self._carved_at_bytes += grown_bytes * bool(self._carved_at_bytes)
            self._gauge.shift(grown_bytes)
            self.cache, self._resizing = cache, False

    def latest(self) -> Sample:
        """With the last reading, which makes it quick."""
        with self._lock:
            return Sample(
                self._gauge.reading,
                *self._gauge.recent_peaks(),
                self._headroom_bytes(),
                self._workspace_bytes,
                self.knobs,
                self._knobs_step,
                Counts(**self._counts),
                pools.usage().total_bytes,
                self.steps + self.idle_answers,
                self._forecast.log.version if self._forecast else 0,
                cache=self.cache and dataclasses.replace(self.cache, pinned_bytes=self._workspace_bytes * self._pinned),
            )

    def count_fault(self) -> None:
        """Call this while handling the exception."""
        self._counts["faults"] += 1
        if (faults := self._counts["faults"]).bit_count() == 1:  # a fault on every step must not flood the log
            logger.exception("Tidegate's governor failed (fault %d); serving goes on", faults)

    def _headroom_bytes(self) -> int:
        """Steps can use all of a workspace, as long as it holds no more than one step leaves to the next."""
        size_bytes, cache_bytes = self._workspace_bytes, self._gauge.cache_bytes
        in_use_bytes = max(0, size_bytes - cache_bytes) if cache_bytes >= MOSTLY_FREE * size_bytes else 0
        return self._gauge.headroom_bytes(self.knobs.floor_bytes, size_bytes if self._pinned else in_use_bytes)

    def _begin(self, spans: Sequence[Span]) -> None:
        self._tended_steps, self._spans, self._should_fit, self._predicted_bytes = -1, spans, False, 0
        self.compiled = False
        self._gauge.begin_step()
        sizes = sum(span.new_tokens for span in spans), sum(span.computed_tokens for span in spans)
        self._record(Step(time.time(), *sizes, self._headroom_bytes(), self._gauge.reading.reserved_bytes))
        if self._gauge.reading.reserved_bytes < self._carved_at_bytes - SMALL_BYTES:  # someone else's empty_cache
            self._workspace_bytes, self._carved_at_bytes, self._pinned = 0, 0, False
            self._gauge.stuck_bytes = 0
        if (forecast := self._forecast) is None:
            return
        shape, longest = shape_of(spans), max(spans, key=lambda span: span.prompt_tokens)
        step = forecast.step(self.knobs, shape)
        self._predicted_bytes = step.live_bytes
        # An encoder's outputs outlive their step, and would pin a new block.
        if forecast.carves and longest.prompt_tokens > WARM_UP_TOKENS and not (self._passive or shape.images):
            room_bytes = self._spare_bytes() + self._gauge.cache_bytes
            peaks = (step, forecast.ahead(self.knobs, longest, shape))
            wanted_bytes = max(forecast.workspace_bytes(peak, room_bytes) for peak in peaks)
            enough = self._workspace_bytes >= step.live_bytes  # then a little more is not worth a wait for the device
            worth_bytes = self._workspace_bytes * (WORTH_CARVING if enough else 1) + GRAIN_BYTES + 1
            if min(wanted_bytes, room_bytes) >= max(step.live_bytes, worth_bytes):
                least_bytes = forecast.least_bytes(self.knobs, longest, shape, room_bytes) - self._beside_bytes
                wanted_bytes = forecast.for_good_bytes(self.knobs, wanted_bytes, room_bytes)
                self._carve(step.live_bytes, least_bytes, wanted_bytes, not longest.computed_tokens)
            self._should_fit = self._workspace_bytes >= step.live_bytes

    def _carve(self, step_bytes: int, least_bytes: int, wanted_bytes: int, first_chunk: bool) -> None:
        # A second block would come on top of a pinned one. What pins that may have gone with the last prompt.
        if self._pinned and self._workspace_bytes >= step_bytes:
            if not first_chunk or wanted_bytes <= self._retried_bytes * WORTH_CARVING:
                return
            self._retried_bytes = wanted_bytes
        self._release("carves")
        size_bytes = min(wanted_bytes, self._spare_bytes())  # cache is not headroom until it is returned
        if size_bytes >= step_bytes > self._workspace_bytes and size_bytes + self._workspace_bytes >= least_bytes:
            self._workspace_bytes, self._pinned = self._meter.carve(size_bytes), False
            self._meter.take_peaks()  # the block itself was never in use
            self._gauge.begin_step()
            self._carved_at_bytes = self._gauge.reading.reserved_bytes

    def _spare_bytes(self) -> int:
        reading = self._gauge.reading
        own = self._claim.ceiling_bytes - reading.reserved_bytes
        return min(reading.usable_bytes - self.knobs.floor_bytes, own) - SMALL_BYTES - self._beside_bytes

    def _end(self) -> None:
        spans, self._spans = self._spans or (), None
        live_bytes, grown_bytes = self._gauge.end_step()
        self._counts.update(prefill_steps=1, prefill_tokens=sum(span.new_tokens for span in spans))
        goes_on = any(span.computed_tokens + span.new_tokens < span.prompt_tokens for span in spans)
        if self._forecast is not None and self._predicted_bytes and live_bytes is not None and not self.compiled:
            overran = live_bytes > self._predicted_bytes + SMALL_BYTES
            self._counts["overruns"] += overran
            self._forecast.measured(self.knobs, shape_of(spans), live_bytes, overran, goes_on)
            if self._should_fit and grown_bytes > SMALL_BYTES + self._beside_bytes and not overran:
                self._after_overflow(self._forecast, shape_of(spans), live_bytes, grown_bytes)
        # With mixed batches a decoding request rides along as one new token; it is no long prefill.
        longest = max((span.computed_tokens + span.new_tokens for span in spans if span.new_tokens > 1), default=0)
        grows_on = goes_on and not self._meter.expandable
        if (
            0 < self.knobs.empty_cache_tokens <= longest
            or 0
            < self.knobs.empty_cache_slack_bytes
            < self._gauge.cache_bytes - self._workspace_bytes * (not self._pinned)
            or self._floor_is_near((grown_bytes - self._beside_bytes) * grows_on)
        ):
            self._release("releases")

    def _after_overflow(self, forecast: Forecast, shape: ProbeShape, live_bytes: int, grown_bytes: int) -> None:
        short_bytes = self.knobs.floor_bytes - self._gauge.reading.usable_bytes
        crossed = 0 < short_bytes < grown_bytes <= live_bytes
        if crossed and self._workspace_bytes - short_bytes >= AMPLE * live_bytes:
            self._beside_bytes = grown_bytes
            return
        forecast.overflowed()
        if crossed:
            room_bytes = self._workspace_bytes + grown_bytes - short_bytes
            forecast.crossed_floor(shape, live_bytes, self._workspace_bytes, room_bytes)

    def _floor_is_near(self, ahead_bytes: int) -> bool:
        """If this chunk could use no cached block, the prompt's next one will not either."""
        near = self._gauge.reading.usable_bytes - max(0, ahead_bytes) < self.knobs.floor_bytes
        return near and self._gauge.cache_bytes > SMALL_BYTES

    def _tend(self) -> None:
        now = self._clock()
        if self.steps != self._tended_steps:
            self._tended_steps, self._idle_since = self.steps, now
        if self._idle_since is not None and now - self._idle_since >= IDLE_S:
            self._idle_since = None
            if self._release("idle_releases") and not self._pinned:
                self._gauge.calibrate()
        pressed = self._gauge.reading.usable_bytes < self.knobs.floor_bytes + 2 * GRAIN_BYTES
        due = (self._workspace_bytes and not self._pinned) or now - self._pressed_at >= PRESSURE_RELEASE_EVERY_S
        if pressed and due and self._gauge.cache_bytes + self._gauge.stuck_bytes > SMALL_BYTES:
            self._pressed_at = now
            self._release("releases")
        if not self._passive and pools.make_room(self._gauge.reading.usable_bytes - self.knobs.floor_bytes):
            self._release("releases")

    def _release(self, counter: str) -> bool:
        if self._passive:
            self._counts["withheld_releases"] += 1
            return False
        with self._scratch_set_aside() if self._workspace_bytes else contextlib.nullcontext():
            self._meter.release()
        self._counts[counter] += 1
        self._gauge.released()
        self._pinned = self._gauge.stuck_bytes >= MOSTLY_FREE * self._workspace_bytes > SMALL_BYTES
        self._workspace_bytes *= self._pinned
        self._carved_at_bytes = self._gauge.reading.reserved_bytes * self._pinned
        return True

    def _guarded(self, action: Callable[[], object]) -> None:
        with self._lock:
            try:
                action()
            except Exception:  # never fail a forward pass
                self.count_fault()
