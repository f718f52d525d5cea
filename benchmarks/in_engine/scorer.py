"""Every policy on SGLang's own DeepSeek-V4.1 scorer and top-k: one layer, 32 heads, top 512, random operands.

Tidegate is its real probe, budget, governor and indexer adapter, without Ray. Prints a JSON line for each run.
"""

import contextlib
import functools
import json
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.baselines import CHUNK_TOKENS, STOCK, UNCAPPED, Baseline
from tests.support.in_engine import indexer_rig as rig
from tidegate.adapters.domain.cache import KvCost
from tidegate.adapters.domain.steps import Measurement, Probed, ProbeShape, Reach
from tidegate.adapters.memory import probe
from tidegate.adapters.memory.admission import chunk_at
from tidegate.adapters.memory.governor import Governor
from tidegate.adapters.memory.meter import CudaMeter
from tidegate.adapters.memory.profile import Profile, Span
from tidegate.adapters.protocol.messages import Offer
from tidegate.adapters.sglang.targets import V41_DEFAULT_BYTES
from tidegate.controller.budget.agreement import agree
from tidegate.controller.budget.claims import claims
from tidegate.controller.budget.fitting import BudgetRequest
from tidegate.controller.budget.logits import logits_budget
from tidegate.controller.budget.probe_plan import Bounds, next_shape
from tidegate.controller.errors import Refusal
from tidegate.controller.tuning.chunk_schedule import ChunkSchedule
from tidegate.controller.tuning.rule import Allowed

HEADS = 32
TOP = 512
SQUEEZES = (1.5, 0.75)  # limits on a prompt's memory, as multiples of stock's live peak
Result = dict[str, Any]


class Scorer:
    def __init__(self, longest_tokens: int) -> None:
        data, self._keys = rig.check.operands([(CHUNK_TOKENS, longest_tokens)], HEADS, 1, 0, rig.DEVICE)
        self._data = type(data)
        self._queries = (data.q_fp4, data.q_sf)
        self._weights = data.weights
        self._zeros = data.request_starts
        self.newest = torch.empty(TOP, dtype=torch.int32, device=rig.DEVICE)  # what the last token selected

    def step(self, chunk_tokens: int, prefix_tokens: int, logits_bytes: int | None = None) -> None:
        """A chunk is the last rows of the queries, so the prompt's last token is the same whatever the chunk.

        With `logits_bytes` it runs through Tidegate's hooks, and else on SGLang's own path.
        """
        end = prefix_tokens + chunk_tokens
        rows = slice(CHUNK_TOKENS - chunk_tokens, None)
        data = self._data(
            k_slots=None,
            request_starts=self._zeros[rows],
            lens_per_request=[end],
            rows_per_request=[chunk_tokens],
            compress_lens=torch.arange(prefix_tokens + 1, end + 1, dtype=torch.int32, device=rig.DEVICE),
            q_fp4=self._queries[0][rows],
            q_sf=self._queries[1][rows],
            weights=self._weights[rows],
        )
        chosen = rig.selection("full", data, tuple(part[:end] for part in self._keys), TOP, 0)
        if logits_bytes is None:
            rig.stock(chosen)
        else:
            rig.hooked(chosen, logits_bytes)
        self.newest.copy_(chosen.out[-1])


def timed(scorer: Scorer, prompt_tokens: int, step: Callable[[int], int]) -> Result:
    started = time.perf_counter()
    done = 0
    while done < prompt_tokens:
        done += step(done)
    torch.cuda.synchronize()
    return {"seconds": time.perf_counter() - started, "output": hash(tuple(sorted(scorer.newest.tolist())))}


