"""The gateway's process as a proxy, and with clients that misbehave."""

import asyncio
import contextlib
import json
import time
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import psutil
import pytest

from tests.support.faulty_engine import Rig, completion, counted, status_of
from tests.support.serve import eventually

MAX_BODY_BYTES = 1 << 20


@pytest.fixture(scope="module")
def booted():
    with Rig(max_body_bytes=MAX_BODY_BYTES) as rig:
        rig.boot()
        yield rig


@pytest.fixture
def rig(booted):
    pid = booted.view().pid
    yield booted
    booted.engine.gate = 1 << 30
    assert booted.stream()[0] == counted(10)
    eventually(lambda: booted.view().kept_bytes == 0)
    assert (booted.view().pid, booted.view().problem) == (pid, "")


@pytest.mark.parametrize(
    ("method", "status"), [("GET", 307), ("POST", 401), ("PUT", 429), ("DELETE", 500), ("POST", 503)]
)
def test_a_route_passes_with_its_path_headers_and_status(rig, method, status):
    path = f"/a%2Fb/../c//d?status={status}&q=%20+%26"
    sent = {"Authorization": "Bearer key", "Host": "chat.example", "Content-Encoding": "gzip", "Content-Length": "3"}
    dropped = {"Connection": "X-Hop", "X-Hop": "1", "X-Tidegate-Journal": "2", "X-Forwarded-For": "192.0.2.9"}
    got, headers, body = rig.ask(path, b"abc", method, sent | dropped)
    seen = json.loads(body)
    assert (got, headers.get_all("Set-Cookie"), seen["method"], seen["path"]) == (status, ["a=1", "b=2"], method, path)
    added = {"Accept-Encoding": "identity", "X-Forwarded-For": "192.0.2.9, 127.0.0.1"}
    assert seen["headers"] == sent | added | ({"x-tidegate-journal": "0"} if method == "POST" else {})


def test_a_request_that_names_another_host_goes_to_the_engine_all_the_same(rig):
    assert json.loads(rig.ask(f"http://{rig.listen}/route")[2])["path"] == "/route"
    assert status_of(rig.send(f"CONNECT {rig.listen} HTTP/1.1\r\nHost: h\r\n\r\n".encode())) == 400


def test_head_chunked_bodies_and_expect(rig):
    status, headers, body = rig.ask("/route", method="HEAD")
    assert (status, body) == (200, b"") and int(headers["Content-Length"]) > 0
    assert json.loads(rig.ask("/route", iter([b"a" * 100_000] * 3))[2])["size"] == 300_000
    assert (
        status_of(rig.send(b"POST /a HTTP/1.1\r\nHost: h\r\nExpect: 100-continue\r\nContent-Length: 1\r\n\r\n")) == 100
    )


def test_a_websocket_passes(rig):
    async def talk():
        async with aiohttp.ClientSession() as session, session.ws_connect(f"http://{rig.listen}/socket") as link:
            await link.send_str("tide")
            return await link.receive_str()

    assert asyncio.run(talk()) == "TIDE" and eventually(lambda: rig.view().running == 0)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_aborts_its_request(rig, stream):
    rig.engine.gate = 2
    with rig.send(completion(max_tokens=10, stream=stream)):
        eventually(lambda: rig.engine.running)
    assert eventually(lambda: not rig.engine.running and rig.view().running == 0)


def test_a_client_that_stops_reading_stops_the_engine_from_writing(rig):
    before = rig.engine.sent_tokens

    def has_stopped():
        tokens = rig.engine.sent_tokens
        time.sleep(0.5)
        return rig.engine.sent_tokens == tokens > before

    with rig.send(completion(max_tokens=100_000, stream=True, padding=10_000)):
        eventually(has_stopped)
        assert rig.engine.sent_tokens - before < 10_000 and rig.stream("b")[0] == counted(10)


