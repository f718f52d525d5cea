"""Relays 256 streams of a mock engine through this checkout's gateway and through that of another commit, in turns."""

import argparse
import contextlib
import json
import multiprocessing
import os
import select
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from benchmarks.harness import ROOT, RUNS, publish
from benchmarks.relay import mock_engine
from benchmarks.relay.mock_engine import CLOCK_KEY, STREAMS, Load
from tests.support.serve import eventually
from tidegate.workers.node.network import free_port

LOADS = {
    "flood": Load(steps=120, events_per_write=50),
    "flood_without_notes": Load(steps=120, events_per_write=50, has_notes=False),
    "paced": Load(steps=400, step_s=0.025, event_s=50e-6),
    "paced_with_logprobs": Load(steps=100, step_s=0.075, event_s=200e-6, top_logprobs=20),
}
SILENCE_S = 60
_BODY = b'{"messages": [{"role": "user", "content": "the tide"}], "stream": true}'
_REQUEST = b"POST /v1/chat/completions HTTP/1.1\r\nHost: h\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%s"


@dataclass(frozen=True)
class Way:
    """How the clients reach the mock engine."""

    port: int
    engine_port: int
    pid: int | None = None  # of the gateway

    def cpu_s(self) -> float:
        return sum(psutil.Process(self.pid).cpu_times()[:2]) if self.pid else 0


@contextlib.contextmanager
def gateway_of(checkout: Path) -> Iterator[Way]:
    with tempfile.TemporaryDirectory() as folder:
        (package := Path(folder, "tidegate")).mkdir()
        for name in ("adapters", "controller", "workers"):
            (package / name).symlink_to(checkout / name)
        command = [sys.executable, "-P", str(Path(__file__).with_name("hold_gateway.py"))]
        env = os.environ | {"PYTHONPATH": f"{folder}{os.pathsep}{checkout}"}
        with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
            assert holder.stdout is not None
            yield Way(**json.loads(holder.stdout.readline()))


@contextlib.contextmanager
def exported(commit: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(["git", "archive", commit], cwd=ROOT, check=True, capture_output=True).stdout
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        yield Path(folder)


def read_streams(port: int) -> list[tuple[int, int, bytes]]:
    """Returns the stream, the time and the data of each read. It parses nothing meanwhile, so that it keeps up."""
    links, reads = {}, []
    with select.epoll() as poll:
        for _ in range(STREAMS):
            link = socket.create_connection(("127.0.0.1", port))
            link.sendall(_REQUEST % (len(_BODY), _BODY))
            links[link.fileno()] = link
            poll.register(link, select.EPOLLIN)
        while links:
            ready = poll.poll(SILENCE_S)
            assert ready, "the streams have stalled"
            for stream, _ in ready:
                if data := links[stream].recv(64 << 10):
                    reads.append((stream, time.monotonic_ns(), data))
                else:
                    links.pop(stream).close()
    return reads


def delays_ms(reads: list[tuple[int, int, bytes]]) -> list[float]:
    """Returns the time that each event took from the engine's write to the client's read."""
    unfinished: dict[int, bytes] = {}
    delays = []
    for stream, read_ns, data in reads:
        *events, unfinished[stream] = (unfinished.get(stream, b"") + data).split(b"\n\n")
        for event in events:
            if written_ns := event.partition(CLOCK_KEY)[2].partition(b"}")[0]:
                delays.append((read_ns - int(written_ns)) / 1e6)
    return delays


def run_round(way: Way, load: Load) -> dict[str, float]:
    engine = multiprocessing.Process(target=mock_engine.serve, args=(way.engine_port, load), daemon=True)
    engine.start()
    eventually(lambda: any(link.status == "LISTEN" for link in psutil.Process(engine.pid).net_connections()))
    cpu_before_s = way.cpu_s()
    reads = read_streams(way.port)
    cpu_s = way.cpu_s() - cpu_before_s
    engine.join()
    delays, wall_s = delays_ms(reads), (reads[-1][1] - reads[0][1]) / 1e9
    assert len(delays) == STREAMS * load.steps * load.events_per_write, "events are missing"
    percentiles = statistics.quantiles(delays, n=100)
    return {
        "cpu_us_per_event": cpu_s * 1e6 / len(delays),
        "events_per_s": len(delays) / wall_s,
        "median_delay_ms": percentiles[49],
        "p99_delay_ms": percentiles[98],
    }


def compare(ways: dict[str, Way], load: Load, rounds: int) -> dict[str, Any]:
    """Returns each way's medians over the rounds, and the ratios of this checkout's rates to the baseline's."""
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in ways}
    for number in range(rounds):
        for name in sorted(ways, reverse=number % 2 == 1):
            runs[name].append(run_round(ways[name], load))
    medians = {
        name: {figure: round(statistics.median(run[figure] for run in runs[name]), 2) for figure in runs[name][0]}
        for name in ways
    }
    current, baseline = medians["current"], medians["baseline"]
    return medians | {
        "ratio_per_cpu_second": round(baseline["cpu_us_per_event"] / current["cpu_us_per_event"], 2),
        "ratio_per_second": round(current["events_per_s"] / baseline["events_per_s"], 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", default="140ae30", help="a commit")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=LOADS, default=list(LOADS))
    options, direct_port = parser.parse_args(), free_port()
    RUNS.mkdir(parents=True, exist_ok=True)
    with exported(options.baseline) as checkout, gateway_of(checkout) as baseline, gateway_of(ROOT) as current:
        ways = {"direct": Way(direct_port, direct_port), "baseline": baseline, "current": current}
        results = {name: compare(ways, LOADS[name], options.rounds) for name in options.only}
    publish("relay", {"baseline": options.baseline, **results})


if __name__ == "__main__":
    main()
