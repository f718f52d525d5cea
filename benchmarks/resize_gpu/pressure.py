"""On a card that is really full, another process takes half of what the cache holds while requests run."""

import contextlib
import itertools
import secrets
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException

from benchmarks.architectures.setups import CONTEXT_TOKENS
from benchmarks.harness import MIB, gpu_outsider, sampling
from benchmarks.resize_gpu.pair import FLOOR_BYTES, Pair, Result
from tests.support.serve import Endpoint, eventually, prompt_of

SPARE_BYTES, PRESSED_S, REQUEST_TIMEOUT_S = 256 * MIB, 4, 15


def under_pressure(pair: Pair) -> Result | None:
    """Only models with long prompts: each turn also presses the others, which then take ever longer to recover."""
    if pair.context_tokens < CONTEXT_TOKENS:
        return None
    pair.resize(pair.boot_tokens)
    eventually(lambda: pair.status().knobs.chunk_tokens >= 0.9 * pair.chunk_tokens)
    with gpu_outsider(pair.python) as outsider:
        outsider("leave", _free_bytes(pair) - pair.status().ranks[0].memory.workspace_bytes)
        pair.leave_to_tuner()
        with sampling(pair.status) as statuses:
            figures = _pressed(pair, pair.served, outsider)
            with contextlib.suppress(AssertionError):
                eventually(lambda: pair.status().kv_tokens >= pair.boot_tokens, 40)
                figures["back_after_s"] = round(time.monotonic() - pair.freed_at, 1)
    pair.resize(pair.boot_tokens)
    return figures | {
        "held_s": sum(status.held for status in statuses) / 10,
        "smallest_chunk_tokens": min(status.knobs.chunk_tokens for status in statuses),
        "smallest_of_cache": round(min(status.kv_tokens for status in statuses) / pair.boot_tokens, 2),
        "restarts": pair.status().restarts,
    }


def stock_under_pressure(pair: Pair) -> Result | None:
    """It may not survive."""
    if pair.context_tokens < CONTEXT_TOKENS:
        return None
    assert pair.stock_booted
    with gpu_outsider(pair.python) as outsider:
        outsider("leave", _free_bytes(pair))
        return _pressed(pair, pair.stock, outsider) | {"out_of_memory": pair.stock.out_of_memory() is not None}


def _free_bytes(pair: Pair) -> int:
    """Each engine starts with the floor, the step reserve and a little more."""
    return FLOOR_BYTES + pair.reserve_bytes() + SPARE_BYTES


def _pressed(pair: Pair, endpoint: Endpoint, outsider: Callable[[str, int], int]) -> Result:
    """One client sends short prompts. Another sends long ones, once the other process has had a start."""
    requests, over = Counter(served=0, failed=0), threading.Event()
    endpoint.timeout_s, wanted_bytes = REQUEST_TIMEOUT_S, round(pair.boot_tokens * pair.token_bytes / 2)

    def client(prompt_tokens: int, after_s: float) -> None:
        for wait_s in itertools.chain([after_s], itertools.repeat(0.05)):
            if over.wait(wait_s):
                return
            try:
                endpoint.complete(prompt_of(prompt_tokens, secrets.token_hex()), 32)
            except (OSError, HTTPException):
                requests["failed"] += 1
            else:
                requests["served"] += 1

    with ThreadPoolExecutor(2) as pool:
        clients = [pool.submit(client, 200, 0), pool.submit(client, pair.context_tokens - 64, 3)]
        try:
            taken_bytes = outsider("take", wanted_bytes)
            time.sleep(PRESSED_S)
        finally:
            over.set()
        outsider("take", 0)
        pair.freed_at = time.monotonic()
    for running in clients:
        running.result()
    return {"other_process_got_mib": f"{taken_bytes // MIB} of {wanted_bytes // MIB}", **requests}
