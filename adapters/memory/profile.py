"""The profile: what steps take, as the probe has measured it and real steps have raised it. Pure."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tidegate.adapters.domain.steps import Measurement, Probed, ProbeShape
from tidegate.adapters.memory.table import Cost, Table

TOLERATED_SHORTFALL = 1 / 64  # of the step reserve, since an engine's first requests keep a little memory for good
STRANDED_BYTES = 48 << 20  # in a workspace, since small tensors fall between the large ones differently in each shape
WARM_UP_TOKENS = 32  # an engine's own warm-up prompts are shorter, and make the tensors that stay for good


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


class Profile:
    """`live` has what a step's tensors take, and `plain` what the allocator reserves for them from an empty cache."""

    def __init__(self, probed: Probed, page_tokens: int = 1) -> None:
        self.probed, self._page_tokens = probed, page_tokens
        self.live = Table(probed, page_tokens, lambda step: step.live_bytes)
        self.plain = Table(probed, page_tokens, lambda step: step.reserved_bytes)

        # Both are multiples of a step's tensors, and 0 where there is no workspace.
        self.workspace_factor = self._reserve_factor = 0.0
        if best := best_workspace(probed.measured):
            self.workspace_factor = best.shape.workspace_percent / 100
            overflows = (self.workspace_factor * _ratio(step) for step in probed.served if step.shape.workspace_percent)
            plain_bytes = self.live.chunk(best.shape.chunk_tokens, best.shape.prefix_tokens).bytes
            tried = best.reserved_bytes / max(1, min(best.live_bytes, plain_bytes))
            self._reserve_factor = max(self.workspace_factor, tried, *overflows)

    def raised_by(self, steps: Iterable[Measurement]) -> "Profile":
        return Profile(dataclasses.replace(self.probed, served=highest(self.probed.served, steps)), self._page_tokens)

    def reserved(self, live: Cost, plain: Cost) -> Cost:
        """Return what the allocator takes for a step at full speed, from its two look-ups."""
        if not self.workspace_factor:
            return plain
        in_workspace = live.scaled(self._reserve_factor)
        return in_workspace.plus(max(0, min(STRANDED_BYTES, plain.bytes - in_workspace.bytes)))

    def workspace_bytes(self, reserve_bytes: int) -> int:
        """Return the part of a step reserve that is one block. Some models' steps need the rest beside it."""
        if not self.workspace_factor:
            return 0
        return math.floor(reserve_bytes * self.workspace_factor / self._reserve_factor)


def best_workspace(measured: Iterable[Measurement]) -> Measurement | None:
    """Of the workspaces in which the probe ran a step, return the one with which the least was reserved."""
    runs = {step.shape: step for step in measured if step.shape.workspace_percent and not step.error}
    return min(runs.values(), key=_ratio, default=None)


def highest(*logs: Iterable[Measurement]) -> tuple[Measurement, ...]:
    """Merge logs of real steps, and leave out each step for which a smaller one has taken as much."""
    kept: list[Measurement] = []
    steps = (step for log in logs for step in log if not step.error)
    for step in sorted(steps, key=lambda step: (-step.reserved_bytes, dataclasses.astuple(step.shape))):
        same_kind = (other for other in kept if other.shape.is_batch == step.shape.is_batch)
        if not any(step.shape.includes(other.shape) and other.live_bytes >= step.live_bytes for other in same_kind):
            kept.append(step)
    return tuple(kept)


def _ratio(step: Measurement) -> float:
    return step.reserved_bytes / max(1, step.live_bytes)
