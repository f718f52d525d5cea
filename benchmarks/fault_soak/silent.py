"""Faults that end no process by themselves: wrong answers, clients that have left, and an engine that stands still."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.fault_soak.soak import STALL_S, Faults, Soak, Status, seconds_since
from tests.support import leaving, nans, streams, wear
from tests.support.faults import injected
from tests.support.serve import BOOT_TIMEOUT_S, eventually

WAITING_STREAMS, WEDGED_STEP_S = 200, 5


def faults(soak: Soak) -> Faults:
    """Call this while the engine is undisturbed."""
    served = soak.served
    victims = nans.sharing_a_prefix(seed=1)
    expected = streams.undisturbed(served, victims)
    short_request = {"prompt": "the tide", "max_tokens": 8, "temperature": 0}
    short_expected = streams.undisturbed(served, [short_request])

    def poison(name: str, **fault: Any) -> None:
        with nans.injected(served, **fault):
            reads = streams.undisturbed(served, victims)
        soak.compare(reads, expected)
        time.sleep(2)  # for the ranks' next readings
        soak.result.setdefault("nan_counts_since_launch", {})[name] = nans.counts(served)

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
        soak.result["left_clients_aborted_after_s"] = seconds_since(started)

    def ignore_aborts(now: Status) -> None:
        with injected(served, stubborn="inf", slow=0.02):
            leave()
            soak.await_failure(now)

    def compile_long(_: Status) -> None:
        with injected(served, compiling=2 * STALL_S):
            eventually(lambda: not (served.folder / "compiling").exists(), 4 * STALL_S)

    def scramble(_: Status) -> None:
        with injected(served, scrambled=""):
            served.cli("restart", "--no-wait")
            eventually(lambda: "from the reference, where" in served.output, BOOT_TIMEOUT_S)

    def wedge(now: Status) -> None:
        def queued_requests() -> int:
            return int(served.json("status")["activity"]["queued_requests"])

        with ThreadPoolExecutor() as pool:
            with injected(served, wedged=WEDGED_STEP_S):
                started = time.monotonic()
                switch = pool.submit(wear.switch, served)
                eventually(lambda: (served.folder / "wedged-steps").exists())
                waiting = pool.submit(streams.undisturbed, served, [short_request] * WAITING_STREAMS)
                eventually(lambda: queued_requests() >= WAITING_STREAMS, STALL_S, every_s=1)
                failure = soak.await_failure(now, 4 * STALL_S)
            steps = len((served.folder / "wedged-steps").read_text().splitlines())
            soak.result["wedge"] = {"stall_after_s": seconds_since(started), "steps": steps, "why": failure["message"]}
            assert failure["cause"] == "stalled" and "its steps go on, but none of its" in failure["message"], failure
            soak.await_turn()
        switch.result()
        soak.compare(waiting.result(), short_expected * WAITING_STREAMS)

    return {
        "NaN in one request's logits": lambda _: poison("logits", place="logits"),
        "NaN in a cached block": lambda _: poison("cache", place="cache"),
        "the engine misses that clients have left": miss_disconnects,
        "a rank compiles for twice the stall timeout": compile_long,
        "NaN until the engine is restarted": lambda _: poison("until a restart", times=10**9),
        "the engine ignores aborts": ignore_aborts,
        "steps go on, but no request advances": wedge,
        "a boot has a scrambled layer": scramble,
    }
