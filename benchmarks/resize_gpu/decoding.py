"""A full batch's decoding time over stock's, on a cache that has shrunk and grown."""

import os
import statistics

import psutil

from benchmarks.architectures.race import ratio
from benchmarks.resize_gpu.pair import Heat, Pair, Result, seconds
from tests.support.gpu import MAX_REQUESTS
from tests.support.serve import Endpoint, prompt_of

PAIRS, START_TOKENS, DECODED_TOKENS = 16, 2, 128
_LOOPS = ("sglang::sched", "VLLM::Worker", "VLLM::EngineCor")  # how the names of their processes start


def decode(pair: Pair) -> None:
    """Small models are as fast as the cores that run their steps, so both engines of a pair get the same ones."""
    cores, stock = sorted(os.sched_getaffinity(0)), psutil.Process(pair.stock.process.handle.session)
    processes = (*pair.served.processes(), *stock.children(recursive=True))
    loops = [
        (process, kind) for process in processes for kind, name in enumerate(_LOOPS) if process.name().startswith(name)
    ]
    for _ in range(PAIRS + (not pair.heats)):  # the first does not count
        number = len(pair.heats)
        for process, kind in loops:
            process.cpu_affinity([cores[(number + 3 * kind) % len(cores)]])
        heats = {engine: _heat(engine, number) for engine in (pair.served, pair.stock)[:: (-1) ** number]}
        pair.heats.append((heats[pair.served], heats[pair.stock]))
    for process, _ in loops:
        process.cpu_affinity(cores)


def decoding(pair: Pair) -> Result:
    managed, stock = zip(*pair.heats[1:], strict=True)
    return {
        "steps": ratio(*([heat.whole_s - heat.start_s for heat in heats] for heats in (managed, stock))),
        "whole_requests": ratio(*([heat.whole_s for heat in heats] for heats in (managed, stock))),
        "start_ms": [round(1000 * statistics.median(heat.start_s for heat in heats), 1) for heats in (managed, stock)],
        "pairs": len(managed),
    }


def _heat(engine: Endpoint, number: int) -> Heat:
    def batch_s(output_tokens: int) -> float:
        prompts = [prompt_of(16, f"{number} {output_tokens} {n}") for n in range(MAX_REQUESTS)]
        return seconds(engine, prompts, output_tokens)

    return Heat(batch_s(START_TOKENS), batch_s(START_TOKENS + DECODED_TOKENS))
