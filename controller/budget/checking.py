"""Choose the few steps that compare a profile with the engine as it runs now. Pure."""

from collections.abc import Sequence

from tidegate.adapters.domain.steps import Measurement, ProbeShape, Reach
from tidegate.adapters.memory.profile import Profile
from tidegate.adapters.memory.table import NOISE_BYTES, is_clearly_more
from tidegate.controller.budget import probe_plan
from tidegate.controller.budget.probe_plan import Bounds


def next_check(
    profile: Profile, history: Sequence[Measurement], reach: Reach, free_bytes: int, bounds: Bounds
) -> ProbeShape | None:
    """Run the smallest chunk, which loads the kernels, and then the shapes to check. One that took more runs again."""
    if not history:
        return probe_plan.first_shape(reach, bounds)
    if history[0].error:
        return None
    sizes = _sizes_that_fit(profile, reach, free_bytes, bounds)
    shapes = _shapes_to_check(profile, sizes, reach, free_bytes)
    if bounds.on_gpu and _has_compiled(profile, history):  # or a prompt would wait for the other sizes' kernels
        shapes += [ProbeShape(size, 0) for size in sizes[1:]]
    for shape in shapes:
        runs = _runs_of(shape, history)
        if not runs or (len(runs) == 1 and _took_clearly_more(profile, runs[0])):
            return shape
    return None


def next_batch(history: Sequence[Measurement], reach: Reach, free_bytes: int, bounds: Bounds) -> ProbeShape | None:
    """Go on from a check to the batches, which only an engine with its real cache can run at their full width."""
    if history[0].error:
        return None
    plan = probe_plan.Plan(history, reach, free_bytes, bounds)
    again = probe_plan.to_repeat(history, bounds) if history[-1].shape.width > 1 else None
    return again or next(plan.batches(), None)


def is_stale(profile: Profile, history: Sequence[Measurement]) -> bool:
    """Tell whether the last step of a check has taken clearly more than the profile says, for the second time."""
    if not history:
        return False
    return len(_runs_of(history[-1].shape, history)) > 1 and _took_clearly_more(profile, history[-1])


def overruns(profile: Profile, history: Sequence[Measurement]) -> list[Measurement]:
    """Return the steps by which the profile is to be raised. The first has loaded kernels, and does not count."""
    last_runs = {step.shape: step for step in history[1:] if not step.error}.values()
    return [
        step
        for step in last_runs
        if step.shape.is_batch or step.live_bytes > _expected_bytes(profile, step.shape) + NOISE_BYTES
    ]


def _sizes_that_fit(profile: Profile, reach: Reach, free_bytes: int, bounds: Bounds) -> list[int]:
    table = profile.plain
    most_tokens = min(bounds.max_chunk_tokens, reach.context_tokens - 1)
    return [size for size in table.listed_sizes if size <= most_tokens and table.rows[size].at(0) <= free_bytes]


def _has_compiled(profile: Profile, history: Sequence[Measurement]) -> bool:
    """Tell whether a step has taken far longer than the profile says, as after the kernels' cache was lost."""
    return any(probe_plan.was_slow(step, profile.probed.measured) for step in history[1:])


def _shapes_to_check(profile: Profile, sizes: Sequence[int], reach: Reach, free_bytes: int) -> list[ProbeShape]:
    """Choose the largest chunk on no prefix, and the smallest on the longest prefix. Both are quick.

    The second shows an attention backend that has changed, as a variable in the operator's shell can make it.
    """
    if not sizes:
        return []
    row = profile.plain.rows[sizes[0]]
    prefixes = [prefix for prefix in row.places if prefix + sizes[0] < reach.context_tokens]
    longest_tokens = max(prefix for prefix in prefixes if row.at(prefix) <= free_bytes)
    if not longest_tokens:
        return [ProbeShape(sizes[-1], 0)]
    return [ProbeShape(sizes[-1], 0), ProbeShape(sizes[0], longest_tokens)]


def _runs_of(shape: ProbeShape, history: Sequence[Measurement]) -> list[Measurement]:
    return [step for step in history[1:] if step.shape == shape]


def _took_clearly_more(profile: Profile, step: Measurement) -> bool:
    return is_clearly_more(step.live_bytes, _expected_bytes(profile, step.shape))


def _expected_bytes(profile: Profile, shape: ProbeShape) -> int:
    return profile.live.prefill(shape.chunk_tokens, shape.prefix_tokens, alone=shape.width == 1).bytes
