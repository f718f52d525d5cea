"""One booted engine, stock or under Tidegate, and what is measured of it."""

import collections
import contextlib
import json
import socket
import tempfile
import threading
import time
from collections.abc import Iterator
from http.client import HTTPException
from pathlib import Path
from typing import Any

from benchmarks.architectures.setups import Setup
from benchmarks.harness import GIB, IN_ENGINE, MIB, new_folder
from benchmarks.stock import Stock
from tests.support.serve import Served, prompt_of
from tidegate.controller.admin import admin_pb2 as pb

FLOOR_BYTES = GIB
ENDING_TOKENS = 1024
CHANGED_CHUNK_TOKENS = 768
STREAMING_LOGITS_BYTES = 32 * MIB
EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
COUNTERS = ("transient_overruns", "governor_faults", "empty_cache", "workspace_carves")
_READING_S = 0.6  # for a rank's next reading to arrive

Result = dict[str, Any]


@contextlib.contextmanager
def stock(name: str, setup: Setup, expandable: bool) -> Iterator["StockEngine"]:
    config, folder = setup.config(), new_folder(name)
    with tempfile.TemporaryDirectory(dir="/tmp") as ports:
        env = {"ALLOCATOR_PORTS": ports} | _counting(folder) | (EXPANDABLE if expandable else {})
        with Stock(folder, config | {"env": config["env"] | env}, *setup.stock_kv_args()) as engine:
            assert engine.boots(), "\n".join(engine.process.output()[-10:])
            yield StockEngine(engine, Path(ports), folder, setup.prompt_tokens)


@contextlib.contextmanager
def tidegate(name: str, setup: Setup, limit_bytes: int | None) -> Iterator["Managed"]:
    config, folder = setup.config(), new_folder(name)
    config["memory"] = {"floor": FLOOR_BYTES, "kv": setup.kv_pin, "limit": limit_bytes}
    config["env"] = config["env"] | _counting(folder)
    if setup.engine == "sglang":
        module = "tidegate.adapters.sglang.indexer.selections"
        config["adapters"] = [{"file": str(IN_ENGINE / "count_streams.py"), "module": module}]
        config["env"] = config["env"] | {"STREAM_COUNT": str(folder / "streams")}
    with Served(folder, config) as served:
        yield Managed(served.ready(), setup.prompt_tokens)


def output(engine: "StockEngine | Managed", seed: str = "same") -> Result:
    """The greedy text after a long prompt, and the logprobs of its first token where the engine gives them.

    All seeds end alike, so they differ in output only if the KV cache has a say in it.
    """
    endpoint = engine.endpoint
    prompt = prompt_of(engine.prompt_tokens - ENDING_TOKENS, seed) + prompt_of(ENDING_TOKENS, "ending")
    try:
        (choice,) = endpoint.complete(prompt, 8, logprobs=20)["choices"]
    except (OSError, HTTPException):
        (choice,) = endpoint.complete(prompt, 8)["choices"]
    return {"text": choice["text"], "logprobs": choice["logprobs"] and choice["logprobs"]["top_logprobs"][0]}


def _counting(folder: Path) -> dict[str, str]:
    return {"COMPILATIONS": str(folder / "compilations")}


def _compilations(folder: Path) -> Result:
    """Count the compilations since the boot, by kernel. Only vLLM has a monitor for them."""
    path = folder / "compilations"
    return {"compilations": dict(collections.Counter(path.read_text().splitlines()))} if path.exists() else {}


def _in_mib(rest: dict[str, int], peaks: dict[str, int]) -> Result:
    return {
        "rest_mib": rest["reserved"] // MIB,
        "peak_mib": peaks["reserved_peak"] // MIB,
        "live_mib": (peaks["allocated_peak"] - rest["allocated"]) // MIB,
    }


class StockEngine:
    def __init__(self, engine: Stock, ports: Path, folder: Path, prompt_tokens: int) -> None:
        self.endpoint = self._engine = engine
        self._ports, self._folder, self.prompt_tokens = ports, folder, prompt_tokens
        self._rest = self._allocator()

    def look(self) -> None:
        """Its allocator keeps its own peaks."""

    def findings(self) -> Result:
        """Gives its cache back too, which leaves the card to the others."""
        return _in_mib(self._rest, self._allocator()) | _compilations(self._folder)

    def serves_within(self, cap_bytes: int) -> bool:
        self._allocator(cap_bytes)
        self._engine.timeout_s = 30
        try:
            self._engine.complete(prompt_of(self.prompt_tokens, "capped"))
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
    def __init__(self, served: Served, prompt_tokens: int) -> None:
        self.endpoint = self._served = served
        self.prompt_tokens = prompt_tokens
        self._streams = served.folder / "streams"
        self._streams.touch()
        time.sleep(_READING_S)
        self._rest = self._memory("reserved", "allocated")
        self._peaks = dict.fromkeys(("reserved_peak", "allocated_peak"), 0)

    def look(self) -> None:
        """The metrics have the peaks of the last 30 s only."""
        self._peaks = {name: max(self._peaks[name], size) for name, size in self._memory(*self._peaks).items()}

    def findings(self) -> Result:
        time.sleep(_READING_S)
        self.look()
        result: Result = {name: int(self._served.metric(f"tidegate_{name}_total")[0]) for name in COUNTERS}
        with self._served.stub() as admin:
            status, budget = admin.GetStatus(pb.GetStatusRequest()), admin.GetBudget(pb.GetBudgetRequest())
        result |= {"chunks": [budget.chunk_tokens, budget.min_chunk_tokens], "probe_s": budget.probe.seconds}
        result |= {"launches": status.generation, "restarts": status.restarts}
        return result | _in_mib(self._rest, self._peaks) | _compilations(self._served.folder)

    def output_with_a_chunk_change(self, after_s: float) -> Result:
        with self._served.stub() as admin:
            change = pb.SetKnobsRequest(pin=pb.Knobs(chunk_tokens=CHANGED_CHUNK_TOKENS))
            (timer := threading.Timer(after_s, admin.SetKnobs, [change])).start()
            answer = output(self)
            timer.join()
        return answer

    def streamed_output(self) -> Result:
        """Under a logits budget so small that the indexer streams."""
        with self._served.stub() as admin:
            small = pb.Knobs(logits_budget_bytes=STREAMING_LOGITS_BYTES)
            admin.SetKnobs(pb.SetKnobsRequest(pin=small, unpin=["chunk_tokens"]))
        before, started = self._streams.stat().st_size, time.perf_counter()
        answer = output(self, "other")
        return answer | {"selections": self._streams.stat().st_size - before, "seconds": time.perf_counter() - started}

    def _memory(self, *names: str) -> dict[str, int]:
        return {name: int(self._served.metric(f"tidegate_memory_{name}_bytes")[0]) for name in names}
