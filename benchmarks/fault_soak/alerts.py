"""Faults that only slow the engine down. They must raise an alert in a real Prometheus, and restart nothing."""

import contextlib
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.fault_soak.soak import Faults, Soak, Status, seconds_since
from tests.support import prometheus, streams, wear
from tests.support.faults import injected
from tests.support.serve import eventually, prompt_of
from tidegate.adapters.activity.symptoms import HEAD_TOKENS
from tidegate.controller.replica.clocks import SLOW_FOR_S
from tidegate.workers.node.network import free_port

SPEEDUP = 20  # of every duration in the alerts' rules
MISSES_RANGE_S = 15 * 60 / SPEEDUP
SLOW_MHZ = 700

Labels = dict[str, str]


@contextlib.contextmanager
def watching(soak: Soak, alert: str) -> Iterator[Callable[[], list[Labels]]]:
    """Yield a function that returns the alert's firing instances."""
    listen = f"127.0.0.1:{free_port()}"
    folder = Path(tempfile.mkdtemp(prefix=alert, dir=soak.served.folder))

    def firing() -> list[Labels]:
        series = prometheus.query(listen, f'ALERTS{{alertname="{alert}", alertstate="firing"}}')
        return [instance["metric"] for instance in series]

    with prometheus.running(folder, listen, soak.served.metrics_address, prometheus.faster_alerts(SPEEDUP)):
        yield firing


def faults(soak: Soak) -> Faults:
    """Call this while the engine is undisturbed."""
    served = soak.served
    long_request = {"prompt": prompt_of(HEAD_TOKENS + 64, seed=50), "max_tokens": 8, "temperature": 0}
    expected = streams.undisturbed(served, [long_request])

    def clock_notes() -> list[str]:
        return [note for note in served.json("status")["notes"] if "MHz" in note]

    def slow_a_gpu(before: Status) -> None:
        node = before["ranks"][1]["node"]
        with watching(soak, "TidegateGpuSlow") as firing:
            assert served.metric("tidegate_gpu_slow") == {0: 0, 1: 0}
            with injected(served, clock_of_gpu_1=SLOW_MHZ):
                started = time.monotonic()
                (note,) = eventually(clock_notes, 2 * SLOW_FOR_S, every_s=1)
                noted_after_s = seconds_since(started)
                (labels,) = eventually(firing, every_s=1)
            soak.result["slow_gpu"] = {"note_after_s": noted_after_s, "alert_after_s": seconds_since(started)}
            assert f"rank 1 on {node} runs at {SLOW_MHZ} of" in note, note
            assert (labels["rank"], labels["node"]) == ("1", node), labels
            eventually(lambda: not clock_notes() and not firing(), every_s=1)
        assert served.json("status")["generation"] == before["generation"]

    def share_a_prefix() -> None:
        soak.compare(streams.undisturbed(served, [long_request]), expected)
        time.sleep(1)

    def stop_hitting(before: Status) -> None:
        with watching(soak, "TidegatePrefixCacheMisses") as firing:

            def fires_after_a_prompt() -> bool:
                share_a_prefix()
                return bool(firing())

            started = time.monotonic()
            while time.monotonic() < started + MISSES_RANGE_S:
                assert not fires_after_a_prompt(), "the alert fires though the cache hits"
            with injected(served, missing=""):
                wear.switch(served)
                started = time.monotonic()
                eventually(fires_after_a_prompt, 3 * MISSES_RANGE_S)
            soak.result["cache_misses_alert_after_s"] = seconds_since(started)
            wear.switch(served)
            eventually(lambda: not fires_after_a_prompt())
        assert served.json("status")["generation"] == before["generation"]

    return {"a GPU runs at a low clock": slow_a_gpu, "the prefix cache stops hitting": stop_hitting}
