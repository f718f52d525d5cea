"""How large the workspace should be: one block of a prompt's peak, allocated and freed before its first chunk.

The allocator then carves every transient out of that block. Without it, each chunk asks for a little more than any
cached block holds, and reserved memory grows with the square of the prompt.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from tidegate.adapters.cost.model import Costs
from tidegate.adapters.cost.step_log import StepLog
from tidegate.adapters.cost.transient import SAFETY_FACTOR, Peak
from tidegate.adapters.memory.admission import chunk_at, for_step
from tidegate.adapters.protocol.messages import Knobs, Measurement, ProbeShape

LEAN_FACTOR = 1.15
COMPANY_GROWTH = 1.15  # it changes with each step
OVERFLOW_GROWTH = 1.08
MAX_OVERFLOW_SCALE = 1.5
KEPT_PEAKS = 32
LEAST_FRACTION = 31 / 32  # the tuner lets the room be a little short


class Span(NamedTuple):
    """One request's part in a prefill step. One that decodes has no prompt."""

    computed_tokens: int
    new_tokens: int
    prompt_tokens: int
    logprobs: bool = False
    images: bool = False


DECODING = Span(0, 1, 0)


def shape_of(spans: Sequence[Span]) -> ProbeShape:
    prefills = [span for span in spans if span.prompt_tokens]
    return ProbeShape(
        sum(span.new_tokens for span in prefills),
        sum(span.computed_tokens for span in prefills),
        max(1, len(prefills)),
        decodes=len(spans) - len(prefills),
        logprobs=any(span.logprobs for span in prefills),
        images=any(span.images for span in prefills),
    )


