"""A request that kills the engine is known again, however its client sends it anew."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.faulty_engine import Rig, completion
from tests.support.serve import eventually
from tidegate.workers.gateway import content

ASKED = b'{"messages": [{"role": "user", "content": "caf\\u00e9"}], "seed": 7}'


@pytest.mark.parametrize(
    ("body", "is_same"),
    [
        ('{"seed":7,"messages":[{"content":"café","role":"user"}]}'.encode(), True),
        (ASKED[:-1] + b', "stream": true, "stream_options": {"include_usage": true}}', True),
        (ASKED[:-1] + b', "request_id": "2", "metadata": {"try": 2}}', True),
        (ASKED.replace(b"7", b"8"), False),
        (ASKED.replace(b'"user"', b'"user", "user": 1'), False),
    ],
)
def test_only_what_is_computed_tells_requests_apart(body, is_same):
    assert (content.digest("/v1/messages", body) == content.digest("/v1/messages", ASKED)) == is_same


def test_a_body_that_is_no_json_object_counts_by_its_bytes():
    bodies = [b"", b"[1]", b"[ 1]", b"\xff", b"[" * 100_000, b'{"a": "\\ud800"}', b'{"a": %s}' % (b"1" * 5000)]
    assert len({content.digest(path, body) for body in bodies for path in ("/a", "/b")}) == 2 * len(bodies)


@pytest.mark.parametrize(
    ("prompt", "is_parsed"),
    [("def f(a, b):\n    return a + b\n" * 100_000, True), ([7] * 9000, False)],
    ids=["text", "ids"],
)
def test_a_long_text_is_parsed_and_a_long_list_of_ids_is_not(prompt, is_parsed):
    bodies = [json.dumps({"prompt": prompt, "stream": stream}).encode() for stream in (True, False)]
    assert (content.digest("/", bodies[0]) == content.digest("/", bodies[1])) == is_parsed


def give_up_and_die(rig, tokens=0, unnoticed_s=0, **asked):
    engine = rig.boot(gate=tokens)
    with rig.send(completion(prompt="killer", max_tokens=10, **asked)) as link:
        eventually(lambda: engine.running)
        received = b""
        while received.count(b"data:") < tokens + asked.get("opening_events", 0):
            received += link.recv(4096)
    eventually(lambda: rig.view().running == 0)
    rig.end("a fault", unnoticed_s=unnoticed_s)


def test_it_is_known_under_another_id_and_stream_flag():
    with Rig() as rig:
        for number in range(3):
            give_up_and_die(rig, stream=number == 1, request_id="x" * number)
        rig.boot()
        assert rig.ask("/v1/completions", json.dumps({"max_tokens": 10, "prompt": "killer"}, indent=1))[0] == 500


def test_events_that_come_before_the_prefill_do_not_clear_it():
    with Rig() as rig:
        for _ in range(3):
            give_up_and_die(rig, stream=True, opening_events=2)
        rig.boot()
        assert rig.complete("killer", opening_events=2)[0] == 500


@pytest.mark.parametrize(("unnoticed_s", "status"), [(120, 500), (0, 200)], ids=["a stall", "a later crash"])
def test_a_stream_whose_client_left_after_some_tokens_is_blamed_only_for_a_stall(unnoticed_s, status):
    with Rig() as rig:
        for _ in range(3):
            give_up_and_die(rig, tokens=2, unnoticed_s=unnoticed_s, stream=True)
        rig.boot()
        assert rig.complete("killer")[0] == status


def test_a_body_too_large_to_keep_waits_out_a_probation_on_an_engine_that_serves():
    with Rig(max_held_bytes=10_000) as rig, ThreadPoolExecutor() as pool:
        rig.boot(gate=0)
        suspect = pool.submit(rig.complete)
        for _ in range(2):
            eventually(lambda: rig.engine.running)
            rig.end("a fault")
            rig.boot(gate=0)
        eventually(lambda: rig.engine.running)
        large = pool.submit(rig.complete, "b" * 20_000)
        eventually(lambda: large.done() or rig.view().held == 1)
        rig.engine.gate = 10
        assert (suspect.result()[0], large.result()[0]) == (200, 200)
