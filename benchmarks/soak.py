"""Long and short prompts for ten minutes, while another process takes and gives back memory around the floor."""

import argparse
import random
import statistics
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException

from benchmarks.harness import GIB, MIB, device_config, new_folder, publish
from tests.support.serve import Served, prompt_of

_TAKE = {"cpu": "b'x' * size", "cuda": "__import__('torch').empty(size, dtype=bool, device='cuda')"}
_OUTSIDER = """
import sys
for line in sys.stdin:
    held = None
    if "torch" in sys.modules:
        sys.modules["torch"].cuda.empty_cache()
    size = int(line)
    held = {take}
"""
CLIENTS = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=_TAKE, default="cuda")
    parser.add_argument("--minutes", type=float, default=10)
    options = parser.parse_args()
    config = device_config("sglang", options.device, "--attention-backend=torch_native")
    rng = random.Random(0)
    config |= {"max_context_tokens": 65536 if options.device == "cuda" else 8192, "memory": {"kv": "256k tokens"}}
    outcomes: list[bool] = []
    over = threading.Event()

    def client(number: int) -> None:
        """Send requests. The first client sends long prompts, often on a prefix that it has sent before."""
        rng = random.Random(number)
        longest = config["max_context_tokens"] - 32
        while not over.is_set():
            prompt = prompt_of(rng.randint(2, 600 if number else longest), rng.choice([0, 1, rng.random()]))
            try:
                outcomes.append(served.complete(prompt, 8)["usage"]["completion_tokens"] == 8)
            except (OSError, HTTPException):
                outcomes.append(False)
            time.sleep(rng.random() / 2)

    outsider = [
        sys.executable if options.device == "cpu" else config["python"],
        "-c",
        _OUTSIDER.format(take=_TAKE[options.device]),
    ]
    with (
        Served(new_folder("soak"), config) as served,
        subprocess.Popen(outsider, stdin=subprocess.PIPE, text=True) as other,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        print(1, file=other.stdin, flush=True)
        served.ready().set(f"floor_bytes={int(served.metric('tidegate_memory_available_bytes')[0]) - 2 * GIB}")
        clients = [pool.submit(client, number) for number in range(CLIENTS)]
        reserved = []
        held = 0
        seconds = round(options.minutes * 60)
        for second in range(seconds):
            if second % 15 == 0:
                print(rng.choice([1, 1, GIB, 3 * GIB // 2, 3 * GIB]), file=other.stdin, flush=True)
            reserved.append(served.metric("tidegate_memory_reserved_bytes")[0] / MIB)
            held += served.metric("tidegate_prefill_held")[0]
            time.sleep(1)
        print(1, file=other.stdin, flush=True)
        over.set()
        for finished in clients:
            finished.result()
        fifths = [reserved[seconds * n // 5 : seconds * (n + 1) // 5] for n in range(5)]
        result = {
            "requests": len(outcomes),
            "failed": outcomes.count(False),
            "seconds_held": held,
            "tuner_moves": len(served.moves()),
            "faults": served.metric("tidegate_governor_faults_total")[0],
            "reserved_mib_by_fifth": {
                f.__name__: [round(f(part)) for part in fifths] for f in (min, statistics.median, max)
            },
        }
    publish(f"soak-{options.device}", result)


if __name__ == "__main__":
    main()
