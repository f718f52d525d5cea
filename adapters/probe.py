"""Measure what one prefill step costs, on shapes that the controller approves one by one."""

import time
from collections.abc import Callable

from tidegate.adapters.messages import Measurement, Rung
from tidegate.adapters.meter import Meter

# An engine's part: run one eager step of that shape, with attention and sampling, and forget the requests again.
RunStep = Callable[[Rung], None]


def measure(meter: Meter, run: RunStep, rung: Rung) -> Measurement:
    """The peaks count from what stays afterwards, so that a workspace made on first use is not taken for transient."""
    started = time.monotonic()
    meter.take_peaks()
    run(rung)
    meter.synchronize()
    peak_reserved, peak_live = meter.take_peaks()
    meter.release()
    after = meter.read()
    reserved = max(0, peak_reserved - after.reserved_bytes)
    live = max(0, peak_live - after.allocated_bytes) if meter.knows_live_peak else reserved
    return Measurement(rung, live, max(live, reserved), time.monotonic() - started)
