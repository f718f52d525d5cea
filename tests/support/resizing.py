"""A deployment whose KV cache is large enough to show in resident memory, and load for it."""

import contextlib
import itertools
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.support import streams
from tests.support.serve import IN_ENGINE, eventually

CONTEXT_TOKENS, KV_TOKENS = 2000, 16384
TOKEN_BYTES = 16 << 10  # over all ranks, of the Llama with many heads

_CACHE_REPORT = {"sglang": "--enable-cache-report", "vllm": "--enable-prompt-tokens-details"}
_OUTSIDER = """
import sys, time
held, started = [], time.monotonic()
for piece in range(int(sys.argv[1]) >> 24):
    held.append(b"x" * (1 << 24))
    time.sleep(max(0, started + (piece + 1) / 64 - time.monotonic()))
print(flush=True)
sys.stdin.read()
"""


def config(engine, model, folder, **more):
    """Return a config with the adapters for faults."""
    shutil.copy(IN_ENGINE / "growth_faults.py", folder)
    base = streams.config(
        engine, model, folder, engine_args=_CACHE_REPORT[engine], parallel={"tp": 2}, max_context_tokens=CONTEXT_TOKENS
    )
    base["adapters"].append(base["adapters"][0] | {"file": "growth_faults.py"})
    return (
        base | {"memory": {"floor": "1GiB", "kv": f"{KV_TOKENS} tokens"}, "prefill": {"max_chunk_tokens": 512}} | more
    )


def resident_bytes(served):
    return sum(psutil.Process(rank["pid"]).memory_info().rss for rank in served.json("status")["ranks"])


@contextlib.contextmanager
def under_load(served, prompts, count, clients=6):
    """Yields a list that fills with the index of each prompt that has been served, and its tokens."""
    answers, over = [], threading.Event()

    def client(first):
        for index in itertools.takewhile(lambda _: not over.is_set(), itertools.count(first, clients)):
            answers.append((index % len(prompts), served.greedy(prompts[index % len(prompts)], count)))

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(client, first) for first in range(clients)]
        try:
            eventually(lambda: answers or any(future.done() for future in running), 300)
            yield answers
        finally:
            over.set()
        for future in running:
            future.result()


@contextlib.contextmanager
def outsider(size_bytes):
    """Another process takes that much, at 1 GiB a second."""
    command = [sys.executable, "-c", _OUTSIDER, str(size_bytes)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        yield
