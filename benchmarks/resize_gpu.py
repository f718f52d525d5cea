"""Resize the KV cache of dense and sparse models on a GPU, with the engines' graphs and compilation, beside stock."""

import argparse
import contextlib
import itertools
import json
import operator
import statistics
import threading
import time
import traceback
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from benchmarks.architectures.race import ratio, standard_error
from benchmarks.architectures.setups import CONTEXT_TOKENS, DENSE, SETUPS, Setup
from benchmarks.harness import GIB, MIB, new_folder, publish
from benchmarks.stock import Stock
from tests.support import resizing
from tests.support.gpu import MAX_REQUESTS, ask_gpu
from tests.support.serve import Endpoint, Served, eventually, prompt_of
from tidegate.controller.admin import admin_pb2 as pb
from tidegate.controller.tuning.cache_policy import LENDING

Result = dict[str, Any]
FILL_TOKENS, OUTPUT_TOKENS, SHRINKS = 4000, 48, 3
DECODE_ROUNDS, DECODE_TOKENS, DECODE_NOISE = range(12, 61), 256, 0.004  # the rounds end at that standard error


@dataclass(frozen=True)
class Case:
    setup: Setup
    context_tokens: int
    other_gib: int  # about what it needs beside the cache


CASES = {
    "llama-vllm": Case(DENSE["vllm"], 8192, 7),
    "llama-sglang": Case(DENSE["sglang"], 8192, 6),
    "glm-5.2-mtp": Case(SETUPS["glm-5.2-mtp"], CONTEXT_TOKENS, 11),
    "deepseek-v4.1-dspark": Case(SETUPS["deepseek-v4.1-dspark"], CONTEXT_TOKENS, 14),
}


