"""Run the clients, strike with each fault in turn, and fail if a stream has not read the undisturbed text.

Text after a tool call is not compared, since SGLang's parser passes it on or drops it depending on how a busy server
has joined the tokens. The GPUs are a stand-in for NVML. A real Prometheus evaluates the alerts, 20 times as fast.
"""

import argparse
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import openai

from benchmarks.fault_soak import alerts, kernel_lock, memory, processes, silent
from benchmarks.fault_soak.soak import STALL_S, Faults, Soak
from benchmarks.harness import RUNS, device_config, new_folder, publish
from tests.support import agent_gpus, leaving, streams, wear
from tests.support.models import make_llama
from tests.support.serve import Served

CLIENTS = 8
CUT_WITH_THE_GATEWAY = "open when the gateway was killed"


def keep_reading(soak: Soak, request: dict[str, Any], expected: streams.Read, over: threading.Event) -> None:
    with streams.client(soak.served) as official:
        while not over.is_set():
            started = time.monotonic()
            try:
                soak.compare([streams.read(official, soak.served.model, request)], [expected])
            except Exception as error:  # a cut connection comes as the HTTP library's own
                was_open = started - 0.1 < soak.gateway_killed_at and not isinstance(error, openai.APIStatusError)
                soak.outcomes[CUT_WITH_THE_GATEWAY if was_open else f"failed: {error!r}"] += 1


def chosen_faults(soak: Soak, words: list[str] | None) -> Faults:
    faults: Faults = {}
    for kind in (silent, kernel_lock, memory, alerts, processes):
        faults |= kind.faults(soak)
    if unknown := [word for word in words or () if not any(word in name for name in faults)]:
        raise SystemExit(f"--only: no fault is named {unknown[0]!r}; there are: {'; '.join(faults)}")
    return {name: strike for name, strike in faults.items() if not words or any(word in name for word in words)}


def strike_in_turn(soak: Soak, faults: Faults, every_s: float) -> None:
    started = time.monotonic()
    now = soak.await_turn()
    for name, strike in faults.items():
        print(f"==> {name}", flush=True)
        due, generation = time.monotonic() + every_s, now["generation"]
        soak.result.setdefault("faults_at_s", {})[name] = round(time.monotonic() - started)
        strike(now)
        now = soak.await_turn(due)
        soak.result.setdefault("launches_after", {})[name] = now["generation"] - generation
    soak.result |= {"minutes": round((time.monotonic() - started) / 60, 1), "generations": now["generation"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every-s", type=float, default=60, help=f"between faults; a stall takes {STALL_S} s to show")
    parser.add_argument("--only", nargs="+", metavar="WORD", help="the faults whose names have one of these")
    options = parser.parse_args()
    folder, python = new_folder("fault-soak"), device_config("sglang", "cpu")["python"]
    settings = {"parallel": {"tp": 2, "nodes": 2}, "stall_timeout_s": STALL_S, "drain_timeout_s": 0}
    config = streams.config("sglang", make_llama(python, RUNS / "chat-llama", "chat"), folder, **settings)
    config = wear.with_faults(leaving.with_faults(config, folder), folder)
    asked, over = list(streams.requests("sglang", CLIENTS)), threading.Event()

    # The deployment ends before the pool, or a failed soak would wait for its held streams.
    with ThreadPoolExecutor(CLIENTS) as pool, Served(folder, config, env=agent_gpus.environment(folder)) as served:
        soak = Soak(served.ready())
        expected = streams.undisturbed(served, asked)
        faults = chosen_faults(soak, options.only)
        clients = [pool.submit(keep_reading, soak, *pair, over) for pair in zip(asked, expected, strict=True)]
        try:
            strike_in_turn(soak, faults, options.every_s)
        finally:
            over.set()
        for client in clients:
            client.result()
    publish("fault-soak", soak.result | {"streams": soak.outcomes})
    assert soak.outcomes.keys() <= {"right", CUT_WITH_THE_GATEWAY}, "some streams have not read the undisturbed text"


if __name__ == "__main__":
    main()
