"""What part of a decode step's GPU time the check for NaN takes, by CUDA events, on the whole 8B Llama."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.architectures.setups import DENSE
from benchmarks.boot import config_for
from benchmarks.harness import new_folder, publish
from tests.support.serve import Served, prompt_of

BATCHES = (1, 32, 256)
OUTPUT_TOKENS = 350  # they outlast the start and the timed steps
START_S = 0.8  # until all requests of a batch decode


def with_timing(config: dict[str, Any], times_path: Path) -> dict[str, Any]:
    return config | {"env": config["env"] | {"NAN_CHECK_TIMES": str(times_path)}}


def measure(served: Served, times_path: Path) -> dict[int, dict[str, float]]:
    results = {}
    with ThreadPoolExecutor(1) as pool:
        for requests in BATCHES:
            batch = pool.submit(served.complete, [prompt_of(8, seed) for seed in range(requests)], OUTPUT_TOKENS)
            time.sleep(START_S)
            times_path.write_text("")
            batch.result()
            times = json.loads(times_path.read_text())
            results[requests] = times | {"share": times["check_ms"] / times["step_ms"]}
    return results


def main() -> None:
    results = {}
    for engine in DENSE:
        folder = new_folder("nan-check")
        with Served(folder, with_timing(config_for(engine, "cuda"), folder / "times")) as served:
            results[engine] = measure(served.ready(), folder / "times")
    publish("nan-check", results)


if __name__ == "__main__":
    main()
