"""Measure what one prefill step costs, on shapes that the controller approves one by one."""

import contextlib
import dataclasses
import gc
import inspect
import itertools
import math
import time
import traceback
import types
from collections.abc import Callable, Sequence

from tidegate.adapters.domain.steps import Measurement, ProbeShape
from tidegate.adapters.memory.exhaustion import is_out_of_memory
from tidegate.adapters.memory.meter import Meter

# An engine's part: run one eager step of that shape, with attention and sampling, and forget the requests again.
RunStep = Callable[[ProbeShape], None]

SHORT_PROMPT_TOKENS = 16  # for each of the other prompts beside a long one: enough to run as a prefill
MAX_ERROR_CHARS = 300


def prompts_of(shape: ProbeShape, context_tokens: int) -> list[tuple[int, int]]:
    """Return the prefix and the new tokens of each prompt in that step. A chunk above the context takes several."""
    longest = max(1, context_tokens - shape.prefix_tokens - 1)
    count = max(shape.requests, math.ceil(shape.chunk_tokens / longest)) if shape.chunk_tokens else 0
    if count <= 1:
        return [(shape.prefix_tokens, shape.chunk_tokens)] * count
    share = min(SHORT_PROMPT_TOKENS, shape.chunk_tokens // count)
    share = max(share, math.ceil((shape.chunk_tokens - longest) / (count - 1)))
    return [(shape.prefix_tokens, shape.chunk_tokens - share * (count - 1)), *[(0, share)] * (count - 1)]


def measure(
    meter: Meter, run: RunStep, shape: ProbeShape, earlier: Sequence[Measurement], optional: bool = False
) -> Measurement:
    """Run one step. Its peaks count from what stays afterwards, since a buffer made on first use is not transient."""
    if shape.workspace_percent:
        return _in_workspace(meter, run, shape, earlier)
    started = time.monotonic()
    meter.take_peaks()
    try:
        run(shape)
    except Exception as error:
        # Forks differ most in how a batch is put together. Without such a shape, real steps still show its cost.
        if (shape.is_alone and not optional) or isinstance(error, MemoryError) or is_out_of_memory(error):
            raise
        traceback.print_exc()
        cause = f"{type(error).__name__}: {error}"[:MAX_ERROR_CHARS]
        return Measurement(shape, 0, 0, time.monotonic() - started, cause)
    meter.synchronize()
    peak_reserved, peak_live = meter.take_peaks()
    meter.release()
    reserved_after, live_after = meter.usage()
    reserved = max(0, peak_reserved - reserved_after)
    live = max(0, peak_live - live_after) if meter.knows_live_peak else reserved
    return Measurement(shape, live, max(live, reserved), time.monotonic() - started)


def _in_workspace(meter: Meter, run: RunStep, shape: ProbeShape, earlier: Sequence[Measurement]) -> Measurement:
    """Run the step twice, as in a prompt: what one leaves to the next then lies in the workspace, and divides it."""
    plain_bytes = next(step.live_bytes for step in reversed(earlier) if step.shape == shape.plain)
    reserved_before, _ = release_step_metadata(meter, run, earlier)
    meter.carve(plain_bytes * shape.workspace_percent // 100)
    run(shape)
    meter.synchronize()
    meter.take_peaks()
    started = time.monotonic()
    run(shape)
    meter.synchronize()
    seconds, (peak_reserved, peak_live) = time.monotonic() - started, meter.take_peaks()
    reserved_after, live_after = release_step_metadata(meter, run, earlier)
    live = max(0, peak_live - live_after)
    return Measurement(shape, live, max(live, peak_reserved - min(reserved_before, reserved_after)), seconds)


def release_step_metadata(meter: Meter, run: RunStep, earlier: Sequence[Measurement]) -> tuple[int, int]:
    """Run the smallest step again, since a step's metadata keeps its blocks until the next. Return the usage then."""
    run(earlier[0].shape)
    meter.synchronize()
    meter.release()
    return meter.usage()


def above_rest(measured: Sequence[Measurement], allocated_bytes: Sequence[int]) -> tuple[Measurement, ...]:
    """Add to each step what it left allocated until the next one, such as its attention metadata.

    `allocated_bytes` has what was allocated after each step. What stays for good is never less after a later one.
    """
    resting_bytes = reversed([*itertools.accumulate(reversed(allocated_bytes), min)])
    steps = []
    for step, after_bytes, rest_bytes in zip(measured, allocated_bytes, resting_bytes, strict=True):
        kept_bytes = after_bytes - rest_bytes
        live_bytes, reserved_bytes = step.live_bytes + kept_bytes, step.reserved_bytes + kept_bytes
        steps.append(dataclasses.replace(step, live_bytes=live_bytes, reserved_bytes=reserved_bytes))
    return tuple(steps)


def clear_finished_frames() -> None:
    """A module that keeps an optional import's error keeps its callers' variables too, and so the probe's pools."""
    resumable = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
    for candidate in gc.get_objects():
        if type(candidate) is types.FrameType and not candidate.f_code.co_flags & resumable:
            with contextlib.suppress(RuntimeError):  # it is still running
                candidate.clear()
