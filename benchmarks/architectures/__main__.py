"""Stock, stock with expandable_segments and Tidegate on real architectures, at the same KV size.

The engines of a round boot together, and stock stays up through all rounds. Later limits come from the first's peaks.

Tidegate runs unlimited, limited to the peak of expandable_segments plus a floor of 1 GiB, and with half of what the
tensors take above rest. Times are medians of 1 or 2 prompts and 5 to 8 batches. With random weights, even a wrong cache
gives stock's tokens. So outputs are compared by logprobs, beside a control that shares only the prompt's end.
"""

import argparse
import collections
import contextlib
import statistics
import traceback
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.architectures import models
from benchmarks.architectures.contestants import FLOOR_BYTES, Result, output, stock, tidegate
from benchmarks.architectures.race import race, ratio
from benchmarks.architectures.setups import SETUPS
from benchmarks.harness import MIB, publish

Boots = dict[str, contextlib.AbstractContextManager[Any]]  # by contestant
Engines = dict[str, Any]


class Contest:
    def __init__(self, names: list[str], repeats: int) -> None:
        self._repeats = repeats
        self._stock: Engines = {}  # by setup
        self.results: dict[str, dict[str, Result]] = {name: {} for name in names}
        for name in names:  # writes the models before several boots want them
            SETUPS[name].config()

    def run(self) -> None:
        with contextlib.ExitStack() as self._to_the_end:
            self._round(self._unlimited, self._measure_unlimited)
            self._round(self._limited, self._measure_limited)

    def run_under(self, limit_bytes: int) -> None:
        """Race stock only against Tidegate under that limit, which takes two boots for a model in place of five."""

        def boots(name: str) -> Boots:
            return {
                "stock": stock(f"{name}-stock", SETUPS[name], False),
                "limited": tidegate(f"{name}-limited", SETUPS[name], limit_bytes),
            }

        def limited(name: str, engines: Engines) -> None:
            self._race(name, engines, self._repeats)

        with contextlib.ExitStack() as self._to_the_end:
            self._round(boots, limited)

    def _unlimited(self, name: str) -> Boots:
        return {
            "stock": stock(f"{name}-stock", SETUPS[name], False),
            "expandable": stock(f"{name}-expandable", SETUPS[name], True),
            "unlimited": tidegate(f"{name}-unlimited", SETUPS[name], None),
        }

    def _measure_unlimited(self, name: str, engines: Engines) -> None:
        results, expandable = self.results[name], engines.pop("expandable")
        results["expandable"] = race({"expandable": expandable}, 1)["expandable"] | expandable.findings()
        results["expandable"]["output"] = output(expandable)
        expandable.findings()
        self._race(name, engines, self._repeats)
        results["stock"] |= {f"{seed}_output": output(self._stock[name], seed) for seed in ("same", "other")}
        self._stock[name].findings()

    def _limited(self, name: str) -> Boots:
        limit_bytes = self.results[name]["expandable"]["peak_mib"] * MIB + FLOOR_BYTES
        return {
            "limited": tidegate(f"{name}-limited", SETUPS[name], limit_bytes),
            "halved": tidegate(f"{name}-halved", SETUPS[name], self._halved_bytes(name) + FLOOR_BYTES),
        }

    def _measure_limited(self, name: str, engines: Engines) -> None:
        halved = {"halved": engines.pop("halved")} if "halved" in engines else {}
        self._race(name, engines, self._repeats)
        if limited := engines.get("limited"):
            results = self.results[name]["limited"]
            results["output"] = limited.output_with_a_chunk_change(statistics.median(results["long_runs_s"]) * 0.7)
            if SETUPS[name].architecture is models.deepseek_v4_1:
                results["streamed"] = limited.streamed_output()
        self._race(name, halved, 0)
        self.results[name]["stock"]["serves_halved"] = self._stock[name].serves_within(self._halved_bytes(name))

    def _halved_bytes(self, name: str) -> int:
        """What is held at rest, and half of what stock's tensors take beyond that."""
        results = self.results[name]["expandable"]
        return int(results["rest_mib"] + results["live_mib"] // 2) * MIB

    def _race(self, name: str, engines: Engines, repeats: int) -> None:
        times = race({"stock": self._stock[name], **engines}, repeats)
        self.results[name].setdefault("stock", times["stock"] | self._stock[name].findings())
        for contestant, engine in engines.items():
            self.results[name][contestant] = times[contestant] | engine.findings() | {"stock": times["stock"]}

    def _round(self, boots: Callable[[str], Boots], measure: Callable[[str, Engines], None]) -> None:
        with self._booted(boots) as booted:
            for name, engines in booted.items():
                with self._noting_failure(name, measure.__name__.removeprefix("_measure_") + " round"):
                    measure(name, engines)
                publish("architectures", self.results, quiet=True)

    @contextlib.contextmanager
    def _booted(self, boots: Callable[[str], Boots]) -> Iterator[dict[str, Engines]]:
        names = [name for name, results in self.results.items() if not results or "expandable" in results]
        wanted = {(name, contestant): boot for name in names for contestant, boot in boots(name).items()}
        stacks = {key: contextlib.ExitStack() for key in wanted if key[1] != "stock"}
        with contextlib.ExitStack() as everything, ThreadPoolExecutor(len(wanted) + 1) as pool:
            for stack in stacks.values():
                everything.push(stack)
            booting = {key: pool.submit(stacks.get(key, self._to_the_end).enter_context, wanted[key]) for key in wanted}
            booted: dict[str, Engines] = {name: {} for name in names}
            for (name, contestant), boot in booting.items():
                with self._noting_failure(name, contestant):
                    engines, key = (self._stock, name) if contestant == "stock" else (booted[name], contestant)
                    engines[key] = boot.result()
            yield booted
            list(pool.map(contextlib.ExitStack.close, stacks.values()))

    @contextlib.contextmanager
    def _noting_failure(self, name: str, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the others' figures still count
            traceback.print_exc(limit=-1)
            self.results[name][f"{what}, failed"] = {"failed": repr(error)[-300:]}


def distance(ours: Result | None, theirs: Result | None) -> str:
    """The largest difference among the first token's top logprobs, and how many of those tokens the two share."""
    if not (ours and theirs):
        return ""
    same = "same text" if ours["text"] == theirs["text"] else "other text"
    if not (shared := (ours["logprobs"] or {}).keys() & (theirs["logprobs"] or {}).keys()):
        return same
    most = max(abs(ours["logprobs"][token] - theirs["logprobs"][token]) for token in shared)
    return f"{same}, {len(shared)} shared, off by {most:.1e}"


def times(result: Result) -> list[str]:
    """Over stock's beside it, and a first prompt's over stock's later ones. In seconds, if it was timed alone."""
    kinds = ("long_runs_s", "batch_runs_s")
    if (beside := result.get("stock")) is None:
        medians_s = (statistics.median(result[kind]) for kind in kinds)
        return [f"{seconds:.2f} s" for seconds in (result["first_s"], *medians_s)]
    first = result["first_s"] / statistics.median(beside["long_runs_s"] or [beside["first_s"]])
    return [f"{first:.2f}", *(ratio(result[kind], beside[kind]) for kind in kinds)]


def compilations(result: Result, stock_result: Result) -> str:
    """Give the compilations after the boot, and name those that are more than stock's of the same kernel."""
    if "compilations" not in result:
        return ""
    counts = collections.Counter(result["compilations"])
    beyond_stock = counts - collections.Counter(stock_result.get("compilations", {}))
    kernels = ", ".join(f"{count} of {kernel}" for kernel, count in beyond_stock.items())
    return f"{counts.total()}, beyond stock: {kernels or 'none'}"


def table(results: Mapping[str, Mapping[str, Result]]) -> Iterator[str]:
    headings = ["First prompt", "Later prompts", "Batch", "Peak, MiB", "Above rest, over live", "Compilations"]
    yield f"| | | {' | '.join(headings)} | Output beside stock's |"
    yield "|---" * 9 + "|"
    for name, contestants in results.items():
        stock_result = contestants.get("stock", {})
        same, other = (stock_result.get(f"{seed}_output") for seed in ("same", "other"))
        for contestant, result in contestants.items():
            if "failed" in result:
                yield f"| {name} | {contestant} | {result['failed']} |"
                continue
            above = (result["peak_mib"] - result["rest_mib"]) / result["live_mib"]
            compared = distance(result.get("other_output") or result.get("output"), same)
            if streamed := result.get("streamed"):
                compared += f"; with {streamed['selections']} selections streamed: {distance(streamed, other)}"
            memory = (f"{result['peak_mib']:,}", f"{above:.2f}")
            cells = (name, contestant, *times(result), *memory, compilations(result, stock_result), compared)
            yield f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=SETUPS, help="together they need more than one H200")
    parser.add_argument("--repeats", type=int, default=3, help="long prompts, and more if their times are noisy")
    parser.add_argument("--limit-mib", type=int, help="run only stock, and Tidegate under this limit")
    options = parser.parse_args()
    contest = Contest(options.only or list(SETUPS), options.repeats)
    if options.limit_mib:
        contest.run_under(options.limit_mib * MIB)
    else:
        contest.run()
    print("\n".join(table(contest.results)))


if __name__ == "__main__":
    main()
