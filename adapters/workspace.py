"""How large the workspace should be: one block of a prompt's peak, allocated and freed before its first chunk.

The allocator then carves every transient out of that block. Without it, each chunk asks for a little more than any
cached block holds, and reserved memory grows with the square of the prompt.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tidegate.adapters.admission import chunk_at
from tidegate.adapters.messages import Knobs
from tidegate.adapters.transient import Peak, Transients

LEAN_FACTOR = 1.15
OVERFLOW_GROWTH = 1.08
MAX_OVERFLOW_SCALE = 1.5
MAX_LIVE_SCALE = 2


class Span(NamedTuple):
    """One request's part in a prefill step."""

    computed_tokens: int
    new_tokens: int
    prompt_tokens: int


class Forecast:
    def __init__(self, transients: Transients) -> None:
        self._transients = transients
        self._live_scale = self._overflow_scale = 1.0
        self._ahead = ((0, 0, 0), Peak(0, 0))  # all chunks of a prompt have the same answer
        self.excess_bytes = 0  # the most by which a step has passed its prediction

    def step(self, knobs: Knobs, spans: Sequence[Span]) -> Peak:
        """What the probe predicts for this step."""
        return self._peak(knobs, sum(s.new_tokens for s in spans), sum(s.computed_tokens for s in spans))

    def ahead(self, knobs: Knobs, span: Span) -> Peak:
        """The same for the costliest step of a prompt: the last with each chunk size, or the remainder."""
        length, last_chunk = span.prompt_tokens, chunk_at(knobs, span.prompt_tokens) or knobs.chunk_tokens
        remainder = (length - span.computed_tokens) % last_chunk
        if self._ahead[0] != (key := (knobs.version, length, remainder)):
            ends = {min(length, limit.prefix_tokens) for limit in knobs.limits} | {length}
            shapes = [(chunk, min(end, length - chunk)) for end in ends if (chunk := chunk_at(knobs, end))]
            peaks = (self._peak(knobs, c, max(0, prefix)) for c, prefix in [*shapes, (remainder, length - remainder)])
            self._ahead = (key, max(peaks, key=lambda peak: peak.reserved_bytes))
        return self._ahead[1]

    def workspace_bytes(self, peak: Peak, room_bytes: int) -> int:
        """A block that is seldom too small, where there is room for the overflow. Else one that never should be."""
        size: float = peak.reserved_bytes
        if self._overflow_scale == 1 and room_bytes >= (peak.reserved_bytes + peak.live_bytes) * self._live_scale:
            size = min(size, peak.live_bytes * max(LEAN_FACTOR, self._transients.workspace_factor or 1))
        return round(size * self._live_scale * self._overflow_scale)

    def overran(self, predicted_bytes: int, live_bytes: int) -> None:
        self._live_scale = max(self._live_scale, min(MAX_LIVE_SCALE, live_bytes / predicted_bytes))
        self.excess_bytes = max(self.excess_bytes, live_bytes - predicted_bytes)

    def forget_overruns(self) -> None:
        self._live_scale, self.excess_bytes = 1, 0

    def overflowed(self) -> None:
        """A step did not fit into a block that was large enough for its tensors."""
        self._overflow_scale = min(MAX_OVERFLOW_SCALE, self._overflow_scale * OVERFLOW_GROWTH)

    def _peak(self, knobs: Knobs, chunk_tokens: int, prefix_tokens: int) -> Peak:
        if not chunk_tokens:
            return Peak(0, 0)
        return self._transients.prefill(chunk_tokens, prefix_tokens, knobs.logits_budget_bytes, exact=True)
