"""Boot each model under Tidegate and in stock, side by side on one GPU, and give them their turns.

Pauses are those of one stream while the cache goes to an eighth and back, and grow with the number of prefixes that are
dropped. Speeds are medians of pairs on the same cores. Boots differ by more than their error, so they cannot show a
difference of 1%. On a card of 80 GiB, run one engine's two models at a time, with `--only`.
"""

import argparse
import contextlib
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from benchmarks.architectures.setups import CONTEXT_TOKENS, DENSE, SETUPS, Setup
from benchmarks.harness import GIB, new_folder, publish
from benchmarks.resize_gpu.decoding import decode, decoding
from benchmarks.resize_gpu.mixed import mixed_prompts
from benchmarks.resize_gpu.outputs import outputs
from benchmarks.resize_gpu.pair import FLOOR_BYTES, Pair, Result
from benchmarks.resize_gpu.pauses import empty_cache, full_cache
from benchmarks.resize_gpu.pressure import stock_under_pressure, under_pressure
from benchmarks.stock import Stock
from tests.support.serve import Served

PRESSURE = (under_pressure, stock_under_pressure)
PARTS = (empty_cache, outputs, full_cache, *[decode] * 3, decoding, mixed_prompts, *PRESSURE)


@dataclass(frozen=True)
class Case:
    setup: Setup
    context_tokens: int
    other_gib: int  # about what it needs beside the cache


CASES = {
    "deepseek-v4.1-dspark": Case(SETUPS["deepseek-v4.1-dspark"], CONTEXT_TOKENS, 15),
    "glm-5.2-mtp": Case(SETUPS["glm-5.2-mtp"], CONTEXT_TOKENS, 11),
    "llama-sglang": Case(DENSE["sglang"], 8192, 6),
    "llama-vllm": Case(DENSE["vllm"], 8192, 6),
}


@contextlib.contextmanager
def booted(names: Sequence[str], cache_gib: int) -> Iterator[dict[str, Future[Pair]]]:
    with contextlib.ExitStack() as running:
        with ThreadPoolExecutor(len(names)) as pool:
            pairs = {}
            for name in names:
                case = CASES[name]
                config = case.setup.config() | {"max_context_tokens": case.context_tokens}
                memory = {"limit": (case.other_gib + cache_gib) * GIB, "floor": FLOOR_BYTES}
                served = running.enter_context(Served(new_folder(f"resize-{name}"), config | {"memory": memory}))
                kv_args = case.setup.stock_kv_args(2 * case.context_tokens)
                stock = running.enter_context(Stock(new_folder(f"resize-{name}-stock"), config, *kv_args))
                pairs[name] = pool.submit(Pair, served, running.enter_context(served.stub()), stock, config["python"])
        yield pairs


def run(pairs: dict[str, Future[Pair]], parts: Sequence[Callable[[Pair], object]]) -> None:
    results: dict[str, Result] = {name: {} for name in pairs}
    for part in parts:
        for name, pair in pairs.items():
            try:
                figures = part(pair.result())
            except Exception as error:  # the others' figures still count
                traceback.print_exc(limit=-2)
                figures = {"failed": repr(error)[-300:]}
            if figures is not None:
                results[name][part.__name__] = figures
                publish("resize-gpu", results, quiet=True)
    publish("resize-gpu", results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", action="append", choices=CASES, help="all four need about 125 GiB, and those of one engine 70"
    )
    parser.add_argument("--cache-gib", type=int, default=13)
    parser.add_argument("--pressure", action="store_true", help="run only that part")
    options = parser.parse_args()
    with booted(options.only or [*CASES], options.cache_gib) as pairs:
        run(pairs, PRESSURE if options.pressure else PARTS)


if __name__ == "__main__":
    main()
