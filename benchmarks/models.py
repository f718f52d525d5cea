"""Two models on one device: how large each cache gets under alternating load, and how long a swap takes against stock.

The model is that of `benchmarks.boot`, twice. The second gets a copy of the first one's profile, as if it had booted
before. On a CPU a raised floor stands for a small memory, so other work on the host disturbs the figures.
"""

import argparse
import itertools
import json
import shutil
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil

from benchmarks import boot
from benchmarks.harness import GIB, MIB, RUNS, new_folder, publish
from benchmarks.stock import Stock
from tests.support.gpu import ask_gpu
from tests.support.serve import BOOT_TIMEOUT_S, eventually, prompt_of
from tests.support.served_models import ServedModels
from tidegate.adapters.memory.governor import IDLE_S
from tidegate.controller.replica.turn import SLEEPS, STANDS_BY

LEAST_TIMES_EVEN = 1.6
MOST_TIMES_STOCK = 0.5
CLIENTS = 4
PHASE_S = {"cuda": 30, "cpu": 180}  # a phase ends sooner once the cache has grown
# An idle cache keeps one context, so that must be a small part of the memory.
CONTEXT_TOKENS = {"cuda": 16384, "cpu": 2048}
CPU_SHARED_BYTES = 7 * GIB  # for Ray, two engines and their caches

Config = dict[str, Any]


def two_models(name: str, config: Config, first_start: str) -> ServedModels:
    models = [{"name": "a", "model": config["model"], "start": first_start}]
    models.append({"name": "b", "model": config["model"], "start": "on_demand"})
    defaults = {key: value for key, value in config.items() if key != "model"}
    return ServedModels(new_folder(name), defaults | {"standby": True, "models": models})


def boot_first(served: ServedModels) -> None:
    served.ready()["a"].complete(boot.PROMPT)
    state = served.folder / "state/models"
    if (state / "model-a/profiles").exists():
        shutil.copytree(state / "model-a/profiles", state / "model-b/profiles")


def alternating_load(config: Config, device: str, phases: int = 2) -> dict[str, Any]:
    """Each model in turn gets prompts that never repeat. A request that fails ends the trial."""
    config = config | {"max_context_tokens": CONTEXT_TOKENS[device]}
    if device == "cpu":
        memory = psutil.virtual_memory()
        bounds = {"floor": memory.available - CPU_SHARED_BYTES, "limit": 2 * memory.total}
        config["memory"] = config.get("memory", {}) | bounds
    seeds, results = itertools.count(), []
    with two_models("models-sharing", config, "always") as served, ThreadPoolExecutor(CLIENTS) as pool:
        boot_first(served)
        served["b"].complete(boot.PROMPT)

        def sizes() -> dict[str, int]:
            return {name: model["replicas"][0]["kv_tokens"] for name, model in served.models().items()}

        for name in itertools.islice(itertools.cycle("ab"), phases):
            started, even_tokens, requests = time.monotonic(), sum(sizes().values()) / 2, 0
            while (now := sizes())[name] < LEAST_TIMES_EVEN * even_tokens and time.monotonic() < started + PHASE_S[
                device
            ]:
                prompts = [prompt_of(CONTEXT_TOKENS[device] - 64, next(seeds)) for _ in range(CLIENTS)]
                requests += len(list(pool.map(served[name].complete, prompts)))
            figures = {"times_even": round(now[name] / even_tokens, 2), "after_s": round(time.monotonic() - started, 1)}
            results.append({"busy": name, **figures, "kv_tokens": now, "requests": requests})
        status = served.json("status")
    is_met = min(result["times_even"] for result in results) >= LEAST_TIMES_EVEN and not status["restarts"]
    failed_requests = status["gateway"]["failed_requests"] + status["gateway"]["engine_errors"]
    return {"is_met": is_met and not failed_requests, "failed_requests": failed_requests, "phases": results}


def too_large_for_two(config: Config, device: str) -> Config:
    """Pin a cache of which two do not fit. A CPU's takes its pages only as it fills."""
    memory_bytes = psutil.virtual_memory().available if device == "cpu" else int(ask_gpu("memory.total")) * MIB
    return config | {"memory": config.get("memory", {}) | {"kv": memory_bytes // 2}}


def swaps(config: Config, device: str, count: int) -> list[dict[str, Any]]:
    """Time a request for the model that is stopped, while the other is idle. At first, that one has never run."""
    results = []
    with two_models("models-swap", too_large_for_two(config, device), "on_demand") as served:
        boot_first(served)
        for name, other in itertools.islice(itertools.cycle(["ba", "ab"]), count):
            time.sleep(IDLE_S)
            eventually(_stands_by(served, name), BOOT_TIMEOUT_S, every_s=1)
            started = time.monotonic()
            served[name].complete(boot.PROMPT)
            seconds = round(time.monotonic() - started, 1)
            assert served.states()[other] == "idle", f"both fit; see {served.folder}/serve.log"
            phases_s = {phase["name"]: round(phase["seconds"], 1) for phase in served.status_of(name)["boot_phases"]}
            results.append({"seconds": seconds, "phases_s": phases_s})
    return results


def stock_swap(config: Config, engine: str, device: str) -> dict[str, Any]:
    """A boot that `benchmarks.boot` has timed here is not timed again. The stop is then left out, in stock's favour."""
    if device == "cuda" and (path := RUNS / "boot.json").exists() and engine in (timed := json.loads(path.read_text())):
        return {"seconds": min(boots["stock"]["seconds"] for boots in timed[engine]["rounds"]), "stop_s": None}
    cache_args = [f"--kv-cache-memory-bytes={boot.CPU_CACHE_BYTES}"] if device == "cpu" else []
    started = time.monotonic()
    with Stock(new_folder("models-stock"), config, *cache_args) as stock:
        assert stock.boots(), "\n".join(stock.process.output()[-30:])
        stock.complete(boot.PROMPT)
        answered = time.monotonic()
        stock.process.terminate()
        eventually(stock.process.ending)
        ended = time.monotonic()
    return {"seconds": round(ended - started, 1), "stop_s": round(ended - answered, 1)}


def swap_against_stock(config: Config, engine: str, device: str, count: int) -> dict[str, Any]:
    ours, stock = swaps(config, device, count), stock_swap(config, engine, device)
    first, *later = (round(swap["seconds"] / stock["seconds"], 2) for swap in ours)
    ratios = {"first_over_stock": first, "later_over_stock": max(later)}
    return {"is_met": max(later) <= MOST_TIMES_STOCK, **ratios, "swaps": ours, "stock": stock}


def _stands_by(served: ServedModels, name: str) -> Callable[[], bool]:
    return lambda: served.models()[name]["detail"] in (STANDS_BY, SLEEPS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("sharing", "swap"))
    parser.add_argument("--engine", choices=("vllm", "sglang"), default="vllm")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--swaps", type=int, default=2, help="after the first")
    options = parser.parse_args()
    engine = "vllm" if options.device == "cpu" else options.engine  # stock SGLang does not run on a CPU
    config, results = boot.config_for(engine, options.device), {}
    if options.only != "sharing":
        results["swap"] = swap_against_stock(config, engine, options.device, 1 + options.swaps)
        publish("models", {"engine": engine, **results})
    if options.only != "swap":
        results["sharing"] = alternating_load(config, options.device)
        publish("models", {"engine": engine, **results})
    if options.device == "cuda":  # the targets are for a GPU
        sys.exit(not all(result["is_met"] for result in results.values()))


if __name__ == "__main__":
    main()
