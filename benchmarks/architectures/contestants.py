"""One booted engine, stock or under Tidegate, and what is measured of it."""

import contextlib
import json
import socket
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from http.client import HTTPException
from pathlib import Path
from typing import Any

from benchmarks.architectures.setups import CONTEXT_TOKENS, Setup
from benchmarks.harness import GIB, IN_ENGINE, MIB, new_folder
from benchmarks.stock import Stock
from tests.support.gpu import MAX_REQUESTS
from tests.support.serve import Endpoint, Served, prompt_of
from tidegate.controller.admin import admin_pb2 as pb

FLOOR_BYTES = GIB
PROMPT_TOKENS = CONTEXT_TOKENS - 64
BATCH_PROMPT_TOKENS, BATCH_OUTPUT_TOKENS = 3000, 32
BATCHES_PER_PROMPT = 3  # their times vary more
CHANGED_CHUNK_TOKENS = 768
EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
COUNTERS = ("transient_overruns", "governor_faults", "empty_cache", "workspace_carves")

Result = dict[str, Any]


@contextlib.contextmanager
def stock(name: str, setup: Setup, expandable: bool) -> Iterator["StockEngine"]:
    config = setup.config()
    with tempfile.TemporaryDirectory(dir="/tmp") as ports:
        env = {"PYTHONPATH": str(IN_ENGINE / "allocator_port"), "ALLOCATOR_PORTS": ports}
        env |= EXPANDABLE if expandable else {}
        with Stock(new_folder(name), config | {"env": config["env"] | env}, *setup.stock_kv_args) as engine:
            assert engine.boots(), "\n".join(engine.process.output()[-10:])
            yield StockEngine(engine, Path(ports))


@contextlib.contextmanager
def tidegate(name: str, setup: Setup, limit_bytes: int | None, expandable: bool = False) -> Iterator["Managed"]:
    config, folder = setup.config(), new_folder(name)
    config["memory"] = {"floor": FLOOR_BYTES, "kv": setup.kv_pin, "limit": limit_bytes}
    config["env"] = config["env"] | (EXPANDABLE if expandable else {})
    if setup.engine == "sglang":
        module = "tidegate.adapters.sglang.indexer.selections"
        config["adapters"] = [{"file": str(IN_ENGINE / "count_streams.py"), "module": module}]
        config["env"] = config["env"] | {"STREAM_COUNT": str(folder / "streams")}
    with Served(folder, config) as served:
        yield Managed(served.ready())


def _timed(endpoint: Endpoint, prompts: list[list[int]], count: int) -> float:
    """In one request, so that the order in which they arrive is always the same."""
    started = time.perf_counter()
    endpoint.complete(prompts, count, temperature=0.7)
    return round(time.perf_counter() - started, 3)


def long_prompts(endpoint: Endpoint, repeats: int) -> Result:
    first, *later = (_timed(endpoint, [prompt_of(PROMPT_TOKENS, seed)], 1) for seed in range(repeats + 1))
    return {"first_s": first, **({"long_s": statistics.median(later), "long_runs_s": later} if later else {})}


def batches(endpoint: Endpoint, repeats: int) -> Result:
    """The first compiles the kernels for decoding, and does not count."""
    prompts = (
        [prompt_of(BATCH_PROMPT_TOKENS, f"{run}-{n}") for n in range(MAX_REQUESTS)]
        for run in range(BATCHES_PER_PROMPT * repeats + 1)
    )
    _, *runs = (_timed(endpoint, own, BATCH_OUTPUT_TOKENS) for own in prompts)
    return {"batch_s": statistics.median(runs), "batch_runs_s": runs}


def output(endpoint: Endpoint, seed: str = "same") -> Result:
    """The greedy text after a long prompt, and the logprobs of its first token where the engine gives them."""
    prompt = prompt_of(PROMPT_TOKENS, seed)
    try:
        (choice,) = endpoint.complete(prompt, 8, logprobs=20)["choices"]
    except (OSError, HTTPException):
        (choice,) = endpoint.complete(prompt, 8)["choices"]
    return {"text": choice["text"], "logprobs": choice["logprobs"] and choice["logprobs"]["top_logprobs"][0]}


def _in_mib(rest: dict[str, int], peaks: dict[str, int]) -> Result:
    return {
        "rest_mib": rest["reserved"] // MIB,
        "peak_mib": peaks["reserved_peak"] // MIB,
        "live_mib": (peaks["allocated_peak"] - rest["allocated"]) // MIB,
    }


class StockEngine:
    def __init__(self, engine: Stock, ports: Path) -> None:
        self._engine, self._ports = engine, ports

    def measure(self, repeats: int) -> Result:
        rest = self._allocator()
        result = long_prompts(self._engine, repeats) | batches(self._engine, repeats)
        return result | {"output": output(self._engine)} | _in_mib(rest, self._allocator())

    def other_output(self) -> Result:
        found = output(self._engine, "other")
        self._allocator()
        return found

    def serves_within(self, cap_bytes: int) -> bool:
        self._allocator(cap_bytes)
        self._engine.timeout_s = 30
        try:
            self._engine.complete(prompt_of(PROMPT_TOKENS, "capped"))
        except (OSError, HTTPException):
            assert self._engine.out_of_memory(), "it failed for another reason"
            return False
        return True

    def _allocator(self, cap_bytes: int = 0) -> dict[str, int]:
        """That of the process which holds the model."""
        answers = []
        for port in self._ports.iterdir():
            with (
                contextlib.suppress(OSError, ValueError),
                socket.socket(socket.AF_UNIX) as link,
            ):  # a compiler has ended
                link.settimeout(5)
                link.connect(str(port))
                link.sendall(str(cap_bytes).encode())
                answers.append(json.loads(link.recv(1024)))
        return dict(max(answers, key=lambda answer: answer.get("reserved", 0)))


class Managed:
    def __init__(self, served: Served) -> None:
        self._served = served

    def measure(self, repeats: int) -> Result:
        served, streams = self._served, self._served.folder / "streams"
        streams.touch()
        rest = self._memory("reserved", "allocated")
        result = long_prompts(served, repeats)
        peaks = self._memory("reserved_peak", "allocated_peak")
        result["streamed_selections"] = streams.stat().st_size
        if repeats:
            result |= batches(served, repeats)
        peaks = {name: max(size, self._memory(name)[name]) for name, size in peaks.items()}
        result |= {name: int(served.metric(f"tidegate_{name}_total")[0]) for name in COUNTERS}
        with served.stub() as admin:
            status, budget = admin.GetStatus(pb.GetStatusRequest()), admin.GetBudget(pb.GetBudgetRequest())
        result |= {"chunks": [budget.chunk_tokens, budget.min_chunk_tokens], "probe_s": budget.probe.seconds}
        result |= {"launches": status.generation, "restarts": status.restarts}
        return result | _in_mib(rest, peaks)

    def output_with_a_chunk_change(self, after_s: float) -> Result:
        with self._served.stub() as admin:
            change = pb.SetKnobsRequest(pin=pb.Knobs(chunk_tokens=CHANGED_CHUNK_TOKENS))
            (timer := threading.Timer(after_s, admin.SetKnobs, [change])).start()
            found = output(self._served)
            timer.join()
        return found

    def _memory(self, *names: str) -> dict[str, int]:
        time.sleep(0.6)  # for the rank's next reading to arrive
        return {name: int(self._served.metric(f"tidegate_memory_{name}_bytes")[0]) for name in names}
