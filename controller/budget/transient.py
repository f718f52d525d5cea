"""One rank's `transient(chunk, prefix)`: what a step takes on top of what stays."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from tidegate.adapters.messages import Measurement
from tidegate.controller.budget.surface import Curve, Surface
from tidegate.controller.units import MIB

# The allocator hands out a cached block whole when little of it would be left, so one shape's peak varies a little.
SAFETY_FACTOR = 1.03
SAFETY_BYTES = MIB


@dataclass(frozen=True)
class Peak:
    live_bytes: int
    reserved_bytes: int  # with the allocator's rounding
    extrapolated: bool = False


class Transients:
    def __init__(self, measured: Iterable[Measurement], page_tokens: int = 1) -> None:
        self._measured = tuple(measured)
        self._page_tokens = page_tokens
        single = {(m.rung.chunk_tokens, m.rung.prefix_tokens): m for m in self._measured if m.rung.requests == 1}
        self.live = Surface({shape: m.live_bytes for shape, m in single.items()})
        self._reserved = Surface({shape: m.reserved_bytes for shape, m in single.items()})

    def prefill(self, chunk_tokens: int, prefix_tokens: int) -> Peak:
        return _with_safety(
            self.live.at(chunk_tokens, prefix_tokens),
            self._reserved.at(chunk_tokens, prefix_tokens),
            not self.live.covers(chunk_tokens, prefix_tokens, self._page_tokens),
        )

    def worst_prefill(self, chunk_tokens: int, context_tokens: int) -> Peak:
        """The last chunk of the longest prompt. There always is a prefix: DCP gathers only for one."""
        return self.prefill(min(chunk_tokens, context_tokens), max(1, context_tokens - chunk_tokens))

    def batch(self, requests: int) -> Peak:
        """Sampling for that many requests at once."""
        wide = {m.rung.requests: m for m in self._measured if m.rung.requests > 1}
        if not wide:
            return Peak(0, 0)

        def estimate(figure: Callable[[Measurement], int]) -> float:
            return Curve({0: 0, **{count: figure(m) for count, m in wide.items()}}).at(requests)

        live = estimate(lambda m: m.live_bytes)
        # Rounding does not grow with the batch.
        return _with_safety(
            live, live + max(m.reserved_bytes - m.live_bytes for m in wide.values()), requests > max(wide)
        )


def _with_safety(live_bytes: float, reserved_bytes: float, extrapolated: bool) -> Peak:
    live = math.ceil(live_bytes * SAFETY_FACTOR) + SAFETY_BYTES
    return Peak(live, max(live, math.ceil(reserved_bytes)), extrapolated)
