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
starts: list[Any] = []  # a step has one for each part of the check
ends: list[Any] = []
step_ends: list[int] = []  # how many parts had ended by then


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


def after(function: Callable[..., Any], is_last_part: bool = True) -> Callable[..., Any]:
    @functools.wraps(function)
    def timed(*args: Any) -> Any:
        result = function(*args)
        if starts:
            mark(ends)
            step_ends.extend([len(ends)] * is_last_part)
        if len(step_ends) > STEPS:
            report()
        return result

    return timed


def report() -> None:
    ends[-1].synchronize()
    parts_ms = [start.elapsed_time(end) for start, end in zip(starts, ends, strict=True)]
    steps = list(itertools.pairwise(step_ends))
    check_ms = statistics.median(sum(parts_ms[first:end]) for first, end in steps)
    step_ms = statistics.median(ends[first - 1].elapsed_time(ends[end - 1]) for first, end in steps)
    PATH.write_text(json.dumps({"check_ms": check_ms, "step_ms": step_ms}))
    starts.clear()
    ends.clear()
    step_ends.clear()


def install_on_keys(keys: Any) -> None:
    keys.KeyCheck.mark = before(after(keys.KeyCheck.mark, is_last_part=False))


def install_on_vllm(nans: Any) -> None:
    nans._count = before(after(nans._count))


def install_on_sglang(nans: Any) -> None:
    nans._take_nan_out, nans.NanCheck._keep = before(nans._take_nan_out), after(nans.NanCheck._keep)


after_import("tidegate.adapters.vllm.keys", install_on_keys)
after_import("tidegate.adapters.sglang.keys", install_on_keys)
after_import("tidegate.adapters.vllm.nans", install_on_vllm)
after_import("tidegate.adapters.sglang.nans", install_on_sglang)