@pytest.mark.parametrize(
    ("raw", "status"),
    [
        (b"POST /a HTTP/1.1\r\nHost: h\r\nContent-Length: %d\r\n\r\n" % (MAX_BODY_BYTES + 1), 413),
        (b"POST /a HTTP/1.1\r\nHost: h\r\nTransfer-Encoding: chunked\r\n\r\n200000\r\n" + b"a" * (2 << 20), 413),
        (b"\x16\x03\x01\x02\x00\x01\x00\r\n\r\n", 400),
        (b"GET /a HTTP/1.1\r\nHost: h\r\nno colon\r\n\r\n", 400),
        (b"GET /a HTTP/1.1\r\nHost: h\r\nX: " + b"a" * 100_000 + b"\r\n\r\n", 400),
        (b"POST /a HTTP/1.1\r\nHost: h\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n", 400),
        (b"POST /a HTTP/1.1\r\nHost: h\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n", 400),
    ],
    ids=[
        "too large",
        "too large in chunks",
        "TLS",
        "a bad header",
        "a long header",
        "two lengths",
        "a bad chunk",
    ],
)
def test_what_is_oversized_or_malformed_is_refused(rig, raw, status):
    assert status_of(rig.send(raw)) == status


def test_slow_clients_are_refused_and_hold_up_no_one(rig):
    slow = [rig.send(raw) for raw in (b"", b"GET /a HTTP/1.1\r\nHo", completion(max_tokens=1)[:-5])]
    assert rig.stream()[0] == counted(10)
    assert [status_of(link) for link in slow] == [408] * 3


def test_it_has_no_file_to_write_a_prompt_to(rig):
    gateway = psutil.Process(rig.view().pid)
    assert gateway.open_files() == [] and gateway.rlimit(psutil.RLIMIT_CORE) == (0, 0)


@pytest.mark.parametrize("hogs", [b"", b"GET /health HTTP/1.1\r\nHost: h\r\n\r\n"], ids=["silent", "kept alive"])
def test_with_more_connections_than_descriptors_running_streams_go_on_and_new_ones_are_served(hogs):
    with Rig() as rig, ThreadPoolExecutor(8) as pool, contextlib.ExitStack() as links:
        engine, pid = rig.boot(gate=4), rig.view().pid
        psutil.Process(pid).rlimit(psutil.RLIMIT_NOFILE, (128, 128))
        running = pool.submit(rig.stream, "running")
        eventually(lambda: engine.running)
        for _ in range(150):
            links.enter_context(rig.send(hogs))
        assert rig.stream("new", gate=10)[0] == counted(10)
        rig.end("a rank has ended")
        rig.boot()
        assert running.result()[0] == counted(10) and (rig.view().pid, rig.view().problem) == (pid, "")


def test_requests_beyond_the_descriptors_wait_for_their_turn():
    with Rig() as rig:
        engine = rig.boot(gate=4)
        psutil.Process(rig.view().pid).rlimit(psutil.RLIMIT_NOFILE, (128, 128))
        links = [rig.send(completion(prompt=str(number), max_tokens=10)) for number in range(150)]
        eventually(lambda: len(engine.running) >= 40)
        engine.gate = 10
        assert [status_of(link) for link in links] == [200] * 150


def test_a_gateway_with_no_descriptor_left_cuts_no_stream():
    with Rig() as rig, ThreadPoolExecutor() as pool:
        engine, gateway = rig.boot(gate=4), psutil.Process(rig.view().pid)
        running = pool.submit(rig.stream)
        eventually(lambda: engine.running)
        limits = gateway.rlimit(psutil.RLIMIT_NOFILE)
        gateway.rlimit(psutil.RLIMIT_NOFILE, (3, limits[1]))
        time.sleep(0.5)
        engine.gate = 10
        assert running.result()[0] == counted(10)
        gateway.rlimit(psutil.RLIMIT_NOFILE, limits)
        assert rig.stream()[0] == counted(10) and eventually(lambda: rig.view().pid) == gateway.pid


def test_a_stream_gets_comments_before_the_engine_s_headers_and_none_ends_an_event(rig):
    rig.engine.late_headers, rig.engine.gate = True, 0
    assert rig.complete(stream=True, refusal={"message": "too long"})[0] == 400
    with rig.asking("/v1/completions", json.dumps({"prompt": "a", "max_tokens": 3, "stream": True})) as response:
        first_line, rig.engine.gate = response.readline(), 10
        events = (first_line + response.read()).split(b"\n\n")[:-1]
    assert first_line.startswith(b": ") and len(events) == 4 and all(b"data: " in event for event in events)
