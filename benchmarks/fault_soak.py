"""Streams of every kind through one fault after another: SGLang at TP2 on two workers, on the CPU."""

import argparse
import contextlib
import itertools
import re
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import openai
import psutil
import yaml

from benchmarks.harness import RUNS, device_config, new_folder, publish
from tests.support import leaving, nans, streams
from tests.support.faults import injected
from tests.support.models import make_llama
from tests.support.serve import BOOT_TIMEOUT_S, Served, agent_of, engine_of, eventually, launchers, named
from tidegate.workers.node import network

CLIENTS, STALL_S = 8, 16

Status = dict[str, Any]


def faults(served: Served, result: dict[str, Any]) -> dict[str, Callable[[Status], object]]:
    def rank(now: Status, number: int) -> psutil.Process:
        return psutil.Process(now["ranks"][number]["pid"])

    def engine(now: Status) -> list[psutil.Process]:
        return engine_of(rank(now, 0).pid)

    def freeze_agent(now: Status) -> None:
        (agent := agent_of(rank(now, 0).pid)).suspend()
        time.sleep(STALL_S)
        agent.resume()

    def apply_what_does_not_boot(_: Status) -> None:
        config = yaml.safe_load((served.folder / "tidegate.yaml").read_text())
        (new := served.folder / "new.yaml").write_text(
            yaml.safe_dump(config | {"env": config["env"] | {"FAULT_AT_BOOT": 1}})
        )
        assert "the last one serves again" in served.cli("apply", new).stderr

    def kill_gateway(now: Status) -> None:
        result["gateway_killed_at"] = started = time.monotonic()
        psutil.Process(now["gateway"]["pid"]).kill()
        eventually(lambda: network.answers(f"http://{served.listen}/v1/models", 10), every_s=0.01)
        result["gateway_back_after_s"] = round(time.monotonic() - started, 2)

    return {
        "a rank is killed": lambda now: rank(now, 1).kill(),
        "the controller is killed": lambda now: psutil.Process(now["controller_pid"]).kill(),
        "a rank freezes": lambda now: rank(now, 0).suspend(),
        "the gateway is killed": kill_gateway,
        "an actor is killed": lambda _: named(served.processes(), "ray::Worker")[0].kill(),
        "the raylet is killed": lambda _: named(served.processes(), "raylet")[0].kill(),
        "the GCS is killed": lambda _: named(served.processes(), "gcs_server")[0].kill(),
        "restart": lambda _: served.cli("restart", "--no-wait"),
        "the engine's HTTP server is killed": lambda now: launchers(engine(now))[0].kill(),
        "the agent freezes": freeze_agent,
        "the detokenizer freezes": lambda now: next(p for p in engine(now) if "detoken" in str(p.cmdline())).suspend(),
        "an apply rolls back": apply_what_does_not_boot,
    }


def silent_faults(
    served: Served, result: dict[str, Any], outcomes: Counter[str]
) -> dict[str, Callable[[Status], object]]:
    """Return the faults that end no process by themselves. Call this while the engine is undisturbed."""
    victims = nans.sharing_a_prefix(seed=1)
    expected = streams.undisturbed(served, victims)

    def await_failure(now: Status) -> None:
        eventually(lambda: served.json("status")["failures"] != now["failures"], BOOT_TIMEOUT_S, every_s=1)

    def poison(name: str, **fault: Any) -> None:
        with nans.injected(served, **fault):
            reads = streams.undisturbed(served, victims)
        outcomes.update("right" if read == wanted else "wrong" for read, wanted in zip(reads, expected, strict=True))
        time.sleep(2)  # for the ranks' next readings
        result.setdefault("nan_counts_since_launch", {})[name] = nans.counts(served)

    def leave() -> None:
        with contextlib.ExitStack() as connections:
            for is_stream in (True, False) * 2:
                body = leaving.LONG | {"stream": is_stream}
                connections.enter_context(leaving.asking(served.listen, served.model, body))
            time.sleep(2)

    def miss_disconnects(_: Status) -> None:
        before = leaving.logged_aborts(served)
        with injected(served, deaf="", slow=0.02):
            leave()
            started = time.monotonic()
            eventually(lambda: leaving.logged_aborts(served) >= before + 4)
        result["left_clients_aborted_after_s"] = round(time.monotonic() - started, 1)

    def ignore_aborts(now: Status) -> None:
        with injected(served, stubborn="inf", slow=0.02):
            leave()
            await_failure(now)

    def compile_long(_: Status) -> None:
        with injected(served, compiling=2 * STALL_S):
            eventually(lambda: not (served.folder / "compiling").exists(), 4 * STALL_S)

    def scramble(_: Status) -> None:
        with injected(served, scrambled=""):
            served.cli("restart", "--no-wait")
            eventually(lambda: "from the reference, where" in served.output, BOOT_TIMEOUT_S)

    return {
        "NaN in one request's logits": lambda _: poison("logits", place="logits"),
        "NaN in a cached block": lambda _: poison("cache", place="cache"),
        "the engine misses that clients have left": miss_disconnects,
        "a rank compiles for twice the stall timeout": compile_long,
        "NaN until the engine is restarted": lambda _: poison("until a restart", times=10**9),
        "the engine ignores aborts": ignore_aborts,
        "a boot has a scrambled layer": scramble,
    }


