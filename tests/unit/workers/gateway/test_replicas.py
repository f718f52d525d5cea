"""The choice of a replica, and what becomes of requests when one dies: a real gateway before stand-in engines."""

import dataclasses
import json
import random
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.faulty_engine import FaultyEngine, Rig, counted
from tests.support.serve import eventually
from tidegate.workers.gateway import prefixes
from tidegate.workers.gateway.directions import Death, Directions, EngineKeys, Gate, Load, Upstream, digest_of
from tidegate.workers.gateway.lanes import Lane, choose
from tidegate.workers.gateway.tickets import Ticket
from tidegate.workers.spec import Address


class Replicas(Rig):
    def __init__(self):
        super().__init__()
        self.engines, self.upstreams, self.away, self.gate = {}, {}, set(), Gate.OPEN

    def __exit__(self, *_):
        super().__exit__()
        for engine in self.engines.values():
            engine.kill()

    def view(self):
        upstreams = tuple(upstream for _, upstream in sorted(self.upstreams.items()))
        directions = Directions(self.gate, self.listen, self.bounds, upstreams, self.deaths, away=tuple(self.away))
        return self.link.direct(dataclasses.replace(directions, **self.more))

    def launch(self, replica, revision="a", **options):
        key = f"key of {replica}" if replica else None
        engine = self.engines[replica] = FaultyEngine(key=key, **options)
        generation = self.upstreams[replica].generation + 1 if replica in self.upstreams else 1
        self.upstreams[replica] = Upstream(generation, engine.address, "/health", "m", replica, revision, key)
        self.away.discard(replica)
        self.view()
        return engine

    def tell_death(self, replica, **fields):
        self.deaths += (Death(self.upstreams[replica].generation, "a fault", replica=replica, **fields),)
        self.away.add(replica)
        self.view()


@pytest.fixture
def rig():
    with Replicas() as rig:
        yield rig


@pytest.fixture
def pool():
    pool = ThreadPoolExecutor(8)
    yield pool
    pool.shutdown(wait=False)


def test_a_cut_stream_goes_on_at_its_own_revision_before_the_controller_knows(rig, pool):
    first = rig.launch(0, gate=4)
    stream = pool.submit(rig.stream)
    eventually(lambda: rig.view().gaps_s or rig.view().first_tokens_s)
    newer, alike = rig.launch(1, revision="b"), rig.launch(2)
    rig.engines.pop(0).kill()
    assert stream.result(30)[::2] == (counted(10), None) and first.sent_tokens == 4
    assert (newer.arrivals, alike.arrivals, rig.view().held_total) == ([], ["a"], 0)


def test_a_stream_goes_on_when_its_replicas_host_has_gone_silent(rig, pool):
    rig.launch(1, gate=4)
    stream = pool.submit(rig.stream)
    eventually(lambda: rig.view().first_tokens_s)
    rig.launch(0)
    rig.tell_death(1, counts=False)
    assert stream.result(30)[::2] == (counted(10), None)


@pytest.mark.parametrize("is_removed", [True, False], ids=["it is removed", "it is launched elsewhere"])
def test_a_stream_on_a_silent_host_goes_on_though_no_death_is_told(rig, pool, is_removed):
    rig.launch(1, gate=4)
    stream = pool.submit(rig.stream)
    eventually(lambda: rig.view().first_tokens_s)
    rig.engines["silent"] = rig.engines.pop(1)
    if is_removed:
        del rig.upstreams[1]
    rig.launch(0 if is_removed else 1)
    assert stream.result(20)[::2] == (counted(10), None)


def test_a_request_is_free_to_move_once_its_replica_is_no_longer_listed(rig, pool):
    first = rig.launch(1, gate=0)
    answer = pool.submit(rig.complete)
    eventually(lambda: first.arrivals)
    rig.launch(0)
    rig.engines.pop(1).kill()
    rig.tell_death(1)
    eventually(lambda: rig.view().held)
    del rig.upstreams[1]
    rig.view()
    assert answer.result(30)[0] == 200


@pytest.mark.parametrize("frozen", [0, 1])
def test_a_frozen_replica_does_not_hold_up_the_health_of_the_deployment(rig, pool, frozen):
    rig.launch(0)
    rig.launch(1)
    with socket.create_server(("127.0.0.1", 0)) as unanswered:
        address = Address(*unanswered.getsockname())
        rig.upstreams[frozen] = dataclasses.replace(rig.upstreams[frozen], address=address)
        rig.view()
        assert pool.submit(rig.ask, "/health").result(20)[0] == 200


def test_a_request_with_no_token_yet_moves_if_its_node_was_lost(rig, pool):
    first = rig.launch(0, gate=0)
    answer = pool.submit(rig.complete)
    eventually(lambda: first.arrivals)
    other = rig.launch(1)
    rig.engines.pop(0).kill()
    eventually(lambda: rig.view().held)
    assert other.arrivals == []
    rig.tell_death(0, counts=False)
    assert answer.result(30)[0] == 200


@pytest.mark.parametrize("others", [1, 2])
def test_after_a_death_with_no_error_a_suspect_and_its_copies_move_to_one_replica_at_once(rig, pool, others):
    first = rig.launch(0, gate=0)
    answers = [pool.submit(rig.complete, "suspect") for _ in range(3)]
    eventually(lambda: len(first.arrivals) == 3)
    engines = [rig.launch(replica) for replica in range(1, others + 1)]
    rig.engines.pop(0).kill()
    rig.tell_death(0, is_unexplained=True)
    assert [answer.result(30)[0] for answer in answers] == [200] * 3
    assert [engine.arrivals for engine in engines if engine.arrivals] == [["suspect"] * 3]


