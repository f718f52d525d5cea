"""The router `smg`, with the manual's flags, in front of two real gateways. Their engines are stand-ins."""

import json
import urllib.error
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.faulty_engine import Rig, counted
from tests.support.serve import eventually
from tests.support.smg import documented_flags, router

pytestmark = pytest.mark.slow
KILLER = {"model": "org/m", "prompt": "killer", "max_tokens": 10}


def ask(front, body):
    try:
        with front.open("/v1/completions", body) as response:
            return response.status, response.read()
    except urllib.error.HTTPError as error:
        return error.code, error.read()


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
        with router([first, second], "org/m", flags) as front:
            answer = pool.submit(ask, front, KILLER)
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
        with router([first, second], "org/m", documented_flags()) as front:
            answer = pool.submit(ask, front, {"model": "org/m", "prompt": "a", "max_tokens": 10, "stream": True})
            victim = eventually(lambda: next((rig for rig in (first, second) if rig.view().first_tokens_s), None))
            victim.end("a fault")
            victim.boot()
            _, body = answer.result(60)
    events = [json.loads(line[5:]) for line in body.splitlines() if line.startswith(b"data: {")]
    assert "".join(event["choices"][0]["text"] for event in events) == counted(10)
