"""Choose the few steps that compare a profile with the engine as it runs now. Pure."""

from collections.abc import Sequence

from tidegate.adapters.memory.profile import Profile
from tidegate.adapters.memory.table import NOISE_BYTES, is_clearly_more
from tidegate.adapters.protocol.messages import Measurement, ProbeShape, Reach
from tidegate.controller.budget import probe_plan
from tidegate.controller.budget.probe_plan import Bounds


def next_check(
    profile: Profile, history: Sequence[Measurement], reach: Reach, free_bytes: int, bounds: Bounds
) -> ProbeShape | None:
    """Run the smallest chunk, which loads the kernels, and then the largest. If that took more, run it once more."""
    if not history:
        return probe_plan.first_shape(reach, bounds)
    most_tokens = min(bounds.max_chunk_tokens, reach.context_tokens - 1)
    sizes = [
        size
        for size in profile.plain.listed_sizes
        if size <= most_tokens and profile.plain.rows[size].at(0) <= free_bytes
    ]
    if history[0].error or not sizes:
        return None
    shape = ProbeShape(sizes[-1], 0)
    runs = [step for step in history[1:] if step.shape == shape]
    return shape if not runs or (len(runs) == 1 and not agrees(profile, runs)) else None


def next_batch(history: Sequence[Measurement], reach: Reach, free_bytes: int, bounds: Bounds) -> ProbeShape | None:
    """Go on from a check to the batches, which only an engine with its real cache can run at their full width."""
    if history[0].error:
        return None
    plan = probe_plan.Plan(history, reach, free_bytes, bounds)
    again = probe_plan.to_repeat(history, bounds.compiles) if history[-1].shape.width > 1 else None
    return again or next(plan.batches(), None)


def agrees(profile: Profile, history: Sequence[Measurement]) -> bool:
    """Tell whether the last step of a check has taken no more than the profile says, give or take noise."""
    step = history[-1]
    return not is_clearly_more(step.live_bytes, _expected_bytes(profile, step.shape))


def overruns(profile: Profile, history: Sequence[Measurement]) -> list[Measurement]:
    """Return the steps by which the profile is to be raised. The first has loaded kernels, and does not count."""
    last_runs = {step.shape: step for step in history[1:] if not step.error}.values()
    return [
        step
        for step in last_runs
        if step.shape.is_batch or step.live_bytes > _expected_bytes(profile, step.shape) + NOISE_BYTES
    ]


def _expected_bytes(profile: Profile, shape: ProbeShape) -> int:
    return profile.live.prefill(shape.chunk_tokens, shape.prefix_tokens, alone=shape.width == 1).bytes
