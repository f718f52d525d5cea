"""What a rank does for its own memory: around each prefill step, and from its sampler's thread in between."""

import collections
import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable, Sequence

from tidegate.adapters.domain.cache import CacheState
from tidegate.adapters.domain.steps import Measurement, ProbeShape
from tidegate.adapters.memory import pools
from tidegate.adapters.memory.boot_guard import is_host_in_danger
from tidegate.adapters.memory.gauge import Gauge
from tidegate.adapters.memory.meter import Meter
from tidegate.adapters.memory.profile import TOLERATED_SHORTFALL, WARM_UP_TOKENS, Profile, Span, highest, shape_of
from tidegate.adapters.memory.recorder import Step
from tidegate.adapters.memory.table import NOISE_BYTES
from tidegate.adapters.memory.workspace import SetAside, Workspace
from tidegate.adapters.protocol.messages import Claim, Counts, Knobs, Learned, Sample

IDLE_S = 10  # without a step, before a rank that has no workspace gives its cache back
RELEASE_EVERY_S = 1

logger = logging.getLogger("tidegate")


class Governor:
    """Without a profile nothing is learned. A passive governor only counts the releases that it would make."""

    def __init__(
        self,
        meter: Meter,
        knobs: Knobs,
        claim: Claim,
        profile: Profile | None = None,
        passive: bool = False,
        clock: Callable[[], float] = time.monotonic,
        record: Callable[[Step], None] = lambda step: None,
        scratch_set_aside: SetAside = contextlib.nullcontext,
    ) -> None:
        self.steps = 0  # counted by every step, and all that a decode step does here
        self.idle_answers = 0
        self.compiled = False  # in the running step, whose peak then has a kernel's tuning in it
        self.knobs = knobs
        self.cache: CacheState | None = None  # if it can be resized
        self._meter, self._claim, self._profile, self._passive = meter, claim, profile, passive
        self._clock, self._record = clock, record
        self._gauge = Gauge(meter, claim.sharers, clock)
        self._workspace = Workspace(meter, self._gauge, scratch_set_aside)
        self._lock = pools.lock  # so that no reading or release falls into a graph capture
        self._counts: collections.Counter[str] = collections.Counter()
        self._learned = Learned(0, ())
        self._knobs_step, self._tended_steps = 0, -1
        self._spans: Sequence[Span] | None = None  # of the running prefill step
        self._asleep = self._resizing = False
        self._idle_since: float | None = None
        self._released_at = -float(RELEASE_EVERY_S)

    @property
    def in_prefill(self) -> bool:
        return self._spans is not None

    def apply(self, knobs: Knobs) -> None:
        """Call this between the same two steps on every rank. A late or repeated delivery is ignored."""
        with self._lock:
            if knobs.version > self.knobs.version:
                self.knobs, self._knobs_step = knobs, self._counts["prefill_steps"]

    def before_prefill(self, read_spans: Callable[[], Sequence[Span]]) -> None:
        """Call this on the stream that runs the step: each stream has its own cached blocks."""
        self._guarded(lambda: self._begin(read_spans()))

    def after_prefill(self) -> None:
        self._guarded(self._end)

    def sample(self) -> Sample:
        """Take a reading, and give memory back if the rank is idle or someone else is taking it."""
        with self._lock:
            if self._resizing:
                return self.latest()
            self._gauge.refresh(in_step=self.in_prefill)
            if not self.in_prefill and not self._asleep:
                self._guarded(self._tend)
            return self.latest()

    def learned(self) -> Learned:
        return self._learned

    def sleep(self) -> None:
        """Call this before the engine unmaps its memory. Until `wake`, the allocator's figures mean nothing."""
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
        """Do as `before_resize`, and return what the KV cache could take above that floor."""
        with self._lock:
            if not self._resizing and not self._keeps_workspace:
                self._guarded(lambda: self._release("idle_releases"))
            self._resizing = True
            self._gauge.refresh(in_step=True)
            return self._gauge.spare_bytes(floor_bytes)

    def after_resize(self, cache: CacheState, size_bytes: int) -> None:
        with self._lock:
            grown_bytes = size_bytes - self._meter.mapped_bytes
            self._meter.count_mapped(size_bytes)
            self._gauge.shift(grown_bytes)
            self.cache, self._resizing = cache, False

    def move_weights(self, move: Callable[[], int]) -> None:
        """`move` returns what the weights take of this memory afterwards."""
        self.before_resize()
        size_bytes = move()
        with self._lock:
            grown_bytes = size_bytes - self._meter.weights_bytes
            self._meter.count_weights(size_bytes)
            self._gauge.shift(grown_bytes)
            self._resizing = False

    def latest(self) -> Sample:
        """Return a sample from the last reading, which is quick."""
        with self._lock:
            return Sample(
                self._gauge.reading,
                *self._gauge.recent_peaks(),
                self._headroom_bytes(),
                self._workspace.size_bytes,
                self.knobs,
                self._knobs_step,
                Counts(**self._counts),
                pools.usage().total_bytes,
                self.steps + self.idle_answers,
                self._learned.version,
                cache=self.cache,
            )

    def count_fault(self) -> None:
        """Call this while handling the exception."""
        self._counts["faults"] += 1
        if (faults := self._counts["faults"]).bit_count() == 1:  # a fault on every step must not flood the log
            logger.exception("Tidegate's governor failed (fault %d); serving goes on", faults)

    @property
    def _keeps_workspace(self) -> bool:
        return bool(self.knobs.workspace_bytes and self._workspace.size_bytes)

    @property
    def _cache_bytes(self) -> int:
        """What the allocator has for steps. They can use all of a workspace, whatever one leaves in it for the next."""
        if self._workspace.is_stuck:
            return self._gauge.cache_bytes + self._workspace.size_bytes
        return max(self._gauge.cache_bytes, self._workspace.size_bytes)

    @property
    def _spare_bytes(self) -> int:
        return self._gauge.spare_bytes(self.knobs.floor_bytes)

    def _headroom_bytes(self) -> int:
        released_bytes = self._spare_bytes + self._gauge.cache_bytes
        if self._workspace.is_stuck and not self.knobs.workspace_bytes and released_bytes < 0:
            return released_bytes  # a block that cannot be given back is of no help to whoever needs the floor
        return self._spare_bytes + self._cache_bytes

    def _begin(self, spans: Sequence[Span]) -> None:
        self._tended_steps, self._spans, self.compiled = -1, spans, False
        self._gauge.begin_step()
        self._workspace.check()
        sizes = sum(span.new_tokens for span in spans), sum(span.computed_tokens for span in spans)
        self._record(Step(time.time(), *sizes, self._headroom_bytes(), self._gauge.reading.reserved_bytes))
        if self._is_time_to_carve(spans):
            self._workspace.release()
            unclaimed_bytes = self._claim.ceiling_bytes - self._gauge.reading.reserved_bytes
            free_bytes = min(self._gauge.reading.usable_bytes - self.knobs.floor_bytes, unclaimed_bytes)
            wanted_bytes = self.knobs.workspace_bytes
            if not self._workspace.is_stuck and free_bytes >= wanted_bytes - self._tolerated_bytes:
                self._workspace.carve(min(wanted_bytes, free_bytes))
                self._counts["carves"] += 1
            else:
                self._gauge.begin_step()

    @property
    def _tolerated_bytes(self) -> int:
        return round(self.knobs.reserve_bytes * TOLERATED_SHORTFALL)

    def _is_time_to_carve(self, spans: Sequence[Span]) -> bool:
        if self._passive or self._workspace.size_bytes >= self.knobs.workspace_bytes - self._tolerated_bytes:
            return False
        if any(span.images for span in spans):  # an encoder's outputs outlive their step
            return False
        longest = max(spans, key=lambda span: span.prompt_tokens)
        if self._workspace.is_stuck and longest.computed_tokens:  # what keeps it may go with this prompt
            return False
        return longest.prompt_tokens > WARM_UP_TOKENS

    def _end(self) -> None:
        spans, self._spans = self._spans or (), None
        live_bytes, grown_bytes = self._gauge.end_step()
        self._counts.update(prefill_steps=1, prefill_tokens=sum(span.new_tokens for span in spans))
        if live_bytes is not None and not self.compiled:
            self._learn(shape_of(spans), live_bytes, grown_bytes)
        # With mixed batches a decoding request rides along as one new token; it is no long prefill.
        length = max((span.computed_tokens + span.new_tokens for span in spans if span.new_tokens > 1), default=0)
        goes_on = any(span.computed_tokens + span.new_tokens < span.prompt_tokens for span in spans)
        # If this chunk could use no cached block, the prompt's next one will not either.
        next_growth_bytes = max(0, grown_bytes) if goes_on and not self._meter.expandable else 0
        is_long = 0 < self.knobs.empty_cache_tokens <= length
        has_slack = 0 < self.knobs.empty_cache_slack_bytes < self._surplus_bytes
        if is_long or has_slack or self._is_pressed(next_growth_bytes):
            self._release("releases")

    @property
    def _surplus_bytes(self) -> int:
        """What the allocator has cached beyond what it is to keep."""
        return self._cache_bytes - self.knobs.reserve_bytes if self._keeps_workspace else self._gauge.cache_bytes

    def _is_pressed(self, next_growth_bytes: int = 0) -> bool:
        is_near_floor = self._gauge.reading.usable_bytes - next_growth_bytes < self.knobs.floor_bytes
        return is_near_floor and self._surplus_bytes > NOISE_BYTES

    def _learn(self, shape: ProbeShape, live_bytes: int, grown_bytes: int) -> None:
        """Raise the profile for a step that took more than it says, or that crossed the floor beside the workspace."""
        if self._profile is None or not shape.chunk_tokens:
            return
        table, workspace_bytes = self._profile.live, self._workspace.size_bytes
        prefill = table.prefill(shape.chunk_tokens, shape.prefix_tokens, shape.width == 1, shape.logprobs)
        expected_bytes = max(prefill.bytes, table.batch(shape.width).bytes, table.image_bytes if shape.images else 0)
        overflows = self._keeps_workspace and workspace_bytes + grown_bytes > self.knobs.reserve_bytes + NOISE_BYTES
        tolerated_bytes = (
            0 if overflows and live_bytes > workspace_bytes else expected_bytes * TOLERATED_SHORTFALL + NOISE_BYTES
        )
        if live_bytes > expected_bytes + tolerated_bytes:
            self._counts["overruns"] += 1
            step = Measurement(shape, live_bytes, live_bytes, 0)
        elif overflows and self._spare_bytes < 0 and shape.is_alone and live_bytes <= workspace_bytes:
            in_workspace = dataclasses.replace(shape.plain, workspace_percent=100)
            step = Measurement(in_workspace, workspace_bytes, workspace_bytes + grown_bytes, 0)
        else:
            return
        self._profile = self._profile.raised_by([step])
        self._learned = Learned(self._learned.version + 1, highest(self._learned.steps, [step]))

    def _tend(self) -> None:
        now = self._clock()
        self._workspace.check()
        if self.steps != self._tended_steps:
            self._tended_steps, self._idle_since = self.steps, now
        if self._idle_since is not None and now - self._idle_since >= IDLE_S and not self._keeps_workspace:
            self._idle_since = None
            self._release("idle_releases")
            if not self._passive and not self._workspace.is_stuck:
                self._gauge.calibrate()
        if self._must_give_back() and now - self._released_at >= RELEASE_EVERY_S:
            self._released_at = now
            self._release("releases")
        if not self._passive and pools.fit_within(self._gauge.reading.usable_bytes - self.knobs.floor_bytes):
            self._release("releases")

    def _must_give_back(self) -> bool:
        """The KV cache gives way before the workspace does, unless the host itself is about to run out."""
        reading, floor_bytes = self._gauge.reading, self.knobs.floor_bytes
        if self._keeps_workspace:
            return is_host_in_danger(reading, floor_bytes) or self._is_pressed()
        could_return_bytes = self._gauge.cache_bytes + self._gauge.stuck_bytes
        if self._workspace.size_bytes and not self._workspace.is_stuck:
            return True
        return reading.usable_bytes < floor_bytes and could_return_bytes > NOISE_BYTES

    def _release(self, counter: str) -> None:
        if self._passive:
            self._counts["withheld_releases"] += 1
        else:
            self._workspace.release()
            self._counts[counter] += 1

    def _guarded(self, action: Callable[[], object]) -> None:
        with self._lock:
            try:
                action()
            except Exception:  # never fail a forward pass
                self.count_fault()