def test_a_stream_that_is_cut_twice_reaches_no_third_replica(rig, pool):
    first = rig.launch(0, gate=2)
    stream = pool.submit(rig.stream)
    eventually(lambda: first.sent_tokens == 2 and rig.view().first_tokens_s)
    second = rig.launch(1, gate=5)
    rig.engines.pop(0).kill()
    eventually(lambda: second.sent_tokens == 5 and rig.view().gaps_s)
    third = rig.launch(2)
    rig.engines.pop(1).kill()
    eventually(lambda: rig.view().held)
    for replica in (0, 1):
        rig.tell_death(replica, is_unexplained=True)
    rig.launch(1)
    assert stream.result(30)[::2] == (counted(10), None) and third.arrivals == []


def test_a_killer_and_its_copies_reach_only_one_replica_while_the_other_serves(rig, pool):
    victim = rig.launch(0, gate=0)
    answer = pool.submit(rig.complete, "killer")
    eventually(lambda: victim.arrivals)
    other = rig.launch(1)
    for _ in range(3):
        eventually(lambda: rig.engines[0].arrivals)
        rig.engines.pop(0).kill()
        rig.tell_death(0)
        assert rig.complete("harmless")[0] == 200
        rig.launch(0, gate=0)
    for status, _, body in (answer.result(30), rig.complete("killer")):
        assert status == 500 and json.loads(body)["error"]["type"] == "fatal"
    assert other.arrivals == ["harmless"] * 3


def test_a_request_is_free_to_move_once_its_replica_fails_without_it(rig, pool):
    first = rig.launch(0, gate=0)
    answer = pool.submit(rig.complete)
    eventually(lambda: first.arrivals)
    rig.launch(1)
    rig.engines.pop(0).kill()
    rig.tell_death(0)
    eventually(lambda: rig.view().held)
    rig.deaths += (Death(2, "it does not boot"),)
    rig.view()
    assert answer.result(30)[0] == 200


def test_a_replica_that_drains_finishes_its_requests_and_gets_no_new_one(rig, pool):
    draining = rig.launch(0, gate=4)
    stream = pool.submit(rig.stream, "old")
    eventually(lambda: draining.arrivals)
    other = rig.launch(1)
    rig.away.add(0)
    assert rig.view().of_replica(0).running == 1 and rig.complete("new")[0] == rig.ask("/health")[0] == 200
    draining.gate = 10
    assert stream.result(30)[0] == counted(10) and other.arrivals == ["new"] and rig.view().held_total == 0


@pytest.mark.parametrize(
    ("api_keys", "key_digests", "status"), [((), None, 200), (("team",), None, 401), ((), (digest_of("team"),), 401)]
)
def test_a_gateway_that_stands_in_asks_for_a_key_only_if_the_first_does(rig, api_keys, key_digests, status):
    rig.link.engine_keys = EngineKeys(api_keys, gateway_key="key of 1")
    rig.more = {"is_deputy": True, "key_digests": key_digests}
    rig.launch(1)
    assert rig.complete()[0] == status
    rig.headers = {"Authorization": "Bearer team"}
    assert rig.complete()[0] == 200


def lanes_of(count):
    return [Lane(Upstream(1, None, "", "m", replica)) for replica in range(count)]


def send(lanes, body, ends=True):
    ticket = Ticket(find_marks=lambda: prefixes.marks_of(json.dumps(body).encode()))
    lane = choose(lanes, ticket)
    lane.enter(ticket, remembers_prefix=True)
    if ends:
        lane.leave(ticket)
    return lane.upstream.replica


def text(seed, size):
    return random.Random(seed).randbytes(size // 2).hex()


def test_conversations_spread_and_each_stays_whatever_stands_around_its_messages():
    lanes, homes = lanes_of(4), {}
    for turn in range(1, 20):
        for agent in range(8):
            messages = [{"role": "user", "content": text(f"{agent} {said}", 700)} for said in range(turn)]
            body = {"rid": text(turn, 30), "messages": messages, "tools": text("tools", 5000)}
            assert homes.setdefault(agent, replica := send(lanes, body)) == replica
    assert sorted(homes.values()) == [0, 0, 1, 1, 2, 2, 3, 3]


def test_a_burst_with_one_system_prompt_spills_to_the_other_replica():
    lanes = lanes_of(2)
    bodies = ({"prompt": text("system", 8000) + text(agent, 500)} for agent in range(32))
    assert 12 <= sum(send(lanes, body, ends=False) for body in bodies) <= 20


def test_a_conversation_leaves_a_replica_whose_cache_is_full_only_if_requests_wait_there():
    lanes, body = lanes_of(2), {"prompt": text(0, 50_000)}
    assert send(lanes, body) == 0
    lanes[0].load = Load(0, queued_requests=0, cache_usage=0.95)
    assert send(lanes, body) == 0
    lanes[0].load = Load(0, queued_requests=3, cache_usage=0.95)
    assert send(lanes, body) == 1


def test_the_oldest_prefixes_are_forgotten_from_their_ends(monkeypatch):
    old, new = (prefixes.marks_of(text(seed, 640).encode()) for seed in range(2))
    monkeypatch.setattr(prefixes, "KEPT_MARKS", 14)
    known = prefixes.Prefixes()
    known.add(old)
    known.add(new)
    assert (known.known_bytes(old), known.known_bytes(new)) == (256, 640)
