"""One chunk in one layer of SGLang's indexer: 32 heads, top 512, 2,048 candidate blocks, random operands.

Prints a JSON line for each figure.
"""

import functools
import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

from tests.support.in_engine import indexer_rig as rig

MIB = 1 << 20
CHUNK_TOKENS = 2048
HEADS = 32
TOP = 512
KEPT_BLOCKS = 2048
BUDGET_MIB = 256
REFERENCE = "stock, 2 GiB"
STREAMED = f"Tidegate, {BUDGET_MIB} MiB"
# Each is a budget in MiB, the waves of a tile, and the slots.
SHAPES = ((256, 1, 2), (256, 1, 4), (256, 1, 8), (256, 2, 4), (184, 1, 4), (128, 1, 4), (64, 1, 4), (512, 1, 4))
Paths = dict[str, Callable[[Any], Any]]
PATHS: Paths = {
    REFERENCE: rig.stock,
    f"stock, {BUDGET_MIB} MiB": functools.partial(rig.stock, budget_bytes=BUDGET_MIB * MIB),
    STREAMED: functools.partial(rig.hooked, budget_bytes=BUDGET_MIB * MIB),
}


def chunk(layer: str, tokens: int) -> Any:
    return rig.selection(
        layer, *rig.check.operands([(CHUNK_TOKENS, tokens)], HEADS, 1, 0, rig.DEVICE), TOP, KEPT_BLOCKS
    )


def milliseconds(run: Callable[[Any], Any], chosen: Any) -> tuple[float, float]:
    """Time a run until the GPU is done, and until the host is. Where the two are close, launches set the pace."""
    torch.cuda.synchronize()
    started = time.perf_counter()
    run(chosen)
    launched = time.perf_counter()
    torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - started), 1000 * (launched - started)


def memory(run: Callable[[Any], Any], chosen: Any) -> dict[str, int]:
    """Measure a run from an empty cache. Neither figure counts the operands or the results."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    live = torch.cuda.memory_allocated()
    reserved = torch.cuda.memory_reserved()
    run(chosen)
    return {
        "scratch_bytes": torch.cuda.max_memory_allocated() - live - chosen.result_bytes(),
        "reserved_bytes": torch.cuda.max_memory_reserved() - reserved - chosen.result_bytes(),
    }


def compare(layer: str, tokens: int, chosen: Any, paths: Paths, repeats: int) -> None:
    """The paths take turns, so that they share whatever the clocks do. The first turn compiles and fills the cache."""
    turns = [{name: milliseconds(run, chosen) for name, run in paths.items()} for _ in range(1 + repeats)][1:]
    medians = {name: statistics.median(turn[name][0] for turn in turns) for name in paths}
    for name, run in paths.items():
        row = {"layer": layer, "tokens": tokens, "path": name, "ms": medians[name]}
        row["host_ms"] = statistics.median(turn[name][1] for turn in turns)
        row |= {"ratio": medians[name] / medians[REFERENCE], **memory(run, chosen)}
        row["differences"] = None if name.startswith("stock") else rig.differences(chosen, run)
        print(json.dumps(row), flush=True)


def other_shapes(chosen: Any) -> Paths:
    gpu = rig.windows.local_gpu(HEADS)
    paths = {REFERENCE: PATHS[REFERENCE]}
    for budget_mib, waves, slots in SHAPES:
        rows = waves * gpu.wave_rows
        cost = chosen.costs()[1]
        columns = rig.tiling.columns_within(chosen.batch, gpu, cost, budget_mib * MIB, rows, slots)
        if columns >= cost.least_columns:
            stream = functools.partial(type(chosen).stream, tiling=rig.tiling.Tiling(rows, columns, slots))
            paths[f"{budget_mib} MiB: {rows} x {columns}, {slots} slots"] = stream
    return paths


def profile(tokens: int) -> None:
    chosen = chunk("full", tokens)
    for name in (REFERENCE, STREAMED):
        milliseconds(PATHS[name], chosen)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            milliseconds(PATHS[name], chosen)
        kernels = [event for event in profiler.key_averages() if event.self_device_time_total]
        for event in sorted(kernels, key=lambda event: -event.self_device_time_total)[:10]:
            row = {"layer": "full", "tokens": tokens, "path": name, "kernel": event.key, "calls": event.count}
            print(json.dumps(row | {"ms": event.self_device_time_total / 1000}), flush=True)


def main(sweep: bool, repeats: int, lengths: list[int]) -> None:
    for layer in ("full", "publish", "consume"):
        for tokens in lengths:
            compare(layer, tokens, chunk(layer, tokens), PATHS, repeats)
    if sweep:
        ends = sorted({min(lengths), max(lengths)})
        for layer, tokens in (*(("full", tokens) for tokens in ends), ("publish", ends[-1])):
            chosen = chunk(layer, tokens)
            compare(layer, tokens, chosen, other_shapes(chosen), repeats)
        for tokens in ends:
            profile(tokens)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