class Trial:
    def __init__(self, case: Case, served: Served, admin: Any, stock: Stock) -> None:
        self._case, self._served, self._admin, self._stock = case, served.ready(), admin, stock
        self._sizes, (self._at_boot,) = self._status().kv_cache, served.json("budget")["ranks"]
        self._set(self._sizes.boot_tokens)  # or a loan would fall into another case's figures

    def idle_cache(self) -> list[Result]:
        return [self._down_and_up() for _ in range(SHRINKS)]

    def outputs(self) -> Result:
        """Of cached prompts that lie all over a full cache. One client's steps are the same whatever the timing."""
        small, served = self._sizes.min_tokens, self._served
        large = min(8 * small, self._sizes.boot_tokens)
        self._set(large)
        prompts = [prompt_of(min(3000, small // 16), seed) for seed in range(8)]
        for number, prompt in enumerate(prompts):
            served.complete([prompt_of(FILL_TOKENS, f"{number} {n}") for n in range(large // 10 // FILL_TOKENS)] or [3])
            served.complete(prompt)
        _, expected, again = ([self._output(prompt) for prompt in prompts] for _ in range(3))  # the first may miss
        with self._resizing(small, large):
            disturbed = [self._output(prompt) for prompt in prompts * 2]
        with resizing.under_load(served, prompts, OUTPUT_TOKENS, clients=8) as answers, self._resizing(small, large):
            time.sleep(3)
        others = [self._output(prompt_of(len(own) // 2, "other") + own[len(own) // 2 :]) for own in prompts]
        return {
            "with_another_first_half": _distance(others, expected),  # or a wrong cache would not show either
            "undisturbed": _distance(again, expected),
            "resized": _distance(disturbed, expected * 2),
            "served_to_eight_clients": len(answers),
            "restarts": self._status().restarts,
        }

    def decoding(self) -> str:
        """A full batch's time over stock's, on a cache that has shrunk and grown."""
        assert self._stock.boots()
        self._set(self._sizes.boot_tokens)
        times: dict[Endpoint, list[float]] = {self._served: [], self._stock: []}
        for number in range(DECODE_ROUNDS.stop):  # the first does not count
            prompts = [prompt_of(16, f"{number} {n}") for n in range(MAX_REQUESTS)]
            for engine in list(times)[:: (-1) ** number]:
                times[engine].append(_seconds(engine, prompts, DECODE_TOKENS))
            own_s, stock_s = (seconds[1:] for seconds in times.values())
            if number in DECODE_ROUNDS and standard_error([*map(operator.truediv, own_s, stock_s)]) < DECODE_NOISE:
                break
        return ratio(own_s, stock_s)

    def before_a_loan(self) -> float:
        self._pinned_s = statistics.median([self._long_prompt_s(seed) for seed in range(4)][1:])
        self._admin.SetKnobs(pb.SetKnobsRequest(unpin=["kv_tokens"]))
        self._lent_by = time.monotonic() + LENDING.least_s + 5
        return round(self._pinned_s, 3)

    def lending(self) -> Result:
        """After long prompts, whose workspace may be pinned, and then a few short ones."""
        if self._case.context_tokens < CONTEXT_TOKENS:  # no prompt is long
            return {}
        time.sleep(max(0, self._lent_by - time.monotonic()))
        at_first = self._status()
        for seed in range(16):
            self._served.complete(prompt_of(200, f"short {seed}"), 32)
        lent_tokens, rank = self._status().kv_cache.lent_tokens, self._at_boot
        room_bytes = sum(item["bytes"] for item in rank["items"] if item["name"] in ("transient", "allocator_slack"))
        return {
            "room_mib": room_bytes // MIB,
            "workspace_mib_at_first": at_first.ranks[0].memory.workspace_bytes // MIB,
            "lent_tokens": [at_first.kv_cache.lent_tokens, lent_tokens],
            "lent_of_room": round(lent_tokens * rank["offered_bytes"] / rank["offered_tokens"] / room_bytes, 2),
            "long_prompt": round(self._long_prompt_s("lent") / self._pinned_s, 3),
            "moves": self._served.moves()[-3:],
        }

    def _down_and_up(self) -> Result:
        """To an eighth and back, while one stream decodes."""
        boot_tokens, found = self._sizes.boot_tokens, {}
        self._served.complete(prompt_of(16, "warm"), 8)
        for way, tokens in (("shrink", max(self._sizes.min_tokens, boot_tokens // 8)), ("grow", boot_tokens)):
            with _token_gaps(self._served) as gaps_s:
                used_mib, returned_bytes = int(ask_gpu("memory.used")), self._status().kv_cache.returned_bytes
                calm = len(gaps_s)
                self._set(tokens)
                time.sleep(0.2)
            found[way] = {
                "longest_gap_ms": round(max(gaps_s[calm:]) * 1000),
                "usual_gap_ms": round(statistics.median(gaps_s[:calm]) * 1000, 1),
                "given_up_mib": (self._status().kv_cache.returned_bytes - returned_bytes) // MIB,
                "driver_got_mib": used_mib - int(ask_gpu("memory.used")),
            }
        return found

    def _long_prompt_s(self, seed: object) -> float:
        return _seconds(self._served, prompt_of(self._case.context_tokens - 64, f"long {seed}"), 1)

    def _output(self, prompt: list[int]) -> Result:
        (choice,) = self._served.complete(prompt, OUTPUT_TOKENS, logprobs=1)["choices"]
        return {"text": choice["text"], "logprobs": choice["logprobs"]["token_logprobs"]}

    @contextlib.contextmanager
    def _resizing(self, *sizes: int) -> Iterator[None]:
        over = threading.Event()

        def change() -> None:
            for tokens in itertools.takewhile(lambda _: not over.wait(0.3), itertools.cycle(sizes)):
                self._set(tokens)

        with ThreadPoolExecutor(1) as pool:
            changing = pool.submit(change)
            try:
                yield
            finally:
                over.set()
            changing.result()

    def _set(self, tokens: int) -> None:
        self._admin.SetKnobs(pb.SetKnobsRequest(pin=pb.Knobs(kv_tokens=tokens)))

    def _status(self) -> Any:
        return self._admin.GetStatus(pb.GetStatusRequest())


def _seconds(engine: Endpoint, prompts: Any, output_tokens: int) -> float:
    started = time.perf_counter()
    engine.complete(prompts, output_tokens)
    return time.perf_counter() - started


def _distance(ours: list[Result], theirs: list[Result]) -> Result:
    same = [(own, other) for own, other in zip(ours, theirs, strict=True) if own["text"] == other["text"]]
    apart = (abs(a - b) for own, other in same for a, b in zip(own["logprobs"], other["logprobs"], strict=True))
    return {"same_text": f"{len(same)} of {len(ours)}", "logprobs_off_by": max(apart, default=None)}


@contextlib.contextmanager
def _token_gaps(served: Served) -> Iterator[list[float]]:
    """The times between the events of a stream, from its tenth on."""
    gaps_s, over = list[float](), threading.Event()
    body = {"model": served.model, "prompt": [3, 4], "max_tokens": 8000, "ignore_eos": True, "stream": True}
    request = urllib.request.Request(f"http://{served.listen}/v1/completions", json.dumps(body).encode())
    request.add_header("Content-Type", "application/json")

    def read() -> None:
        with urllib.request.urlopen(request, timeout=60) as answer:
            times = (time.perf_counter() for line in answer if line.startswith(b"data:"))
            for before, now in itertools.takewhile(lambda _: not over.is_set(), itertools.pairwise(times)):
                gaps_s.append(now - before)

    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(read)
        try:
            eventually(lambda: len(gaps_s) > 10 or reading.done())
            yield gaps_s
        finally:
            over.set()
        reading.result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=CASES, help="all four together need about 125 GiB")
    parser.add_argument("--cache-gib", type=int, default=13)
    options = parser.parse_args()
    results: dict[str, Result] = {name: {} for name in options.only or CASES}
    with contextlib.ExitStack() as running, ThreadPoolExecutor() as pool:
        starts: dict[str, Callable[[], Trial]] = {}
        for name in results:
            case = CASES[name]
            config = case.setup.config() | {"max_context_tokens": case.context_tokens}
            memory = {"limit": (case.other_gib + options.cache_gib) * GIB, "floor": GIB}
            served = running.enter_context(Served(new_folder(f"resize-{name}"), config | {"memory": memory}))
            stock = Stock(
                new_folder(f"resize-{name}-stock"), config, *case.setup.stock_kv_args(2 * case.context_tokens)
            )
            parts = (case, served, running.enter_context(served.stub()), running.enter_context(stock))
            starts[name] = pool.submit(Trial, *parts).result
            pool.submit(stock.boots)
        pool.shutdown()
        for part in (Trial.idle_cache, Trial.outputs, Trial.decoding, Trial.before_a_loan, Trial.lending):
            for name, found in results.items():
                try:
                    found[part.__name__] = part(starts[name]())
                except Exception as error:  # the others' figures still count
                    traceback.print_exc(limit=-1)
                    found[part.__name__] = {"failed": repr(error)[-300:]}
                publish("resize-gpu", results, quiet=True)
    publish("resize-gpu", results)


if __name__ == "__main__":
    main()
