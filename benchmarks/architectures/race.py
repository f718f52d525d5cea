"""Time several engines on the same requests, in turn, so that whatever else slows the machine slows them alike."""

import math
import secrets
import statistics
import time
from collections.abc import Mapping

from benchmarks.architectures.contestants import Managed, Result, StockEngine
from tests.support.gpu import MAX_REQUESTS
from tests.support.serve import prompt_of

BATCH_PROMPT_TOKENS, BATCH_OUTPUT_TOKENS = 3000, 32
NOISE = 0.01  # the standard error of a ratio at which the repeats end

Engines = Mapping[str, StockEngine | Managed]


def race(engines: Engines, repeats: int) -> dict[str, Result]:
    """Without `repeats`, only a first long prompt runs. The first batch compiles kernels, and does not count."""
    prompt_tokens = min(engine.prompt_tokens for engine in engines.values())
    long = _heats(engines, repeats, 2 * repeats, 1, prompt_tokens, 1)
    batch = (MAX_REQUESTS, BATCH_PROMPT_TOKENS, BATCH_OUTPUT_TOKENS)  # its times vary more
    batches = _heats(engines, max(5, 3 * repeats), 8 * repeats, *batch) if repeats else []
    return {
        name: {
            "first_s": long[0][name],
            "long_runs_s": [times[name] for times in long[1:]],
            "batch_runs_s": [times[name] for times in batches[1:]],
        }
        for name in engines
    }


def ratio(times_s: list[float], stock_s: list[float]) -> str:
    """The median over the pairs, with the standard error of their mean."""
    ratios = [seconds / stock for seconds, stock in zip(times_s, stock_s, strict=True)]
    error = f" ± {standard_error(ratios):.3f}" if len(ratios) > 1 else ""
    return f"{statistics.median(ratios):.3f}{error}" if ratios else ""


def standard_error(ratios: list[float]) -> float:
    return statistics.stdev(ratios) / math.sqrt(len(ratios)) if len(ratios) > 1 else math.inf


def _heats(engines: Engines, least: int, most: int, *shape: int) -> list[dict[str, float]]:
    """A first one and `least` more, and up to `most` while a ratio to the first engine's times is noisy."""
    heats = [_heat(engines, number, *shape) for number in range(least + 1)]
    first, *others = engines
    while len(heats) <= most and any(
        standard_error([times[name] / times[first] for times in heats[1:]]) > NOISE for name in others
    ):
        heats.append(_heat(engines, len(heats), *shape))
    return heats


def _heat(engines: Engines, number: int, requests: int, prompt_tokens: int, output_tokens: int) -> dict[str, float]:
    """Another engine goes first each time. A batch is one request, so that its prompts arrive in one order."""
    prompts = [prompt_of(prompt_tokens, secrets.token_hex()) for _ in range(requests)]  # no cache has them
    names, times = list(engines), {}
    for name in names[number % len(names) :] + names[: number % len(names)]:
        started = time.perf_counter()
        engines[name].endpoint.complete(prompts, output_tokens, temperature=0.7)
        times[name] = round(time.perf_counter() - started, 4)
        engines[name].look()
    return times
