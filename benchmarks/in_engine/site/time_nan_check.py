"""Put CUDA events around the check for NaN while the file NAN_CHECK_TIMES is empty, and then write the times to it."""

import functools
import itertools
import json
import os
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from after_import import after_import

STEPS = 100
PATH = Path(os.environ["NAN_CHECK_TIMES"])
starts: list[Any] = []
ends: list[Any] = []


def mark(events: list[Any]) -> None:
    events.append(sys.modules["torch"].cuda.Event(enable_timing=True))
    events[-1].record()


def before(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def timed(*args: Any) -> Any:
        if starts or (PATH.exists() and not PATH.stat().st_size):
            mark(starts)
        return function(*args)

    return timed


def after(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def timed(*args: Any) -> Any:
        result = function(*args)
        if starts:
            mark(ends)
        if len(ends) == STEPS:
            report()
        return result

    return timed


def report() -> None:
    ends[-1].synchronize()
    check_ms = statistics.median(start.elapsed_time(end) for start, end in zip(starts, ends, strict=True))
    step_ms = statistics.median(start.elapsed_time(later) for start, later in itertools.pairwise(starts))
    PATH.write_text(json.dumps({"check_ms": check_ms, "step_ms": step_ms}))
    starts.clear()
    ends.clear()


def install_on_vllm(nans: Any) -> None:
    nans._count = before(after(nans._count))


def install_on_sglang(nans: Any) -> None:
    nans._take_nan_out, nans.NanCheck._keep = before(nans._take_nan_out), after(nans.NanCheck._keep)


after_import("tidegate.adapters.vllm.nans", install_on_vllm)
after_import("tidegate.adapters.sglang.nans", install_on_sglang)
