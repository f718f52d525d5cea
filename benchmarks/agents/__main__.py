"""Boot each contestant in turn, and measure a long prompt alone, beside others, a saturated batch, and the team."""

import argparse
import dataclasses
from collections.abc import Mapping
from typing import Any

from benchmarks.agents import contestants, team, trials
from benchmarks.agents.contestants import CPU_SETUPS, FLAGS, GPU_SETUPS, STOCK, TIDEGATE
from benchmarks.agents.targets import Figures, targets
from benchmarks.architectures.setups import SETUPS
from benchmarks.harness import publish

CPU_LOAD = team.Load(4, 20, 2.5, 10, 15_000, (1000, 4000), (50, 800), (10, 60))
# A model of a few layers computes a cold prompt in a second, so its team works six times as fast.
FEW_LAYERS_LOAD = team.Load(8, 20, 1.6, 10, prefix_tokens=(5000, 20_000))
STREAM_TOKENS = {"cuda": 60_000, "cpu": 12_000}
BATCH_REQUESTS = {"cuda": 256, "cpu": 16}


def load_of(setup: str) -> team.Load:
    if setup in CPU_SETUPS:
        return CPU_LOAD
    return FEW_LAYERS_LOAD if setup in SETUPS else team.Load()


def measure(config: dict[str, Any], contestant: str, load: team.Load, seed: int) -> Figures:
    device = config.get("device", "cuda")
    with contestants.booted(config, contestant) as endpoint:
        if contestant not in (STOCK, TIDEGATE):  # flags are compared only in the team, and a GPU's time is dear
            return team.run(endpoint, load, seed)
        figures = trials.alone(endpoint, load.cold_tokens)
        figures |= trials.saturated(endpoint, BATCH_REQUESTS[device])
        figures |= trials.beside(endpoint, load.cold_tokens, STREAM_TOKENS[device])
        return figures | team.run(endpoint, load, seed)


def table(results: Mapping[str, Figures]) -> str:
    lines = [f"| | {' | '.join(results)} |", "|---" * (len(results) + 1) + "|"]
    for name in max(results.values(), key=len):
        cells = (f"{figures[name]:.3g}" if name in figures else "" for figures in results.values())
        lines.append(f"| {name} | {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--setups", nargs="+", choices=(*GPU_SETUPS, *CPU_SETUPS), help="by default all of the device")
    parser.add_argument("--contestants", nargs="+", help=f"by default {STOCK}, each set of flags, and {TIDEGATE}")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--agents", type=int)
    parser.add_argument("--seconds", type=float, help="for how long the team works")
    arguments = parser.parse_args()
    changes = {name: value for name in ("agents", "seconds") if (value := getattr(arguments, name))}
    for setup in arguments.setups or (CPU_SETUPS if arguments.device == "cpu" else GPU_SETUPS):
        config, load, results = contestants.config_of(setup), dataclasses.replace(load_of(setup), **changes), {}
        for contestant in arguments.contestants or (STOCK, *FLAGS[config["engine"]], TIDEGATE):
            results[contestant] = measure(config, contestant, load, arguments.seed)
            record = {"seed": arguments.seed, "load": dataclasses.asdict(load), "results": results}
            publish(f"agents-{setup}", record, quiet=True)
        judged = targets(config["engine"], results) if TIDEGATE in results else []
        print(f"\n{setup}\n\n{table(results)}\n", *judged, sep="\n", flush=True)


if __name__ == "__main__":
    main()
