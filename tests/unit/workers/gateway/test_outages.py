"""What clients get from the gateway's process while engines come and go."""

import dataclasses
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.faulty_engine import ALLOWED_ORIGIN, Rig, completion, counted
from tests.support.serve import eventually
from tidegate.workers.gateway.directions import Gate
from tidegate.workers.gateway.refusals import engine_error
from tidegate.workers.node import network


@pytest.fixture
def pool():
    with ThreadPoolExecutor(32) as pool:
        yield pool


def test_requests_wait_in_order_while_health_tells_the_truth(pool):
    with Rig() as rig:
        answers = []
        for number in range(8):
            answers.append(pool.submit(rig.complete, str(number)))
            eventually(lambda: rig.view().held == len(answers))
        assert [rig.ask(path)[0] for path in ("/health", "/liveness", "/ping", "/metrics")] == [503] * 4
        engine = rig.boot()
        assert [answer.result()[0] for answer in answers] == [200] * 8 and rig.ask("/health")[0] == 200
        assert engine.arrivals == list("01234567") and rig.view().held_total == 8


@pytest.mark.parametrize(
    ("bounds", "kind"),
    [({"hold_s": 0.2}, "timed_out"), ({"max_held_requests": 0}, "full"), ({"max_held_bytes": 1000}, "full")],
)
@pytest.mark.parametrize("stream", [False, True])
def test_past_a_bound_a_request_gets_a_503_with_retry_after(bounds, kind, stream):
    with Rig(**bounds) as rig:
        status, headers, body = rig.complete("a" * 2000, stream=stream)
        assert (status, headers["Retry-After"], json.loads(body)["error"]["type"]) == (503, "10", kind)
        assert (rig.view().failed_total[kind], rig.view().kept_bytes) == (1, 0)
        rig.boot()
        assert rig.complete("a" * 500_000, stream=stream)[0] == 200


def test_a_held_stream_gets_comments_and_a_request_that_only_mentions_streams_keeps_its_status(pool):
    with Rig() as rig:
        decoy = json.dumps({"prompt": '"stream": true', "tool": {"stream": True}})
        other = pool.submit(rig.ask, "/v1/other?status=401", decoy)
        paths = ("/api/generate", "/v1/messages/count_tokens", "/v1/embeddings")
        plain = [pool.submit(rig.ask, path, '{"stream": true}') for path in paths]
        eventually(lambda: rig.view().held == 4)
        body = json.dumps({"prompt": "}", "tool": {}, "max_tokens": 3, "stream": True})
        with rig.asking("/v1/completions", body) as response:
            assert response.status == 200 and response.readline().startswith(b": waiting")
            rig.boot()
            assert response.read().count(b"data: ") == 4 and other.result()[0] == 401
            assert {answer.result()[1].get_content_type() for answer in plain} == {"application/json"}


@pytest.mark.parametrize("tells_first", [False, True], ids=["it is killed", "it sends errors"])
def test_cut_requests_are_finished_by_the_next_generation(pool, tells_first):
    with Rig() as rig:
        engine = rig.boot(gate=4)
        stream, whole = pool.submit(rig.stream, "a"), pool.submit(rig.complete, "b")
        eventually(lambda: engine.sent_tokens == 4 and len(engine.running) == 2 and sum(rig.view().first_tokens))
        if tells_first:
            engine.healthy = False
            eventually(lambda: not engine.running)
        rig.end("a rank has ended")
        eventually(lambda: rig.view().held == 2)
        rig.boot()
        text, ids, error = stream.result()
        assert (text, len(ids), error) == (counted(10), 1, None) and counted(10).encode() in whole.result()[2]
        assert rig.view().resumed_total == {"sent_again": 1, "continued": 1} and sum(rig.view().first_tokens) == 1


def test_requests_are_held_though_no_controller_has_seen_the_death(pool):
    with Rig() as rig:
        rig.boot().kill()
        answer = pool.submit(rig.stream)
        eventually(lambda: rig.view().held)
        assert rig.ask("/health")[0] == 503
        rig.boot()
        assert answer.result()[0] == counted(10)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [({"notes": False}, {}, "no token ids"), ({}, {"model": "other"}, "another model")],
)
def test_a_stream_that_cannot_go_on_rightly_ends_with_an_error_that_says_so(pool, first, second, message):
    with Rig() as rig:
        rig.boot(gate=4, **first)
        answer = pool.submit(rig.stream)
        eventually(lambda: sum(rig.view().first_tokens) and rig.engine.sent_tokens == 4)
        rig.end()
        rig.boot(**second)
        text, _, error = answer.result()
        assert text == counted(4) and error["type"] == "not_resumable" and message in error["message"]


