"""Measure what one prefill step costs, on shapes that the controller approves one by one."""

import time
from collections.abc import Callable, Sequence

from tidegate.adapters.messages import Measurement, Rung
from tidegate.adapters.meter import Meter

# An engine's part: run one eager step of that shape, with attention and sampling, and forget the requests again.
RunStep = Callable[[Rung], None]


def measure(meter: Meter, run: RunStep, rung: Rung, earlier: Sequence[Measurement]) -> Measurement:
    """The peaks count from what stays afterwards, so that a buffer made on first use is not taken for transient."""
    started = time.monotonic()
    if rung.workspace_percent:
        meter.carve(next(m.live_bytes for m in earlier if m.rung == rung.plain) * rung.workspace_percent // 100)
    meter.take_peaks()
    run(rung)
    meter.synchronize()
    peak_reserved, peak_live = meter.take_peaks()
    meter.release()
    reserved_after, live_after = meter.held()
    reserved = max(0, peak_reserved - reserved_after)
    live = max(0, peak_live - live_after) if meter.knows_live_peak else reserved
    return Measurement(rung, live, max(live, reserved), time.monotonic() - started)
