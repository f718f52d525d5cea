"""Stock, stock with expandable_segments and Tidegate on real architectures, at the same KV size.

Engines boot together and are then timed one at a time. The later rounds' limits come from the first round's peaks.
"""

import argparse
import contextlib
import functools
import math
import statistics
import traceback
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.architectures.contestants import FLOOR_BYTES, Managed, Result, StockEngine, stock, tidegate
from benchmarks.architectures.setups import SETUPS
from benchmarks.harness import MIB, publish

Key = tuple[str, str]  # a setup and a contestant
Turn = tuple[contextlib.AbstractContextManager[Any], Callable[[Any], Result]]


class Contest:
    def __init__(self, names: list[str], repeats: int) -> None:
        self._repeats = repeats
        self.results: dict[str, dict[str, Result]] = {name: {} for name in names}

    def run(self) -> None:
        for name in self.results:  # writes the models before several boots want them
            SETUPS[name].config()
        self._round(dict(self._unlimited()))
        self._round(dict(self._limited()))
        self._round(dict(self._limited_expandable()))

    def _unlimited(self) -> Iterator[tuple[Key, Turn]]:
        for name in self.results:
            yield (name, "expandable"), (stock(f"{name}-expandable", SETUPS[name], True), lambda e: e.measure(1))
        for name in self.results:
            yield (name, "stock"), (stock(f"{name}-stock", SETUPS[name], False), functools.partial(self._stock, name))
            yield (name, "unlimited"), (tidegate(f"{name}-unlimited", SETUPS[name], None), self._managed)

    def _limited(self) -> Iterator[tuple[Key, Turn]]:
        for name, limit_bytes in self._limits():
            at_peak = tidegate(f"{name}-limited", SETUPS[name], limit_bytes)
            yield (name, "limited"), (at_peak, self._with_a_chunk_change)
            halved = tidegate(f"{name}-halved", SETUPS[name], self._halved_bytes(name) + FLOOR_BYTES)
            yield (name, "halved"), (halved, lambda engine: engine.measure(0))

    def _limited_expandable(self) -> Iterator[tuple[Key, Turn]]:
        for name, limit_bytes in self._limits():
            at_peak = tidegate(f"{name}-limited-expandable", SETUPS[name], limit_bytes, expandable=True)
            yield (name, "limited, expandable"), (at_peak, self._managed)

    def _limits(self) -> Iterator[tuple[str, int]]:
        for name, found in self.results.items():
            if peak_mib := found["expandable"].get("peak_mib"):
                yield name, peak_mib * MIB + FLOOR_BYTES

    def _halved_bytes(self, name: str) -> int:
        """What is held at rest, and half of what stock's tensors take beyond that."""
        found = self.results[name]["expandable"]
        return int(found["rest_mib"] + found["live_mib"] // 2) * MIB

    def _stock(self, name: str, engine: StockEngine) -> Result:
        result = engine.measure(self._repeats) | {"other_output": engine.other_output()}
        if "peak_mib" in self.results[name]["expandable"]:
            result["serves_halved"] = engine.serves_within(self._halved_bytes(name))
        return result

    def _managed(self, engine: Managed) -> Result:
        return engine.measure(self._repeats)

    def _with_a_chunk_change(self, engine: Managed) -> Result:
        result = self._managed(engine)
        return result | {"output": engine.output_with_a_chunk_change(result["long_s"] * 0.7)}

    def _round(self, turns: Mapping[Key, Turn]) -> None:
        stacks = {key: contextlib.ExitStack() for key in turns}
        with contextlib.ExitStack() as everything, ThreadPoolExecutor(2 * len(turns) + 1) as pool:
            for stack in stacks.values():
                everything.push(stack)
            boots = {key: pool.submit(stacks[key].enter_context, boot) for key, (boot, _) in turns.items()}
            failures = {key: boot.exception() for key, boot in boots.items()}
            for (name, contestant), (_, measure) in turns.items():
                try:
                    if failure := failures[name, contestant]:
                        raise failure
                    result = measure(boots[name, contestant].result())
                except Exception as error:  # the others' figures still count
                    traceback.print_exc(limit=-1)
                    result = {"failed": repr(error)[-300:]}
                self.results[name][contestant] = result
                publish("architectures", self.results, quiet=True)
            list(pool.map(contextlib.ExitStack.close, stacks.values()))


def distance(ours: Result | None, theirs: Result | None) -> str:
    """The largest difference among the first token's top logprobs, and how many of those tokens the two share."""
    if not (ours and theirs):
        return ""
    same = "same text" if ours["text"] == theirs["text"] else "other text"
    if not (shared := (ours["logprobs"] or {}).keys() & (theirs["logprobs"] or {}).keys()):
        return same
    most = max(abs(ours["logprobs"][token] - theirs["logprobs"][token]) for token in shared)
    return f"{same}, {len(shared)} shared, off by {most:.1e}"


def ratio(own: Result, base: Result, kind: str) -> str:
    """Of the medians, with the standard error of the ratio of the means."""
    if f"{kind}_s" not in own:
        return ""
    value, samples = own[f"{kind}_s"] / base[f"{kind}_s"], [found[f"{kind}_runs_s"] for found in (own, base)]
    if own is base or min(map(len, samples)) < 2:
        return f"{own[f'{kind}_s']:.2f} s" if own is base else f"{value:.2f}"
    errors = (statistics.stdev(runs) / statistics.mean(runs) / math.sqrt(len(runs)) for runs in samples)
    return f"{value:.2f} ± {value * math.hypot(*errors):.2f}"


def table(results: Mapping[str, Mapping[str, Result]]) -> Iterator[str]:
    """Times are over stock's, and a first prompt's over stock's later ones."""
    yield "| | | First prompt | Later prompts | Batch | Peak, MiB | Above rest, over live | Output beside stock's |"
    yield "|---" * 8 + "|"
    for name, found in results.items():
        base = found["stock"]
        for contestant, own in found.items():
            if "failed" in own or "failed" in base:
                yield f"| {name} | {contestant} | {own.get('failed', '')} |"
                continue
            times = (f"{own['first_s'] / base['long_s']:.2f}", ratio(own, base, "long"), ratio(own, base, "batch"))
            above = (own["peak_mib"] - own["rest_mib"]) / own["live_mib"]
            compared = distance(own.get("other_output") or own.get("output"), base["output"])
            yield f"| {' | '.join((name, contestant, *times))} | {own['peak_mib']:,} | {above:.2f} | {compared} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=SETUPS, help="all four together need about 120 GiB")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    contest = Contest(options.only or list(SETUPS), options.repeats)
    contest.run()
    print("\n".join(table(contest.results)))


if __name__ == "__main__":
    main()
