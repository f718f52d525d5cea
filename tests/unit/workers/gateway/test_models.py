"""The choice of a model by the name in a request: a real gateway before stand-in engines."""

import asyncio
import dataclasses
import json
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import pytest

from tests.support.faulty_engine import FaultyEngine, Rig, counted
from tests.support.serve import eventually
from tidegate.workers.gateway.directions import Death, Directions, EngineKeys, Gate, Listed, ModelView, Upstream
from tidegate.workers.gateway.naming import find_model


class Models(Rig):
    def __init__(self):
        super().__init__()
        self.link.engine_keys, self.keys = None, EngineKeys()
        self.engines, self.upstreams, self.away = {}, {}, set()
        self.models = {
            "big": Listed("big", (1000,), ("gpt-4o",), ("served",)),
            "small": Listed("small", (2000,), (), ("small",), is_idle=True),
        }

    def __exit__(self, *_):
        super().__exit__()
        for engine in self.engines.values():
            engine.kill()

    def view(self):
        gate = Gate.OPEN if self.engines else Gate.HOLDING
        state = (gate, self.listen, self.bounds, tuple(self.upstreams.values()), self.deaths)
        models = tuple(self.models.values())
        return self.link.direct(Directions(*state, away=tuple(self.away), engine_keys=self.keys, models=models))

    def launch(self, name, **options):
        (replica,) = self.models[name].replicas
        engine = self.engines[name] = FaultyEngine(key=f"key of {name}", **options)
        generation = self.upstreams[name].generation + 1 if name in self.upstreams else 1
        self.upstreams[name] = Upstream(generation, engine.address, "/health", name, replica, key=engine.key)
        self.away.discard(replica)
        self.view()
        return engine

    def kill(self, name):
        upstream = self.upstreams[name]
        self.engines.pop(name).kill()
        self.deaths += (Death(upstream.generation, "a fault", replica=upstream.replica),)
        self.away.add(upstream.replica)
        self.view()

    def listed(self):
        return [card["id"] for card in json.loads(self.ask("/v1/models")[2])["data"]]


@pytest.fixture
def rig():
    with Models() as rig:
        yield rig


def test_a_name_that_an_engine_has_taken_on_since_its_boot_is_found_and_listed(rig):
    big = rig.launch("big")
    eventually(lambda: "org/m" in rig.listed())
    assert rig.complete("early", model="a-lora")[0] == 404
    big.names += ["a-lora"]
    assert rig.complete("loaded", model="a-lora")[0] == 200 and big.models == ["a-lora"]
    big.names[1:] = ["another"]
    assert "another" in rig.listed() and rig.complete("unloaded", model="a-lora")[0] == 404


def test_a_request_reaches_the_model_that_it_names_under_a_name_that_the_engine_knows(rig):
    big = rig.launch("big")
    assert eventually(lambda: "org/m" in rig.listed()) and rig.listed() == ["big", "gpt-4o", "small", "served", "org/m"]
    for name in ("big", "gpt-4o", "served", "org/m"):
        assert rig.stream(name, model=name)[0] == counted(10)
    assert big.models == ["served", "served", "served", "org/m"]
    small = rig.launch("small")
    assert rig.complete("to small", model="small")[0] == 200 and small.arrivals == ["to small"]
    assert eventually(lambda: "org/m" not in rig.listed())  # both serve it now
    assert json.loads(rig.ask("/v1/models/gpt-4o")[2])["id"] == "gpt-4o"
    assert [(model.requests_total, model.open_requests) for model in rig.view().models] == [(4, 0), (1, 0)]


def test_cut_and_held_requests_get_the_name_that_the_next_engine_knows(rig):
    first = rig.launch("big", gate=4)
    with ThreadPoolExecutor() as pool:
        streams = [pool.submit(rig.stream, model="gpt-4o")]
        eventually(lambda: first.sent_tokens == 4)
        rig.kill("big")
        streams.append(pool.submit(rig.stream, model="big"))
        eventually(lambda: rig.view().held == 2)
        rig.models["big"] = dataclasses.replace(rig.models["big"], engine_names=("a longer name",))
        second = rig.launch("big")
        assert [stream.result()[0] for stream in streams] == [counted(10)] * 2
    assert second.models == ["a longer name"] * 2


def test_an_unknown_model_gets_a_404_that_lists_the_known_ones(rig):
    for status, _, body in (rig.complete(model="huge"), rig.ask("/v1/models/huge")):
        assert status == 404
        assert json.loads(body)["error"]["message"] == "there is no model 'huge'; known: big, gpt-4o, small, served"
    status, _, body = rig.complete()
    assert status == 400 and b"set `model` to one of big, " in body


def test_a_route_with_no_model_in_its_body_takes_one_from_the_query_or_else_the_only_one(rig):
    rig.launch("big")
    assert json.loads(rig.ask("/server_info?model=big")[2])["path"] == "/server_info?model=big"
    del rig.models["small"]
    rig.view()
    assert rig.complete()[0] == 200


