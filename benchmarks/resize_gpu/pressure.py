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
from benchmarks.resize_gpu.trial import FLOOR_BYTES, Result, Trial
from tests.support.serve import Endpoint, eventually, prompt_of

SPARE_BYTES, PRESSED_S, REQUEST_TIMEOUT_S = 256 * MIB, 4, 15


def under_pressure(trial: Trial) -> Result | None:
    """Only models with long prompts: each turn also presses the others, which then take ever longer to recover."""
    if trial.context_tokens < CONTEXT_TOKENS:
        return None
    trial.resize(trial.boot_tokens)
    eventually(lambda: trial.status().knobs.chunk_tokens >= 0.9 * trial.chunk_tokens)
    with gpu_outsider(trial.python) as outsider:
        outsider("leave", _free_bytes(trial) - trial.status().ranks[0].memory.workspace_bytes)
        trial.leave_to_tuner()
        with sampling(trial.status) as statuses:
            found = _pressed(trial, trial.served, outsider)
            with contextlib.suppress(AssertionError):
                eventually(lambda: trial.status().kv_tokens >= trial.boot_tokens, 40)
                found["back_after_s"] = round(time.monotonic() - trial.freed_at, 1)
    trial.resize(trial.boot_tokens)
    return found | {
        "held_s": sum(status.held for status in statuses) / 10,
        "smallest_chunk_tokens": min(status.knobs.chunk_tokens for status in statuses),
        "smallest_of_cache": round(min(status.kv_tokens for status in statuses) / trial.boot_tokens, 2),
        "restarts": trial.status().restarts,
    }


def stock_under_pressure(trial: Trial) -> Result | None:
    """It may not survive."""
    if trial.context_tokens < CONTEXT_TOKENS:
        return None
    assert trial.stock_booted
    with gpu_outsider(trial.python) as outsider:
        outsider("leave", _free_bytes(trial))
        return _pressed(trial, trial.stock, outsider) | {"out_of_memory": trial.stock.out_of_memory() is not None}


def _free_bytes(trial: Trial) -> int:
    """Each engine starts with the floor, the steps' room and a little more."""
    return FLOOR_BYTES + trial.room_bytes() + SPARE_BYTES


def _pressed(trial: Trial, endpoint: Endpoint, outsider: Callable[[str, int], int]) -> Result:
    """One client sends short prompts. Another sends long ones, once the other process has had a start."""
    requests, over = Counter(served=0, failed=0), threading.Event()
    endpoint.timeout_s, wanted_bytes = REQUEST_TIMEOUT_S, round(trial.boot_tokens * trial.token_bytes / 2)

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
        clients = [pool.submit(client, 200, 0), pool.submit(client, trial.context_tokens - 64, 3)]
        try:
            taken_bytes = outsider("take", wanted_bytes)
            time.sleep(PRESSED_S)
        finally:
            over.set()
        outsider("take", 0)
        trial.freed_at = time.monotonic()
    for own in clients:
        own.result()
    return {"other_process_got_mib": f"{taken_bytes // MIB} of {wanted_bytes // MIB}", **requests}
