import asyncio
import json
from types import SimpleNamespace

import pytest

from tests.support.serve import eventually
from tidegate.adapters.aborting import aborts, clients
from tidegate.adapters.aborting.aborts import Aborts
from tidegate.adapters.protocol.link import Link
from tidegate.adapters.protocol.messages import IgnoredAborts
from tidegate.adapters.sglang import aborting, targets
from tidegate.controller.replica import progress
from tidegate.workers.runtimes.rank_server import RankServer

TIMEOUT_S = 120


def is_abandoned_after(body, is_answered=False, hangs_up=True, kind="http"):
    """The app starts a sequence, and never asks whether its client is still there."""
    state = SimpleNamespace()

    async def run():
        incoming = asyncio.Queue()
        for part, has_more in ((body[:5], True), (body[5:], False)):
            incoming.put_nowait({"type": "http.request", "body": part, "more_body": has_more})

        async def app(scope, receive, send):
            assert (await receive())["body"] + (await receive())["body"] == body
            clients.remember(lambda _: None, state)
            await send({"type": "http.response.body", "more_body": not is_answered})
            if hangs_up:
                incoming.put_nowait({"type": "http.disconnect"})
            await asyncio.sleep(0.01)
            verdicts.append(clients.is_abandoned(state))
            if hangs_up:
                assert await receive() == {"type": "http.disconnect"}

        verdicts = []
        await clients.serve(app, {"type": kind}, incoming.get, asyncio.Queue().put)
        return verdicts[0]

    return asyncio.run(run())


@pytest.mark.parametrize("body", [{"prompt": "a"}, {"background": False, "tools": [{"background": True}]}])
def test_a_client_that_hangs_up_has_left_though_the_app_does_not_listen(body):
    assert is_abandoned_after(json.dumps(body).encode())


@pytest.mark.parametrize(
    ("body", "case"),
    [
        (b'{"prompt": "a"}', {"hangs_up": False}),
        (b'{"prompt": "a"}', {"is_answered": True}),
        (b'{"prompt": "a"}', {"kind": "websocket"}),
        (b'{"background": true, "stream": true}', {}),
        (b"\x1f\x8b compressed", {}),
    ],
    ids=["it waits", "it has its answer", "a WebSocket", "a background stream", "a body that cannot be read"],
)
def test_what_is_not_abandoned(body, case):
    assert not is_abandoned_after(body, **case)


def test_a_sequence_that_no_http_request_began_is_kept_and_one_that_the_server_forgot_is_not():
    clients.remember(lambda _: None, state := SimpleNamespace())
    assert not clients.is_abandoned(state) and clients.is_abandoned(None)


def test_the_engine_gets_a_second_for_its_own_abort_and_then_one_is_sent_each_second():
    reports = []
    schedule = Aborts(reports.append)
    assert [step / 4 for step in range(14) if schedule.is_due("a", step / 4)] == [1, 2, 3]
    assert reports == [IgnoredAborts(1), IgnoredAborts(2)]
    schedule.forget("a")
    assert not schedule.is_due("a", 10)


def stalled_at_s(output_times):
    reports = [IgnoredAborts(0)]
    schedule = Aborts(reports.append)
    for now in output_times:
        schedule.is_due("a", now)
        if progress.judge_aborts(reports[-1].decoding_s, TIMEOUT_S):
            return now
    return None


def test_a_request_that_outlasts_its_aborts_is_a_stall_but_slow_steps_in_flight_are_not():
    assert stalled_at_s(step / 16 for step in range(10_000)) == TIMEOUT_S + 1
    assert stalled_at_s(range(0, 800, 100)) is None


def test_the_worker_learns_of_ignored_aborts(tmp_path):
    server = RankServer(path := tmp_path / "link", range(1))
    aborts.report_to_worker(lambda: Link(str(path), 5), IgnoredAborts(7))
    eventually(lambda: server.view(True).ignored_aborts_s == 7, timeout_s=5)
    server.close()


def test_on_sglang_an_abort_waits_while_it_would_also_end_a_request_whose_id_begins_alike(monkeypatch):
    monkeypatch.setattr(aborts, "RETRY_S", 0)
    monkeypatch.setattr(targets, "ABORT_INPUT", SimpleNamespace(load=lambda: dict))
    sent, handle = [], aborting.hooks(Aborts(lambda _: None))[targets.HANDLE_OUTPUTS]
    states = {name: SimpleNamespace(tidegate_client=clients.Client(name == "job-1")) for name in ("job-1", "job-10")}
    manager = SimpleNamespace(rid_to_state=states, _dispatch_to_scheduler=sent.append)
    handle(lambda *_: None, manager, SimpleNamespace(rids=["job-1", "job-10"], finished_reasons=[None, None]))
    assert sent == []
    del states["job-10"]
    handle(lambda *_: None, manager, SimpleNamespace(rids=["job-1"], finished_reasons=[None]))
    assert sent == [{"rid": "job-1"}]