def test_a_request_waits_for_its_own_model_alone_and_shows_the_demand(rig):
    assert rig.ask("/health")[0] == 200 and rig.ask("/health?model=big")[0] == 503 and rig.view().held == 0
    rig.launch("big")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(rig.stream, model="small")
        eventually(lambda: rig.view().of_model("small").held == 1)
        assert rig.stream(model="big")[0] == counted(10)
        rig.launch("small")
        assert waiting.result()[0] == counted(10)


def talk_by_socket(rig, model, while_open=lambda: None):
    """Return the engine's answer to a message, or else the status or the code with which the socket has ended."""

    async def talk():
        url = f"http://{rig.listen}/socket?model={model}"
        try:
            async with aiohttp.ClientSession(headers=rig.headers) as session, session.ws_connect(url) as link:
                await asyncio.to_thread(while_open)
                await link.send_str("tide")
                return (await link.receive(30)).data
        except aiohttp.WSServerHandshakeError as refusal:
            return refusal.status

    return asyncio.run(talk())


def test_a_websocket_shows_the_demand_waits_for_its_model_and_is_its_use_while_it_is_open(rig):
    views = []
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(talk_by_socket, rig, "small", lambda: views.append(rig.view().of_model("small")))
        eventually(lambda: answer.done() or rig.view().of_model("small").held == 1)
        rig.launch("small")
        assert answer.result() == "TIDE" and views == [ModelView("small", open_requests=1, requests_total=1)]
    assert eventually(lambda: rig.view().of_model("small").open_requests == 0)


def test_a_websocket_waits_for_an_engine_whose_death_no_controller_has_seen(rig):
    rig.launch("small")
    rig.engines.pop("small").kill()
    rig.engines["big"] = FaultyEngine()  # so the gate stays open
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(talk_by_socket, rig, "small")
        eventually(lambda: answer.done() or rig.view().held == 1)
        rig.launch("small")
        assert answer.result() == "TIDE"


def test_a_websocket_whose_key_is_revoked_while_it_waits_gets_a_401(rig):
    rig.keys, rig.headers = EngineKeys(("old",)), {"Authorization": "Bearer old"}
    rig.view()
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(talk_by_socket, rig, "small")
        eventually(lambda: answer.done() or rig.view().held == 1)
        rig.keys = EngineKeys(("new",))
        rig.launch("small")
        assert answer.result() == 401


def test_a_websocket_is_closed_when_its_engines_host_has_gone_silent(rig):
    def lose_host():
        rig.deaths += (Death(1, "its node is lost", counts=False, replica=2000),)
        rig.view()

    rig.launch("small")
    assert talk_by_socket(rig, "small", lose_host) == aiohttp.WSCloseCode.SERVICE_RESTART
    assert eventually(lambda: rig.view().of_model("small").open_requests == 0)


def test_a_cut_stream_goes_on_on_its_own_model_only(rig):
    big, small = rig.launch("big", gate=4), rig.launch("small")
    with ThreadPoolExecutor() as pool:
        stream = pool.submit(rig.stream, model="gpt-4o")
        eventually(lambda: big.sent_tokens == 4 and rig.view().of_replica(1000).running == 1)
        rig.kill("big")
        eventually(lambda: rig.view().of_model("big").held == 1)
        assert rig.launch("big") and stream.result()[0] == counted(10) and not small.arrivals


@pytest.mark.parametrize(("failure", "message"), [("small cannot be served: why", b"why"), ("", b"no longer served")])
def test_requests_for_a_model_that_fails_or_is_removed_are_told_at_once(rig, failure, message):
    rig.launch("big")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(rig.complete, model="small")
        eventually(lambda: rig.view().held == 1)
        small = rig.models.pop("small")
        rig.models |= {"small": dataclasses.replace(small, failure=failure)} if failure else {}
        rig.view()
        status, _, body = waiting.result()
    assert status == 503 and message in body and rig.complete(model="big")[0] == 200


def test_the_keys_hold_before_any_engine_is_launched_and_no_name_is_told_without_one(rig):
    rig.keys = EngineKeys(("team",))
    rig.view()
    assert [rig.ask(path)[0] for path in ("/v1/models", "/v1/models/x")] == [401, 401]
    assert [rig.ask(f"/health?model={name}")[0] for name in ("big", "small", "x")] == [503, 200, 404]
    assert b"big" not in rig.ask("/health?model=x")[2]
    rig.headers = {"Authorization": "Bearer team"}
    rig.launch("big")
    assert rig.complete(model="big")[0] == 200


@pytest.mark.parametrize(
    ("body", "name"),
    [
        (rb'{"messages": [{"content": "\"model\": \"a\""}], "model" : "b"}', "b"),
        (rb'{"messages": [{"input": {"model": "a", "x": "}}"}}], "model": "b", "tools": {"model": "c"}}', "b"),
        (rb'{"model": "org\/\u00e9"}', "org/é"),
        (rb'{"model": null}', None),
        (rb'{"model": "\x"}', None),
        (b'--b\r\nContent-Disposition: form-data; name="model"\r\n\r\nwhisper\r\n--b--', "whisper"),
    ],
)
def test_the_name_is_the_outermost_model_of_the_body(body, name):
    content_type = "multipart/form-data" if body.startswith(b"--") else "application/json"
    named = asyncio.run(find_model(bytearray(body), content_type, is_whole=True))
    assert (named and named.name) == name