class Forecast:
    """A rank's own cost model, which follows its log of steps. `logits_bytes` is what the probe ran with."""

    def __init__(
        self, costs: Costs, served: Sequence[Measurement] = (), logits_bytes: int | None = None, context_tokens: int = 0
    ) -> None:
        self._context_tokens = context_tokens
        self.log = StepLog(served)
        self._costs, self._costs_version = costs.having_served(self.log.steps), self.log.version
        self._logits_bytes = logits_bytes or 0
        self._overflow_scale = 1.0
        self._prompt_peaks: dict[tuple[int, ...], Peak] = {}  # all chunks of a prompt have the same answer

    @property
    def carves(self) -> bool:
        return self._costs.probe.workspace_factor is not None

    def step(self, knobs: Knobs, shape: ProbeShape) -> Peak:
        peak = self._costs.step(self._with_logits(knobs, shape), knobs.gap)
        if shape.images and self._costs.image_bytes > peak.live_bytes:
            return Peak(self._costs.image_bytes, self._costs.image_bytes)
        return peak

    def ahead(self, knobs: Knobs, span: Span, now: ProbeShape) -> Peak:
        """The same for the costliest step of a prompt: the last with each chunk size, or the remainder."""
        peak = self._prompt_peak(knobs, span, now)
        more_bytes = round(self._costs.company(now.requests, now.decodes, now.chunk_tokens) * COMPANY_GROWTH)
        return Peak(peak.live_bytes + more_bytes, peak.reserved_bytes + more_bytes)

    def workspace_bytes(self, peak: Peak, room_bytes: int) -> int:
        """A block that is seldom too small, where there is room for the overflow. Else one that never should be."""
        probe = self._costs.probe
        factor, roomy = probe.workspace_factor or 1, room_bytes >= peak.reserved_bytes + peak.live_bytes
        if probe.overflow_expected:  # then the budget has room for this block's overflow, and not for a larger one's
            return max(peak.live_bytes, round(peak.live_bytes / SAFETY_FACTOR * factor))
        size, lean = float(peak.reserved_bytes), peak.live_bytes * max(LEAN_FACTOR, factor)
        if not roomy:
            size = max(size, min(lean, (size + room_bytes) / 2))
        elif self._overflow_scale == 1:
            size = min(size, lean)
        return round(size * self._overflow_scale)

    def least_bytes(self, knobs: Knobs, span: Span, now: ProbeShape, room_bytes: int) -> int:
        """A block that is too small for the prompt's last steps is worse than none. Its own steps may pin it, and the
        allocator cannot join it with the memory beside it. A remainder does not count: its estimate may be above the
        room that the tuner keeps."""
        if span.computed_tokens + span.new_tokens >= span.prompt_tokens:
            return 0
        peak = self._prompt_peak(knobs, span._replace(computed_tokens=span.prompt_tokens), now)
        return round(min(peak.reserved_bytes, self.workspace_bytes(peak, room_bytes)) * LEAST_FRACTION)

    def for_good_bytes(self, knobs: Knobs, wanted_bytes: int, room_bytes: int) -> int:
        """For the same reason, a block is made for the longest prompt at once if a second would not fit beside it."""
        if 2 * wanted_bytes <= room_bytes * LEAST_FRACTION or not self._context_tokens:
            return wanted_bytes
        longest = self._prompt_peak(knobs, Span(0, 0, self._context_tokens), ProbeShape(1, 0))
        return max(wanted_bytes, self.workspace_bytes(longest, room_bytes))

    def measured(self, knobs: Knobs, shape: ProbeShape, live_bytes: int, overran: bool, goes_on: bool) -> None:
        """Kept is what can move a prediction: a step above it, and a full chunk of one prompt."""
        full_chunk = goes_on and shape.requests == 1 and not (shape.logprobs or shape.images)
        if shape.chunk_tokens:
            step = Measurement(self._with_logits(knobs, shape), live_bytes, live_bytes, 0)
            if overran or full_chunk or self.log.knows(step.shape):
                self.log.add(step)
        if overran:
            self.catch_up()

    def catch_up(self) -> None:
        """Working the log in takes milliseconds, so a step waits for that only after an overrun."""
        if self._costs_version != self.log.version:
            self._costs, self._costs_version = self._costs.having_served(self.log.steps), self.log.version

    def overflowed(self) -> None:
        """A step did not fit into a block that was large enough for its tensors."""
        self._overflow_scale = min(MAX_OVERFLOW_SCALE, self._overflow_scale * OVERFLOW_GROWTH)

    def crossed_floor(self, shape: ProbeShape, live_bytes: int, workspace_bytes: int, room_bytes: int) -> None:
        """A step's overflow did not fit into its room. It takes somewhat more, so the budget must shrink the chunk."""
        carved = dataclasses.replace(shape.plain, workspace_percent=100 * workspace_bytes // live_bytes)
        self.log.add(Measurement(carved, live_bytes, round(room_bytes * OVERFLOW_GROWTH), 0))

    def _prompt_peak(self, knobs: Knobs, span: Span, now: ProbeShape) -> Peak:
        in_company = now.requests + now.decodes > 1
        knobs = for_step(knobs, span.logprobs, not in_company)
        length, last_chunk = span.prompt_tokens, chunk_at(knobs, span.prompt_tokens) or knobs.chunk_tokens
        remainder = 0 if in_company else (length - span.computed_tokens) % last_chunk  # others would fill that step
        key = (knobs.version, self._costs_version, length, remainder, span.logprobs, in_company)
        if key not in self._prompt_peaks:
            if len(self._prompt_peaks) >= KEPT_PEAKS:
                self._prompt_peaks.clear()
            ends = {min(length, limit.prefix_tokens) for limit in knobs.limits} | {length}
            sizes = [(min(length, chunk), min(end, length - chunk)) for end in ends if (chunk := chunk_at(knobs, end))]
            shapes = (
                ProbeShape(knobs.gap.cut(chunk) if knobs.gap else chunk, max(0, prefix), logprobs=span.logprobs)
                for chunk, prefix in [*sizes, (remainder, length - remainder)]
            )
            self._prompt_peaks[key] = max((self.step(knobs, shape) for shape in shapes), key=lambda p: p.reserved_bytes)
        return self._prompt_peaks[key]

    def _with_logits(self, knobs: Knobs, shape: ProbeShape) -> ProbeShape:
        lowered = knobs.logits_budget_bytes < self._logits_bytes
        return dataclasses.replace(shape, logits_bytes=knobs.logits_budget_bytes) if lowered else shape
