"""How long a boot takes with nothing set, and how large its KV cache is: stock, Tidegate's first boot and a later one.

One engine runs at a time. On a GPU the model is the whole 8B Llama. On a CPU, where stock SGLang does not run, vLLM
serves the tests' tiny one. Its cache is stated there, since stock would take most of the host.
"""

import argparse
import re
import statistics
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.architectures import models
from benchmarks.architectures.setups import DENSE, Setup
from benchmarks.harness import GIB, device_config, new_folder, publish
from benchmarks.stock import Stock
from tests.support.serve import Served, prompt_of

MOST_TIMES_STOCK = {"first": 1.3, "later": 1.1}
PROMPT = prompt_of(64, "boot")
CPU_CACHE_BYTES = GIB // 4
_STOCK_CACHE = re.compile(r"(?:KV cache size: |max_total_num_tokens=)(\d[\d,]*)")


class Boot(NamedTuple):
    seconds: float  # from the start of the command to its first answer
    kv_tokens: int
    floor_tokens: int = 0  # what the floor would hold
    phases_s: dict[str, float] | None = None


def config_for(engine: str, device: str) -> dict[str, Any]:
    if device == "cpu":
        return device_config(engine, device)
    return Setup(engine, models.llama_8b, DENSE[engine].args, context_tokens=None, max_requests=None).config()


def boot_stock(config: dict[str, Any]) -> Boot:
    cache_args = [f"--kv-cache-memory-bytes={CPU_CACHE_BYTES}"] if config.get("device") == "cpu" else []
    started = time.monotonic()
    with Stock(new_folder("boot-stock"), config, *cache_args) as stock:
        assert stock.boots(), "\n".join(stock.process.output()[-30:])
        stock.complete(PROMPT)
        seconds = time.monotonic() - started
        sizes = _STOCK_CACHE.findall("\n".join(stock.process.output()))
    return Boot(round(seconds, 1), int(sizes[-1].replace(",", "")))


def boot_tidegate(config: dict[str, Any], state_folder: Path, has_profile: bool) -> Boot:
    started = time.monotonic()
    with Served(new_folder("boot-tidegate"), config | {"state_dir": str(state_folder)}) as served:
        served.ready().complete(PROMPT)
        seconds = time.monotonic() - started
        status, (rank,) = served.json("status"), served.json("budget")["ranks"]
        used_profile = "checking the stored profile" in served.output and "measures anew" not in served.output
    assert used_profile == has_profile, f"see {served.folder}/serve.log"
    floor_bytes = next(item["bytes"] for item in rank["items"] if item["name"] == "floor")
    phases_s = {phase["name"]: round(phase["seconds"], 1) for phase in status["boot_phases"]}
    floor_tokens = floor_bytes * rank["offered_tokens"] // rank["offered_bytes"]
    return Boot(round(seconds, 1), status["kv_tokens"], floor_tokens, phases_s)


def one_round(config: dict[str, Any], stock_first: bool) -> dict[str, Boot]:
    """Tidegate starts from an empty state folder. The rounds differ in who goes first, since a host's speed drifts."""
    managed = config | {"memory": {"kv": CPU_CACHE_BYTES}} if config.get("device") == "cpu" else config
    boots = {"stock": boot_stock(config)} if stock_first else {}
    state_folder = new_folder("boot-state")
    boots["first"] = boot_tidegate(managed, state_folder, has_profile=False)
    boots["later"] = boot_tidegate(managed, state_folder, has_profile=True)
    if not stock_first:
        boots["stock"] = boot_stock(config)
    return boots


def summary(rounds: list[dict[str, Boot]]) -> dict[str, Any]:
    """Give the medians of the rounds' ratios, and name the targets that they miss."""
    result: dict[str, Any] = {"missed": []}
    for way, most in MOST_TIMES_STOCK.items():
        pairs = [(boots[way], boots["stock"]) for boots in rounds]
        time_ratio = statistics.median(boot.seconds / stock.seconds for boot, stock in pairs)
        cache_ratio = statistics.median(boot.kv_tokens / stock.kv_tokens for boot, stock in pairs)
        result[way] = {"time_over_stock": round(time_ratio, 2), "cache_over_stock": round(cache_ratio, 3)}
        if time_ratio > most:
            result["missed"].append(f"the {way} boot takes more than {most} times stock's time")
        if any(boot.kv_tokens + boot.floor_tokens < stock.kv_tokens for boot, stock in pairs):
            result["missed"].append(f"the {way} boot's cache is smaller than stock's less the floor")
    return result | {"rounds": [{way: boot._asdict() for way, boot in boots.items()} for boots in rounds]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=DENSE)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--rounds", type=int, default=2, help="of three boots each")
    parser.add_argument("--compiled", action="store_true", help="leave out the first round, which only compiles")
    options = parser.parse_args()
    results = {}
    engines = options.only or list(DENSE)
    for engine in ["vllm"] if options.device == "cpu" else engines:
        config, rounds = config_for(engine, options.device), []
        if not options.compiled:
            one_round(config, stock_first=True)
        for number in range(options.rounds):
            rounds.append(one_round(config, stock_first=number % 2 == 0))
            results[engine] = summary(rounds)
            publish("boot", results, quiet=True)
    publish("boot", results)
    if options.device == "cuda":  # the targets are for a GPU
        sys.exit(any(result["missed"] for result in results.values()))


if __name__ == "__main__":
    main()