def await_turn(served: Served, due: float) -> Status:
    """The back-off is skipped, and a fault is late if the engine is not back by then."""
    ready_since = None

    def turn() -> Status | None:
        nonlocal ready_since
        now: Status = yaml.safe_load(served.cli("status", "--json").stdout) or {"state": "", "detail": ""}
        if (wait := re.search(r"launching again in (\d+) s", now["detail"])) and int(wait[1]) >= 10:
            served.cli("restart", "--no-wait")
        ready_since = (ready_since or time.monotonic()) if now["state"] == "ready" else None
        return now if ready_since and time.monotonic() > max(due, ready_since + 10) else None

    status: Status = eventually(turn, BOOT_TIMEOUT_S, every_s=2)
    return status


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every-s", type=float, default=60, help=f"between faults; a stall takes {STALL_S} s to show")
    every_s = parser.parse_args().every_s
    folder, python = new_folder("fault-soak"), device_config("sglang", "cpu")["python"]
    settings = {"parallel": {"tp": 2, "nodes": 2}, "stall_timeout_s": STALL_S, "drain_timeout_s": 0}
    config = streams.config("sglang", make_llama(python, RUNS / "chat-llama", "chat"), folder, **settings)
    config = leaving.with_faults(config, folder)
    asked, over = list(streams.requests("sglang", CLIENTS)), threading.Event()
    outcomes, result = Counter[str](), dict[str, Any]()

    def client(number: int) -> None:
        with streams.client(served) as official:
            for _ in itertools.takewhile(lambda _: not over.is_set(), itertools.count()):
                started = time.monotonic()
                try:
                    is_right = streams.read(official, served.model, asked[number]) == expected[number]
                    outcomes["right" if is_right else "wrong"] += 1
                except Exception as error:  # a cut connection comes as the HTTP library's own
                    was_open = started - 0.1 < result.get("gateway_killed_at", 0) and not isinstance(
                        error, openai.APIStatusError
                    )
                    outcomes["open when the gateway was killed" if was_open else f"failed: {error!r}"] += 1

    with Served(folder, config) as served, ThreadPoolExecutor(CLIENTS) as pool:
        expected = streams.undisturbed(served.ready(), asked)
        strikes = silent_faults(served, result, outcomes) | faults(served, result)
        clients, started = [pool.submit(client, number) for number in range(CLIENTS)], time.monotonic()
        try:
            now = await_turn(served, started)
            for name, strike in strikes.items():
                due, generation = time.monotonic() + every_s, now["generation"]
                result.setdefault("faults_at_s", {})[name] = round(time.monotonic() - started)
                strike(now)
                now = await_turn(served, due)
                result.setdefault("launches_after", {})[name] = now["generation"] - generation
        finally:
            over.set()
        for finished in clients:
            finished.result()
    del result["gateway_killed_at"]
    minutes = round((time.monotonic() - started) / 60, 1)
    publish("fault-soak", result | {"minutes": minutes, "generations": now["generation"], "streams": outcomes})


if __name__ == "__main__":
    main()
