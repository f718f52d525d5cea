"""The router `smg`, with the manual's flags, in front of two real gateways. Their engines are stand-ins."""

import contextlib
import json
import re
import shlex
import subprocess
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.faulty_engine import Rig, counted
from tests.support.scripts import ROOT
from tests.support.serve import eventually, require_isolation
from tidegate.workers.node import network

pytestmark = pytest.mark.slow
KILLER = {"model": "org/m", "prompt": "killer", "max_tokens": 10}


def documented_flags():
    command = re.search(r"^smg launch (.*?)\n```", (ROOT / "docs/replicas.md").read_text(), re.DOTALL | re.MULTILINE)
    words = shlex.split(command[1].replace("\\\n", ""))
    return words[words.index("--policy") : words.index("--worker-urls")]


@contextlib.contextmanager
def router(rigs, flags):
    require_isolation()
    port = network.free_port()
    listeners = f"--host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {network.free_port()}"
    urls = [f"http://{rig.listen}" for rig in rigs]
    command = [Path(sys.executable).with_name("smg"), "launch", *listeners.split(), *flags, "--worker-urls", *urls]

    def ask(body):
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"http://127.0.0.1:{port}/v1/completions", json.dumps(body).encode(), headers)
        try:
            with urllib.request.urlopen(request, timeout=60) as response:
                return response.status, response.read()
        except urllib.error.HTTPError as error:
            return error.code, error.read()

    def both_serve():
        with contextlib.suppress(OSError):
            workers = network.get_json(f"http://127.0.0.1:{port}/workers", 5, 1 << 20)["workers"]
            return [worker["is_healthy"] for worker in workers] == [True, True]

    with subprocess.Popen(command) as process:
        try:
            eventually(both_serve, every_s=0.5)
            yield ask
        finally:
            process.kill()


def die_until_refused(rig):
    for _ in range(3):
        eventually(lambda: rig.engine.arrivals)
        rig.end("a fault")
        rig.boot(gate=0)


@pytest.mark.parametrize("has_retries", [False, True])
def test_only_without_its_retries_does_a_fatal_request_stay_at_one_gateway(has_retries):
    flags = [flag for flag in documented_flags() if not (has_retries and flag == "--disable-retries")]
    with Rig() as first, Rig() as second, ThreadPoolExecutor() as pool:
        first.boot(gate=0), second.boot(gate=0)
        with router([first, second], flags) as ask:
            answer = pool.submit(ask, KILLER)
            victim = eventually(lambda: next((rig for rig in (first, second) if rig.engine.arrivals), None))
            other = second if victim is first else first
            other.engine.gate = 10
            die_until_refused(victim)
            status, body = answer.result(60)
            if has_retries:
                assert other.engine.arrivals == ["killer"]
            else:
                assert status == 500 and b"fatal" in body and victim.view().failed_total["fatal"] == 1
                assert other.engine.arrivals == []


def test_a_stream_through_it_outlasts_the_death_of_its_engine():
    with Rig() as first, Rig() as second, ThreadPoolExecutor() as pool:
        first.boot(gate=4), second.boot(gate=4)
        with router([first, second], documented_flags()) as ask:
            answer = pool.submit(ask, {"model": "org/m", "prompt": "a", "max_tokens": 10, "stream": True})
            victim = eventually(lambda: next((rig for rig in (first, second) if rig.view().first_tokens_s), None))
            victim.end("a fault")
            victim.boot()
            _, body = answer.result(60)
    events = [json.loads(line[5:]) for line in body.splitlines() if line.startswith(b"data: {")]
    assert "".join(event["choices"][0]["text"] for event in events) == counted(10)
