"""Notice an engine whose steps go on while no request gets anywhere. Pure.

A request advances with each token of its prompt or its output that is computed for the first time. One that was
preempted computes its tokens again, so prefills also count, until they have cost more than any request can need.
"""

import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from tidegate.adapters.protocol.messages import Activity, Sample

CONTEXTS_COMPUTED_AGAIN = 2


@dataclass(frozen=True)
class Watch:
    advanced_tokens: int = -1  # of all requests; these two as they were at the last advance
    prefill_tokens_then: tuple[int, ...] = ()  # by rank, since data-parallel groups count apart
    prefill_tokens: tuple[int, ...] = ()  # these two as they were at the last look
    steps: int = 0
    stepped_at: float = 0
    fruitless_since: float | None = None  # the first of a run of steps that have brought nothing


def judge(
    watch: Watch,
    now: float,
    activities: Sequence[Activity],
    samples: Collection[Sample],
    context_tokens: int,
    timeout_s: float,
    is_compiling: bool,
) -> Watch | str:
    """Return why the engine is stuck, or else the state for the next look. With no steps, `stalls` has the say."""
    requests = sum(group.queued_requests + group.prefilling_requests + group.decoding_requests for group in activities)
    advanced_tokens = sum(group.totals.prefilled_tokens + group.totals.output_tokens for group in activities)
    prefill_tokens = tuple(sample.counts.prefill_tokens for sample in samples)
    steps = sum(sample.steps for sample in samples)
    is_excused = is_compiling or any(sample.knobs.hold for sample in samples)
    if not requests or is_excused or advanced_tokens != watch.advanced_tokens:
        return Watch(advanced_tokens, prefill_tokens, prefill_tokens, steps)
    spent_tokens = max(map(operator.sub, prefill_tokens, watch.prefill_tokens_then), default=0)
    if prefill_tokens != watch.prefill_tokens and spent_tokens <= CONTEXTS_COMPUTED_AGAIN * context_tokens:
        return replace(watch, prefill_tokens=prefill_tokens, steps=steps, fruitless_since=None)
    if steps == watch.steps:  # as while the engine is paused
        return watch
    if watch.fruitless_since is None or now - watch.stepped_at > timeout_s:
        return replace(watch, steps=steps, stepped_at=now, fruitless_since=now)
    if now - watch.fruitless_since > timeout_s:
        return f"its steps go on, but none of its {requests} requests has advanced in {timeout_s:g} s (stall_timeout_s)"
    return replace(watch, steps=steps, stepped_at=now)


def judge_aborts(ignored_s: float, timeout_s: float) -> str | None:
    """Return why the engine is stuck, if it keeps a request that nobody reads. `judge` counts those tokens too."""
    if ignored_s < timeout_s:
        return None
    return f"a request whose client has left still decodes after {timeout_s:g} s of aborts (stall_timeout_s)"
