"""Find the GPUs that run at a low clock under load. Pure.

The ranks wait for each other, so one such GPU slows the whole engine. An idle GPU's clock says nothing.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tidegate.workers.spec import GpuReading

LOADED_PERCENT = 50
SLOW_BESIDE_OTHERS = 2 / 3  # of the fastest loaded GPU, each as a share of its own highest clock
SLOW_BY_ITSELF = 1 / 3  # of its highest clock; a power cap alone takes some GPUs under half of that
SLOW_FOR_S = 30  # of load, with no reading at speed in between
LONGEST_GAP_S = 5  # a reading stands for no longer than this


@dataclass(frozen=True)
class Clocks:
    time: float
    slow_s: Mapping[int, float] = field(default_factory=dict)  # both by rank
    slow_gpus: Mapping[int, str] = field(default_factory=dict)  # what is wrong with each that has been slow for long


def judge(before: Clocks, now: float, gpus: Mapping[int, GpuReading]) -> Clocks:
    shares = {
        rank: gpu.clock_mhz / gpu.max_clock_mhz
        for rank, gpu in gpus.items()
        if gpu.clock_mhz and gpu.max_clock_mhz and (gpu.load_percent or 0) >= LOADED_PERCENT
    }
    slow_s, slow_gpus = dict(before.slow_s), dict(before.slow_gpus)
    for rank, share in shares.items():
        fastest = max(shares, key=shares.__getitem__)
        is_behind = share < shares[fastest] * SLOW_BESIDE_OTHERS
        if is_behind or share < SLOW_BY_ITSELF:
            slow_s[rank] = slow_s.get(rank, 0) + min(LONGEST_GAP_S, now - before.time)
            if slow_s[rank] >= SLOW_FOR_S:
                slow_gpus[rank] = _describe(gpus[rank], gpus[fastest] if is_behind else None)
        elif len(shares) > 1 or len(gpus) == 1 or share >= SLOW_BESIDE_OTHERS:  # or there is none to compare it with
            slow_s.pop(rank, None)
            slow_gpus.pop(rank, None)
    return Clocks(now, slow_s, slow_gpus)


def _describe(gpu: GpuReading, fastest: GpuReading | None) -> str:
    description = f"runs at {gpu.clock_mhz:,} of {gpu.max_clock_mhz:,} MHz under load"
    if fastest:
        description += f", while another runs at {fastest.clock_mhz:,}"
    if gpu.throttled_by:
        description += f"; its driver names {' and '.join(gpu.throttled_by)}"
    return description
