"""Two replicas on a CPU: the pause of streams when one is killed, and the hit rate beside one with the whole cache.

With `smg`, the agents' first tokens on two replicas, and on the same two engines behind that router.
With `scale`, the controller's and the gateway's time and memory by the number of replicas, which are simulated.
"""

import argparse
import asyncio
import contextlib
import dataclasses
import json
import random
import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import pytest

from benchmarks.agents import contestants, team
from benchmarks.harness import MIB, device_config, new_folder, publish
from tests.support import smg
from tests.support.fleet import Fleet
from tests.support.serve import Endpoint, Served, prompt_of
from tests.support.team import Team
from tidegate.workers.gateway import prefixes
from tidegate.workers.gateway.admission import Admission
from tidegate.workers.gateway.directions import Directions
from tidegate.workers.gateway.tickets import Ticket

STREAMS, PROMPT_TOKENS, ANSWER_TOKENS = 32, 100, 100
WHOLE_KV_TOKENS = 1 << 16
AGENTS_LOAD = team.Load(8, 60, 4, 30, 4000, (1000, 4000), (50, 400), (10, 60))
SEEDS = (1, 2, 3)
COUNTS = (4, 16, 64)
IDLE_S = 5
REQUESTS, PROMPT_BYTES = 500, 100_000


def config_of(engine: str, replicas: int) -> dict[str, Any]:
    sizes = {"max_context_tokens": contestants.CPU_CONTEXT_TOKENS, "replicas": replicas}
    memory = {"kv": f"{WHOLE_KV_TOKENS // replicas} tokens", "probe": False}
    return device_config(engine, "cpu") | sizes | {"memory": memory, "env": {"OMP_NUM_THREADS": "1"}}


def kill(served: Served) -> dict[str, float]:
    """The cut streams' prefills are timed on the survivor: as many cold prompts, of the longest that a stream gets."""
    clients = Team(served, STREAMS, PROMPT_TOKENS, ANSWER_TOKENS)
    calm_s = max(answer.longest_wait_s for answer in clients.ask_once())
    victim = served.json("status")["ranks"][0]["pid"]
    with clients.working():
        psutil.Process(victim).kill()
    cut = served.json("status")["gateway"]["resumed_requests"]
    started_at = time.perf_counter()
    with ThreadPoolExecutor(cut) as pool:
        list(pool.map(served.complete, (prompt_of(PROMPT_TOKENS + ANSWER_TOKENS, f"cold {n}") for n in range(cut))))
    return {
        "cut_streams": cut,
        "their_prefills_s": time.perf_counter() - started_at,
        "longest_pause_s": max(answer.longest_wait_s for answers in clients.answers for answer in answers),
        "longest_pause_with_no_kill_s": calm_s,
    }


def agents(served: Served) -> dict[str, float]:
    return team.run(served, AGENTS_LOAD, seed=0) | {"hit_rate": hit_rate([served])}


def hit_rate(deployments: Sequence[Served]) -> float:
    time.sleep(1)  # for the schedulers' last reports
    cached_tokens = sum(served.total("tidegate_cached_tokens") for served in deployments)
    return cached_tokens / sum(served.total("tidegate_prompt_tokens") for served in deployments)


def against_smg(engine: str) -> dict[str, Any]:
    """`smg` talks to the engines themselves, so that both contestants have one hop."""
    config = config_of(engine, 2)
    single = config | {"replicas": 1, "gateway": {"enabled": False}}
    with contextlib.ExitStack() as stack:
        engines = [stack.enter_context(Served(new_folder("behind-smg"), single)).ready() for _ in range(2)]
        log = stack.enter_context((engines[0].folder / "smg.log").open("w"))
        router = stack.enter_context(smg.router(engines, config["model"], smg.documented_flags(), log))
        theirs = rounds(router, engines)
        theirs["prompt_tokens_by_engine"] = [served.total("tidegate_prompt_tokens") for served in engines]
    with Served(new_folder("replicas"), config) as served:
        ours = rounds(served.ready(), [served])
    ratios = {name: ours[name] / theirs[name] for name in ("turn_median_s", "turn_p95_s", "cold_s")}
    return {"load": dataclasses.asdict(AGENTS_LOAD), "smg": theirs, "tidegate": ours, "tidegate_of_smg": ratios}


def rounds(endpoint: Endpoint, deployments: Sequence[Served]) -> dict[str, Any]:
    """Return each figure's median over the seeds. The prompts are text, since that is what `smg` routes by."""
    by_seed = [team.run(endpoint, AGENTS_LOAD, seed, _as_text) for seed in SEEDS]
    medians = {name: statistics.median(figures[name] for figures in by_seed) for name in by_seed[0]}
    return medians | {"hit_rate": hit_rate(deployments), "by_seed": by_seed}


def _as_text(tokens: list[int]) -> str:
    return " ".join(f"w{token}" for token in tokens)


def scale(count: int) -> dict[str, float]:
    """The controller looks at each replica four times a second, as it does with real ones."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as monkeypatch:
        tracemalloc.start()
        with Fleet(monkeypatch, Path(folder), count, look_s=0.25) as fleet:
            fleet.await_rest()
            memory_bytes, _ = tracemalloc.get_traced_memory()
            tracemalloc.stop()
            before_s = time.process_time()
            time.sleep(IDLE_S)
            idle_share = (time.process_time() - before_s) / IDLE_S
            directions = fleet.directions
    routing = asyncio.run(_route(directions))
    return {"controller_mib": memory_bytes / MIB, "controller_cpu_share": idle_share, **routing}


async def _route(directions: Directions) -> dict[str, float]:
    rng = random.Random(0)
    bodies = [json.dumps({"prompt": rng.randbytes(PROMPT_BYTES // 2).hex()}).encode() for _ in range(REQUESTS)]
    admission = Admission(directions)
    before_s = time.process_time()
    for body in bodies:
        ticket = Ticket(find_marks=lambda body=body: prefixes.marks_of(body))  # type: ignore[misc]
        admission.enter_at_once(ticket)
        admission.leave(ticket)
    routing_ms = (time.process_time() - before_s) / REQUESTS * 1000
    return {"routing_ms": routing_ms, "gateway_mib": _most_routing_bytes(directions) / MIB}


def _most_routing_bytes(directions: Directions) -> int:
    """Return what the gateway holds once it remembers all the prefixes that it can of every replica."""
    tracemalloc.start()
    admission = Admission(directions)
    for lane in admission.lanes.values():
        sizes = range(1 << 10, (1 << 10) + prefixes.KEPT_MARKS)
        marks = [prefixes.Mark(size_bytes, random.getrandbits(32)) for size_bytes in sizes]
        ticket = Ticket(find_marks=marks.copy)
        lane.enter(ticket, remembers_prefix=True)
        lane.leave(ticket)
    held_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return held_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("engines", "smg", "scale"))
    parser.add_argument("--engine", choices=contestants.CPU_SETUPS, default="sglang")
    arguments = parser.parse_args()
    if arguments.part == "scale":
        publish("replicas-scale", {str(count): scale(count) for count in COUNTS})
        return
    if arguments.part == "smg":
        publish(f"replicas-smg-{arguments.engine}", against_smg(arguments.engine))
        return
    results: dict[str, Any] = {"load": dataclasses.asdict(AGENTS_LOAD)}
    for replicas in (2, 1):
        with Served(new_folder("replicas"), config_of(arguments.engine, replicas)) as served:
            results[f"agents_on_{replicas}"] = agents(served.ready())
            if replicas > 1:
                results["kill"] = kill(served)
        publish(f"replicas-{arguments.engine}", results)


if __name__ == "__main__":
    main()