def run_baseline(scorer: Scorer, baseline: Baseline, prompt_tokens: int) -> Result:
    def step(done: int) -> int:
        chunk = min(baseline.chunk_at(done), prompt_tokens - done)
        scorer.step(chunk, done)
        baseline.after_chunk(done + chunk)
        return chunk

    resting = baseline.start()
    live = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    try:
        result = timed(scorer, prompt_tokens, step)
    except RuntimeError as error:  # DeepGEMM raises a plain one
        if "out of memory" not in str(error):
            raise
        return {"died": True}
    peaks = {"reserved": torch.cuda.max_memory_reserved() - resting, "live": torch.cuda.max_memory_allocated() - live}
    return result | peaks


def boot_tidegate(scorer: Scorer, context_tokens: int, limit_bytes: int | None) -> Callable[[], Result]:
    resting = STOCK.start()
    meter = CudaMeter(torch, limit_bytes and resting + limit_bytes)
    request = BudgetRequest(0, context_tokens=context_tokens)
    logits_bytes = logits_budget(V41_DEFAULT_BYTES, request, context_tokens, meter.read().usable_bytes, True)

    def run(shape: ProbeShape) -> None:
        scorer.step(shape.chunk_tokens, shape.prefix_tokens, logits_bytes)

    measured: list[Measurement] = []
    reach = Reach(context_tokens, 64, 1, can_carve=meter.can_carve)
    bounds = Bounds(CHUNK_TOKENS, 120)
    with rig.LOGITS.filled():
        while shape := next_shape(measured, reach, meter.read().usable_bytes, bounds):
            measured.append(probe.measure(meter, run, shape, measured))
    probed = Probed(tuple(measured), 1, 0)
    budget = agree({0: Offer(meter.read(), 0, KvCost(1, 0, 64), context_tokens, probed)}, request)
    profile = Profile(probed, 64)
    reserve_bytes = budget.ranks[0].sum_of("transient", "allocator_slack")
    sizes = tuple(size for size in budget.chunk_sizes if size <= budget.chunk_tokens)
    schedule = ChunkSchedule(profile, reserve_bytes, sizes, budget.min_chunk_tokens, context_tokens, logits_bytes)
    knobs = schedule.knobs(Allowed(), None)
    (claim,) = claims({0: meter.read()}, 0)

    def prefill() -> Result:
        def step(done: int) -> int:
            chunk = min(chunk_at(knobs, done), context_tokens - done)
            governor.before_prefill(lambda: [Span(done, chunk, context_tokens)])
            scorer.step(chunk, done, knobs.logits_budget_bytes)
            governor.after_prefill()
            return chunk

        resting = STOCK.start()
        live = torch.cuda.memory_allocated()
        governor = Governor(meter, knobs, claim, profile)
        result = timed(scorer, context_tokens, step)
        sample = governor.sample()
        assert not sample.counts.faults
        return result | {"reserved": sample.peak_reserved_bytes - resting, "live": sample.peak_allocated_bytes - live}

    return prefill


def main(repeats: int, lengths: list[int]) -> None:
    scorer = Scorer(max(lengths))
    scorer.step(CHUNK_TOKENS, max(lengths) - CHUNK_TOKENS, 256 << 20)  # compiles the kernels, and runs the self-check
    for length in lengths:
        live_bytes = run_baseline(scorer, STOCK, length)["live"]
        runs = {(b.name, 0.0): functools.partial(run_baseline, scorer, b, length) for b in UNCAPPED}
        runs["Tidegate", 0] = boot_tidegate(scorer, length, None)
        for squeeze in SQUEEZES if length >= 131072 else ():
            capped = Baseline("capped allocator", cap_bytes=int(live_bytes * squeeze))
            runs[capped.name, squeeze] = functools.partial(run_baseline, scorer, capped, length)
            with contextlib.suppress(Refusal):
                runs["Tidegate", squeeze] = boot_tidegate(scorer, length, capped.cap_bytes)
        for _ in range(repeats if length > 131072 else 5 * repeats):
            for (name, squeeze), run in runs.items():
                print(json.dumps({"policy": name, "squeeze": squeeze, "tokens": length, **run()}), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), [int(word) for word in sys.argv[2:]])
