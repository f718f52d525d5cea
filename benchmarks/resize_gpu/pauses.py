"""How long decoding stops while the cache goes to an eighth and back, and what the driver gets."""

import contextlib
import itertools
import json
import statistics
import threading
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from benchmarks.harness import MIB
from benchmarks.resize_gpu.pair import Pair, Result
from tests.support.gpu import ask_gpu
from tests.support.serve import Served, eventually, prompt_of

SHRINKS = 3
STREAM_TOKENS = {"sglang": 8000, "vllm": 2000}  # on vLLM, a shrink may wait for its end
MOST_FILLED_TOKENS = 2_000_000  # more would take minutes


def empty_cache(pair: Pair) -> list[Result]:
    return [_down_and_up(pair) for _ in range(SHRINKS)]


def full_cache(pair: Pair) -> list[Result] | None:
    """Full of cached prefixes: seven eighths of them are dropped, and the warmest are moved."""
    if pair.boot_tokens > MOST_FILLED_TOKENS:
        return None
    pair.resize(pair.boot_tokens)
    pauses = []
    for number in range(SHRINKS):
        pair.fill(pair.boot_tokens, f"full {number}")
        pauses.append(_down_and_up(pair))
    return pauses


def _down_and_up(pair: Pair) -> Result:
    pauses = {}
    pair.served.complete(prompt_of(16, "warm"), 8)
    for way, tokens in (("shrink", max(pair.least_tokens, pair.boot_tokens // 8)), ("grow", pair.boot_tokens)):
        with _token_gaps(pair.served, STREAM_TOKENS[pair.status().engine]) as gaps_s:
            used_mib, returned_bytes = int(ask_gpu("memory.used")), pair.status().kv_cache.returned_bytes
            calm = len(gaps_s)
            pair.resize(tokens)
            time.sleep(0.2)
        pauses[way] = {
            "longest_gap_ms": round(max(gaps_s[calm:]) * 1000),
            "usual_gap_ms": round(statistics.median(gaps_s[:calm]) * 1000, 1),
            "given_up_mib": (pair.status().kv_cache.returned_bytes - returned_bytes) // MIB,
            "driver_got_mib": used_mib - int(ask_gpu("memory.used")),
        }
    return pauses


@contextlib.contextmanager
def _token_gaps(served: Served, most_tokens: int) -> Iterator[list[float]]:
    """The times between the events of a stream, from its tenth on."""
    gaps_s, over = list[float](), threading.Event()
    body = {"model": served.model, "prompt": [3, 4], "max_tokens": most_tokens, "ignore_eos": True, "stream": True}
    request = urllib.request.Request(f"http://{served.listen}/v1/completions", json.dumps(body).encode())
    request.add_header("Content-Type", "application/json")

    def read() -> None:
        with urllib.request.urlopen(request, timeout=60) as answer:
            times = (time.perf_counter() for line in answer if line.startswith(b"data:"))
            for before, now in itertools.takewhile(lambda _: not over.is_set(), itertools.pairwise(times)):
                gaps_s.append(now - before)

    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(read)
        try:
            eventually(lambda: len(gaps_s) > 10 or reading.done())
            yield gaps_s
        finally:
            over.set()
        reading.result()