def test_after_two_deaths_the_suspects_are_halved_and_only_the_killer_fails(pool):
    with Rig() as rig:
        rig.boot(gate=0)
        answers = []
        for name in ("killer", "bystander"):
            answers.append(pool.submit(rig.complete, name))
            eventually(lambda: len(rig.engine.running) == len(answers))
        for reason in (None, "first", None, "second"):  # a restart is no death
            eventually(lambda: len(rig.engine.running) == 2)
            rig.end(reason)
            eventually(lambda: rig.view().held == 2)
            rig.boot(gate=0)
        answers.append(pool.submit(rig.complete, "late"))
        eventually(lambda: rig.view().held == 2 and rig.engine.arrivals == ["killer"])
        rig.end("rank 1: illegal memory access")
        status, headers, body = answers[0].result()
        assert (status, headers["X-Should-Retry"]) == (500, "false") and b"illegal memory access" in body
        engine = rig.boot()
        assert [answer.result()[0] for answer in answers[1:]] == [200, 200] and engine.arrivals == ["bystander", "late"]


@pytest.mark.parametrize(
    ("max_held_bytes", "tokens", "is_resumed"),
    [(1 << 20, 40, True), (100_000, 20, True), (100_000, 40, False)],
    ids=["there is room", "it is small", "it is large and there is no room"],
)
def test_a_journal_with_logprobs_is_counted_and_bounded(max_held_bytes, tokens, is_resumed):
    with Rig(max_held_bytes=max_held_bytes) as rig:
        engine = rig.boot(gate=tokens)
        body = json.dumps({"prompt": "a", "max_tokens": 50, "stream": True, "scores": [-0.5] * 2000})
        with rig.asking("/v1/completions", body) as response:
            while b'"%d "' % (tokens - 1) not in response.readline():
                assert engine.running
            assert rig.view().kept_bytes > tokens * 10_000 if is_resumed else rig.view().kept_bytes == 0
            rig.end()
            rig.boot()
            assert (b'"49 "' if is_resumed else b"within gateway.max_held_bytes") in response.read()
        eventually(lambda: rig.view().kept_bytes == 0)


def test_lost_nodes_are_held_against_no_request(pool):
    with Rig() as rig:
        rig.boot(gate=4)
        answers = [pool.submit(rig.stream, str(number)) for number in range(20)]
        for _ in range(4):
            eventually(lambda: len(rig.engine.running) == 20, timeout_s=4)
            rig.end("the worker is lost", counts=False)
            rig.boot(gate=4)
        rig.engine.gate = 10
        assert [answer.result()[0] for answer in answers] == [counted(10)] * 20


@pytest.mark.parametrize("leaves_first", [False, True], ids=["it gives up while held", "it gives up before the death"])
def test_a_killer_that_is_sent_anew_is_known_again_until_another_config_is_applied(leaves_first):
    with Rig() as rig:
        for _ in range(3):
            engine = rig.boot(gate=0)
            with rig.send(completion(prompt="killer", max_tokens=10)) as link:
                eventually(lambda: rig.engine.running)
                if leaves_first:
                    link.close()
                    eventually(lambda: rig.view().running == 0)
                rig.end("illegal memory access")
            eventually(lambda: rig.view().kept_bytes == 0)
        assert rig.complete("killer")[0] == 500
        engine = rig.boot()
        status, _, body = rig.complete("killer")
        assert status == 500 and b"illegal memory access" in body and engine.arrivals == []
        assert rig.complete("kilter")[0] == 200
        rig.more["config_id"] = "another"
        rig.view()
        assert rig.complete("killer")[0] == 200


def test_the_models_are_listed_during_a_restart_though_no_client_has_asked_before():
    with Rig() as rig:
        assert rig.ask("/v1/models")[0] == 503
        rig.boot()
        assert rig.stream()[0] == counted(10)
        rig.end()
        assert json.loads(rig.ask("/v1/models")[2])["data"] == [json.loads(rig.ask("/v1/models/org/m")[2])]
        assert rig.ask("/v1/models/other")[0] == 404 and rig.view().held_total == 0
        rig.upstream = dataclasses.replace(rig.upstream, generation=2, model="other")
        rig.view()
        assert rig.ask("/v1/models")[0] == 503


