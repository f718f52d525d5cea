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


class Span(NamedTuple):
    """One request's part in a prefill step."""

    computed_tokens: int
    new_tokens: int
    prompt_tokens: int


class Forecast:
    def __init__(self, transients: Transients) -> None:
        self._transients = transients
        self._live_scale = self._overflow_scale = 1.0
        self._ahead = ((0, 0), Peak(0, 0))  # all chunks of a prompt have the same answer

    def step(self, knobs: Knobs, spans: Sequence[Span]) -> Peak:
        """What the probe predicts for this step."""
        tokens, prefix = sum(span.new_tokens for span in spans), sum(span.computed_tokens for span in spans)
        return self._transients.prefill(tokens, prefix, knobs.logits_budget_bytes)

    def ahead(self, knobs: Knobs, prompt_tokens: int) -> Peak:
        """The same for the costliest step of a prompt."""
        if self._ahead[0] != (knobs.version, prompt_tokens):
            ends = {min(prompt_tokens, limit.prefix_tokens) for limit in knobs.limits} | {prompt_tokens}
            shapes = ((chunk, min(end, prompt_tokens - chunk)) for end in ends if (chunk := chunk_at(knobs, end)))
            peaks = (self._transients.prefill(c, max(0, prefix), knobs.logits_budget_bytes) for c, prefix in shapes)
            costliest = max(peaks, key=lambda peak: peak.reserved_bytes, default=Peak(0, 0))
            self._ahead = ((knobs.version, prompt_tokens), costliest)
        return self._ahead[1]

    def workspace_bytes(self, peak: Peak, room_bytes: int) -> int:
        """A block that is seldom too small, where there is room for the overflow. Else one that never should be."""
        size: float = peak.reserved_bytes
        if self._overflow_scale == 1 and room_bytes >= (peak.reserved_bytes + peak.live_bytes) * self._live_scale:
            size = min(size, peak.live_bytes * max(LEAN_FACTOR, self._transients.workspace_factor or 1))
        return round(size * self._live_scale * self._overflow_scale)

    def overran(self, predicted_bytes: int, live_bytes: int) -> None:
        self._live_scale = max(self._live_scale, live_bytes / predicted_bytes)

    def overflowed(self) -> None:
        """A step did not fit into a block that was large enough for its tensors."""
        self._overflow_scale = min(MAX_OVERFLOW_SCALE, self._overflow_scale * OVERFLOW_GROWTH)
