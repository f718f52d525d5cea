"""What replicas share: the hosts' memory, the cluster's room, one config and its pins."""

import collections
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from tests.support.samples import GIB, offer, reading
from tidegate.controller.budget.agreement import agree
from tidegate.controller.budget.fitting import BudgetRequest
from tidegate.controller.budget.neighbours import without_promised
from tidegate.controller.cluster import placement
from tidegate.controller.config.changes import changes, revision_of
from tidegate.controller.config.loading import parse_config
from tidegate.controller.config.resolved import examine_document
from tidegate.controller.errors import NotReady, Refusal
from tidegate.controller.fleet import promises
from tidegate.controller.fleet.pinning import set_on_all
from tidegate.controller.processes import rolling
from tidegate.controller.processes.hosts.fitting import spread
from tidegate.controller.tuning.loop import KnobChange
from tidegate.controller.tuning.pins import Pins
from tidegate.workers.spec import Layout


def serving(budget, latest):
    sample = SimpleNamespace(reading=latest)
    return SimpleNamespace(budget=budget, kv_tokens={0: budget.kv_tokens}, samples=lambda: {0: (sample, 0)})


def test_replicas_whose_caches_are_still_empty_are_not_together_given_more_than_the_host_has():
    """All see the same available memory, since none has touched its cache. Alone, each would take a quarter of it."""
    host, untaken = reading(40, pool="host"), {}
    request = BudgetRequest(2 * GIB, context_tokens=4096, on_cpu=True)
    for _ in range(6):
        now = serving(agree(without_promised({0: offer(host)}, untaken), request), host)
        untaken = promises.untaken_bytes(promises.promises_of(now), now) + collections.Counter(untaken)
    alone = serving(agree({0: offer(host)}, request), host)
    alone_bytes = promises.untaken_bytes(promises.promises_of(alone), alone)["host"]
    assert untaken["host"] <= host.available_bytes - request.floor_bytes < 6 * alone_bytes


def test_a_replica_that_is_down_keeps_its_whole_promise_and_leaves_no_room_for_another():
    promised = {0: promises.Promise(reading(10, pool="host"), 6 * GIB)}
    untaken = promises.untaken_bytes(promised, SimpleNamespace(samples=dict))
    assert untaken == {"host": 6 * GIB} and promises.lack_for_another(promised.values(), {}, 2 * GIB) == ""
    assert "the host has 2.00 GiB" in promises.lack_for_another(promised.values(), untaken, 2 * GIB)


def test_more_replicas_than_the_gpus_hold_are_refused():
    nodes = [placement.Node(f"192.0.2.{number}", "", {"GPU": 3}) for number in (1, 2)]
    placement.require_room(nodes, Layout(tp=2), "cuda", 2)
    with pytest.raises(Refusal, match="each of 3 needs 2 of the cluster's GPUs, and it has room for 2"):
        placement.require_room(nodes, Layout(tp=2), "cuda", 3)


@pytest.fixture
def examined(model_folder):
    return lambda **keys: examine_document({"model": str(model_folder), **keys}, model_folder.parent)


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({"replicas": 2, "gateway": {"enabled": False}}, "needs the gateway"),
        ({"replicas": 2, "parallel": {"tp": 2, "nodes": 2}, "placement": [{}] * 3}, "it lists 3 nodes"),
        ({"replicas": 2, "engine": "vllm", "env": {"VLLM_HOST_IP": "192.0.2.1"}}, "the same address"),
        ({"replicas": 0}, "replicas"),
    ],
)
def test_replicas_that_cannot_work_are_refused(examined, keys, problem):
    with pytest.raises(Refusal, match=problem):
        examined(**keys).require_sound()


def test_a_replica_has_its_own_nodes_and_folders_and_another_one_restarts_none(examined):
    nodes, disk = [{"address": "a"}, {"address": "b"}], {"disk": {"path": "/kv", "size": "1GiB"}}
    one = examined(engine="vllm", prefix_cache=disk, placement=nodes[:1])
    two = examined(engine="vllm", prefix_cache=disk, placement=nodes, replicas=2)
    assert {change.live for change in changes(one, two)} == {True}
    first, second = two.of_replica(0), two.of_replica(1)
    assert revision_of(one) == revision_of(first) != revision_of(second)
    assert revision_of(first).shared == revision_of(second).shared and second.config.placement[0].address == "b"
    assert (first.state_folder, first.disk_spec.path) == (one.state_folder, "/kv")
    assert (second.state_folder, second.disk_spec.path) == (one.state_folder / "replica-1", "/kv/replica-1")


@pytest.mark.parametrize(
    ("keys", "nodes"),
    [({}, 4), ({"replicas": 2}, 2), ({"replicas": 8}, 1), ({"replicas": 1, "parallel": {"tp": 4, "nodes": 2}}, 2)],
)
def test_replicas_divide_the_hosts(keys, nodes):
    document = {"model": "m", "parallel": {"tp": 4}, **keys}
    assert spread(document, 4)["parallel"]["nodes"] == nodes


@pytest.mark.parametrize(
    ("old", "new", "lack", "extra", "pauses"),
    [
        ({}, {}, "", None, True),
        ({}, {"replicas": 1}, "", 1, False),
        ({"replicas": 1}, {"replicas": 1}, "no GPU", None, True),
        ({"replicas": 2}, {"replicas": 2}, "no GPU", None, False),
        ({"replicas": 2}, {"replicas": 1}, "no GPU", None, False),
        ({"replicas": 2}, {"parallel": {"tp": 2}}, "no GPU", None, True),
        ({"replicas": 2}, {"replicas": 2, "listen": 9000}, "", None, True),
        ({"replicas": 1}, {"replicas": 1, "placement": [{"env": {"A": "b"}}]}, "", None, True),
    ],
)
def test_a_change_pauses_only_if_no_other_replica_can_serve(old, new, lack, extra, pauses):
    way = rolling.choose(parse_config({"model": "m", **old}), parse_config({"model": "m", **new}), lambda _: lack)
    assert (way.extra, way.pauses) == (extra, pauses)


class Tuned:
    def __init__(self, error=None):
        self.tuning, self.pins, self._error = self, Pins(), error
        self.pins.update({"chunk_tokens": 256}, ())

    def submit(self, pin, unpin):
        if self._error:
            raise self._error
        self.pins.update(pin, unpin)
        (answer := Future()).set_result(KnobChange(None, (), ()))
        return answer


def test_a_pin_reaches_a_replica_that_is_down_and_is_undone_if_one_refuses_it():
    first, down = Tuned(), Tuned(NotReady("no engine serves"))
    set_on_all(first, {1: down}, {"chunk_tokens": 512}, (), 1)
    assert first.pins.values == down.pins.values == {"chunk_tokens": 512}
    with pytest.raises(Refusal, match="replica 2: too large"):
        set_on_all(first, {1: down, 2: Tuned(Refusal("too large"))}, {"chunk_tokens": 8192}, (), 1)
    assert first.pins.values == down.pins.values == {"chunk_tokens": 512}