def test_a_browser_can_read_what_the_gateway_answers_and_a_late_error_is_the_engine_s_object():
    error = {"message": "too long", "type": "BadRequestError", "code": 400, "param": "prompt"}
    origin, preflight = {"Origin": ALLOWED_ORIGIN}, {"Access-Control-Request-Method": "POST"}
    with Rig(max_body_bytes=1000) as rig:
        rig.boot()
        rig.ask("/v1/other", method="OPTIONS", headers=origin | preflight)
        rig.end()
        answers = [
            rig.ask("/v1/completions", method="OPTIONS", headers=origin | preflight),
            rig.ask("/v1/completions", "a" * 2000, headers=origin),
            rig.ask("/health", headers={"Origin": "http://other.example"}),
        ]
        allowed = [(status, headers["Access-Control-Allow-Origin"]) for status, headers, _ in answers]
        assert allowed == [(200, ALLOWED_ORIGIN), (413, ALLOWED_ORIGIN), (503, None)]
        body = json.dumps({"stream": True, "refusal": {"error": error}})
        with rig.asking("/v1/completions", body, headers=origin | {"X-Request-Id": "7"}) as response:
            assert response.headers["Access-Control-Allow-Origin"] == ALLOWED_ORIGIN
            assert response.headers["X-Request-Id"] == "7"
            rig.boot()
            assert b"data: %s\n" % json.dumps({"error": error}).encode() in response.read()


@pytest.mark.parametrize(
    ("body", "kind", "message"),
    [
        (b'{"object": "error", "message": "too long", "type": "BadRequest", "code": 400}', "BadRequest", "too long"),
        (
            b'{"type": "error", "error": {"type": "invalid_request_error", "message": "no"}}',
            "invalid_request_error",
            "no",
        ),
        (b'{"error": "Unauthorized"}', "engine_error", "Unauthorized"),
        (b"[1]", "engine_error", "400: [1]"),
        (b"\xff", "engine_error", "400"),
    ],
)
def test_a_late_error_of_any_form_becomes_an_error_object(body, kind, message):
    error = engine_error(400, body).error
    assert (error["type"], error["code"]) == (kind, 400) and message in error["message"]


def test_a_drain_admits_nothing_and_ends_with_the_last_request(pool):
    with Rig() as rig:
        engine = rig.boot(gate=4)
        running = pool.submit(rig.stream, "running")
        eventually(lambda: engine.running)
        rig.gate = Gate.HOLDING
        assert rig.view().running == 1
        rig.gate, late = Gate.HOLDING, pool.submit(rig.complete, "late")
        eventually(lambda: rig.view().held)
        assert (rig.ask("/health")[0], rig.ask("/metrics")[0]) == (503, 200)
        assert not rig.link.drain() and late.result()[0] == 503
        engine.gate = 10
        assert running.result()[0] == counted(10) and eventually(lambda: rig.link.drain())
        assert engine.arrivals == ["running"]


def test_a_killed_gateway_is_replaced_with_no_controller_and_no_connection_refused():
    with Rig() as rig:
        rig.boot()
        (gateway := psutil.Process(rig.view().pid)).kill()
        eventually(lambda: not gateway.is_running())
        assert rig.stream()[0] == counted(10)


@pytest.mark.slow
def test_a_frozen_gateway_is_replaced():
    with Rig() as rig:
        rig.boot()
        psutil.Process(pid := rig.view().pid).suspend()
        assert rig.stream()[0] == counted(10) and rig.view().pid != pid


def test_closing_the_gateway_answers_those_that_wait_and_frees_the_port(pool):
    with Rig() as rig:
        pid, waiting = rig.view().pid, pool.submit(rig.complete)
        eventually(lambda: rig.view().held)
        rig.link.end()
        assert waiting.result()[0] == 503 and eventually(lambda: not psutil.pid_exists(pid))
        network.try_bind(rig.listen)


def test_a_port_that_is_taken_is_a_problem_until_it_is_free():
    rig = Rig()
    with socket.create_server(("127.0.0.1", rig.listen.port)):
        assert "Address already in use" in rig.view().problem
    with rig:
        assert rig.ask("/health")[0] == 503
