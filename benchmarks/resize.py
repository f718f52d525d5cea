"""A KV cache that gives way to another process, on the CPU."""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import psutil

from benchmarks.harness import GIB, MIB, RUNS, device_config, new_folder, publish, sampling
from benchmarks.stock import Stock
from tests.support import resizing
from tests.support.models import make_llama
from tests.support.serve import Endpoint, Served, eventually, prompt_of
from tidegate.controller.admin import admin_pb2 as pb

CACHE_BYTES, PRESSED_S = 4 * GIB, 20
KV_TOKENS = CACHE_BYTES // resizing.TOKEN_BYTES
PROMPTS = [prompt_of(200 + 40 * seed, seed) for seed in range(30)]


def available_bytes() -> int:
    return int(psutil.virtual_memory().available)


def pressed(endpoint: Endpoint, floor_bytes: int, is_held: Callable[[], float]) -> dict[str, Any]:
    """A failed request raises."""
    with (
        sampling(available_bytes) as available,
        sampling(is_held) as held,
        resizing.under_load(endpoint, PROMPTS, 8, clients=2) as answers,
    ):
        with resizing.outsider(CACHE_BYTES // 2):
            before = len(answers)
            time.sleep(PRESSED_S)
            served, last_bytes = len(answers) - before, statistics.median(available[-20:])
        freed_at = time.monotonic()
    return {
        "requests_under_pressure": served,
        "held_s": sum(held) / 10,
        "least_above_floor_mib": round((min(available) - floor_bytes) / MIB),
        "then_above_floor_mib": round((last_bytes - floor_bytes) / MIB),
        "freed_at": freed_at,
    }


def under_pressure(model: str) -> dict[str, Any]:
    """The host is made to look full by a floor that leaves the step reserve and 256 MiB."""
    config = device_config("vllm", "cpu") | {"model": model, "max_context_tokens": 2048, "parallel": {"tp": 2}}
    config |= {"prefill": {"max_chunk_tokens": 512}, "engine_args": ["--no-enable-prefix-caching"]}
    result: dict[str, Any] = {}
    with (
        Served(new_folder("resize"), config | {"memory": {"kv": f"{KV_TOKENS} tokens"}}) as served,
        served.stub() as admin,
    ):

        def status() -> Any:
            return admin.GetStatus(pb.GetStatusRequest())

        served.ready().greedy(PROMPTS[-1], 8)
        reserve_bytes = sum(rank["prefill_bytes"] for rank in served.json("budget")["ranks"]) + 256 * MIB
        for way, size in (("pinned", KV_TOKENS), ("auto", "auto")):
            eventually(lambda: status().knobs.chunk_tokens == 512 and not status().held, 120)
            served.set(f"kv_tokens={size}", f"floor_bytes={(floor_bytes := available_bytes() - reserve_bytes)}")
            with sampling(lambda: status().kv_tokens) as sizes:
                figures = result[way] = pressed(served, floor_bytes, lambda: status().held)
                eventually(lambda: status().kv_tokens == KV_TOKENS, 300)
            figures["back_after_s"] = round(time.monotonic() - figures.pop("freed_at"), 1)
            figures["smallest_cache_mib"] = round(min(sizes) * resizing.TOKEN_BYTES / MIB)
        result["moves"] = [move for move in served.moves() if "kv_tokens" in move]
        served.set("floor_bytes=auto")
        before_bytes, started = resizing.resident_bytes(served), time.monotonic()
        admin.SetKnobs(pb.SetKnobsRequest(pin=pb.Knobs(kv_tokens=KV_TOKENS // 8)))
        result["to_an_eighth_s"] = round(time.monotonic() - started, 2)
        result["returned_of_given_up"] = round(
            (before_bytes - resizing.resident_bytes(served)) / (CACHE_BYTES * 7 / 8), 3
        )
    with Stock(new_folder("resize-stock"), config, f"--kv-cache-memory-bytes={CACHE_BYTES // 2}") as stock:
        assert stock.boots()
        stock.greedy(PROMPTS[-1], 8)
        result["stock"] = pressed(stock, available_bytes() - reserve_bytes, lambda: 0)
        del result["stock"]["freed_at"]
    return result


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    model = make_llama(device_config("sglang", "cpu")["python"], RUNS / "heads-llama", "heads")
    publish("resize-pressure", under_pressure(model))


if __name__ == "__main__":
    main()
