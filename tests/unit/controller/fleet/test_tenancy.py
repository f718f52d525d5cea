"""Models that share a GPU, under the real keeper and supervisors, on simulated engines."""

import dataclasses
import functools
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import fleet_of_models
from tests.support.fleet_of_models import FleetOfModels, Model
from tests.support.serve import eventually
from tidegate.controller.config.entries import base_of_name
from tidegate.controller.errors import TidegateError
from tidegate.controller.fleet import keeper
from tidegate.workers.gateway.directions import EngineKeys
from tidegate.workers.spec import Origin

LARGE, SMALL, BROKEN = Model(70, "on_demand"), Model(20, "on_demand"), Model(version="broken")


@pytest.fixture
def fleet_of(monkeypatch, tmp_path):
    return functools.partial(FleetOfModels, monkeypatch, tmp_path)


def test_a_model_that_cannot_boot_disturbs_no_other_and_only_all_end_the_deployment(fleet_of):
    with fleet_of(bad=BROKEN, good=Model()) as fleet:
        fleet.await_states(bad="failed", good="ready")
        assert fleet.ask("bad") == "bad cannot be served: it does not boot" and fleet.launches == ["good"]
    with fleet_of(bad=BROKEN, worse=BROKEN) as fleet:
        fleet.ending.result(30)
    assert sorted(str(fleet.error).splitlines()) == ["model bad: it does not boot", "model worse: it does not boot"]


def test_a_key_that_only_a_worker_finds_closes_the_endpoint_with_no_gap(fleet_of):
    def await_keys(*keys):
        eventually(lambda: fleet.directions and fleet.directions.engine_keys == EngineKeys(keys))

    with fleet_of(plain=Model(), keyed=Model(20, "on_demand", image_keys=("baked",))) as fleet:
        fleet.await_states(plain="ready", keyed="idle")
        await_keys("baked")
        assert fleet.ask("keyed") == "served"
        fleet.replace_controller()
        fleet.await_states(plain="ready", keyed="ready")
        await_keys("baked")
        fleet.apply(plain=Model(), keyed=Model(20, "on_demand", version=" 2", image_keys=("new",))).result(30)
        await_keys("new")
        assert EngineKeys() not in fleet.told_keys
        fleet.apply(plain=Model()).result(30)
        await_keys()


def test_models_that_all_start_on_demand_are_announced_only_once_the_gateway_takes_requests(fleet_of):
    fleet = fleet_of(a=SMALL, b=SMALL)
    fleet.lost.add(base_of_name("b"))  # so its worker cannot say whether its engine has a key
    with fleet:
        eventually(lambda: fleet.directions and fleet.states().get("a") == "idle")
        time.sleep(20 * fleet.look_s)
        assert not fleet.keeper.has_been_whole
        fleet.lost.clear()
        eventually(lambda: fleet.keeper.has_been_whole, every_s=fleet.look_s)
        assert fleet.directions.engine_keys is not None


def test_a_model_boots_for_its_first_request_and_gives_all_its_memory_back_when_idle(fleet_of):
    with fleet_of(a=Model(30, "on_demand", idle_stop_s=0.3)) as fleet:
        for boots in range(2):
            fleet.await_states(a="idle")
            eventually(lambda: not fleet.taken)
            assert len(fleet.launches) == boots and fleet.ask("a") == "served"


def test_a_model_that_has_not_fitted_once_has_the_others_give_way_from_then_on(fleet_of):
    with fleet_of(a=LARGE, b=LARGE, small=Model(20)) as fleet:
        fleet.await_states(a="idle", b="idle", small="ready")
        assert [fleet.ask(name) for name in "abab"] == ["served"] * 4
        assert fleet.launches == ["small", "a", "b is short", "b", "a", "b"]
        fleet.await_states(a="idle", b="ready", small="ready")


SLEEPY = Model(70, "on_demand", sleeping_bytes=5)


def test_models_that_take_turns_sleep_in_between_once_their_needs_are_known(fleet_of):
    with fleet_of(a=SLEEPY, b=SLEEPY, small=Model(10)) as fleet:
        fleet.await_states(a="idle", b="idle", small="ready")
        assert [fleet.ask(name) for name in "ababab"] == ["served"] * 6
        assert fleet.launches == ["small", "a", "b is short", "b", "a", "b wakes", "a wakes", "b wakes"]
        assert sorted(fleet.taken.values()) == [5, 10, 70]


@pytest.mark.parametrize(
    "cause", ["its files change", "it dies", "a restart", "the controller dies", "its config changes"]
)
def test_a_sleeper_boots_anew(fleet_of, cause):
    with fleet_of(a=SLEEPY, b=SLEEPY) as fleet:
        assert [fleet.ask(name) for name in "aba"] == ["served"] * 3
        board = fleet.roster.others[base_of_name("b")].board
        eventually(lambda: "it sleeps" in board.snapshot.detail)
        if cause == "its files change":
            fleet.files = Origin({"the weights": "others"})
        elif cause == "it dies":
            fleet.taken.pop(base_of_name("b"))
        elif cause == "a restart":
            fleet.keeper.restart_all(True, base_of_name("b"))
            eventually(lambda: base_of_name("b") not in fleet.taken)
        elif cause == "the controller dies":
            fleet.replace_controller()
        else:
            fleet.apply(a=SLEEPY, b=dataclasses.replace(SLEEPY, version=" 2")).result(30)
        assert fleet.ask("b") == "served" and fleet.launches[-1] in ("b", "b 2")


def test_a_model_that_waits_for_a_lost_node_leaves_its_memory_to_the_others(fleet_of):
    with fleet_of(wide=Model(70), other=LARGE) as fleet:
        fleet.await_states(wide="ready", other="idle")
        fleet.lost.add(base_of_name("wide"))
        eventually(lambda: fleet.states()["wide"] != "ready")
        try:
            assert fleet.ask("other") == "served"
        finally:
            fleet.lost.clear()
        fleet.await_states(wide="ready", other="idle")


def test_a_controller_that_is_replaced_during_a_swap_serves_the_request_that_waits(fleet_of):
    with fleet_of(a=LARGE, b=LARGE) as fleet, ThreadPoolExecutor() as pool:
        fleet.await_states(a="idle", b="idle")
        for name, other in ("ab", "ba", "ab", "ba"):
            assert fleet.ask(other) == "served"
            request = pool.submit(fleet.ask, name)
            eventually(lambda other=other: fleet.states()[other] != "ready", every_s=fleet.look_s)
            fleet.replace_controller()
            assert request.result() == "served"


def test_a_model_that_fits_nowhere_fails_and_a_later_request_has_it_tried_again(fleet_of, monkeypatch):
    monkeypatch.setattr(keeper, "RETRY_FAILED_S", 0)
    with fleet_of(a=Model(50), huge=LARGE) as fleet:
        fleet.await_states(a="ready", huge="idle")
        assert fleet.ask("huge") == "huge cannot be served: out of memory"
        fleet.apply(huge=LARGE).result(30)
        eventually(lambda: fleet.ask("huge") == "served")


def test_a_model_that_always_runs_and_has_failed_its_first_boot_is_tried_again_for_a_request(fleet_of, monkeypatch):
    with fleet_of(late=Model(101), good=Model()) as fleet:
        fleet.await_states(late="failed", good="ready")
        monkeypatch.setattr(fleet_of_models, "GPU_BYTES", 200)
        assert fleet.ask("late") == "late cannot be served: out of memory"
        monkeypatch.setattr(keeper, "RETRY_FAILED_S", 0)
        eventually(lambda: fleet.ask("late") == "served")
        assert fleet.launches.count("good") == 1


def test_every_replica_of_a_model_boots_though_the_first_has_served_the_request_that_woke_it(fleet_of):
    second = base_of_name("a") + 1
    with fleet_of(a=Model(20, "on_demand", standby=False, replicas=2)) as fleet:
        fleet.await_states(a="idle")
        fleet.lost.add(second)
        assert fleet.ask("a") == "served"
        seen = fleet.keeper.first.parts.board
        eventually(lambda: seen.snapshot.gateway.of_model("a").held == 0)
        fleet.lost.clear()
        eventually(lambda: fleet.launches == ["a", "a"], 20)


def test_replicas_that_have_stopped_as_idle_do_not_wake_each_other(fleet_of):
    with fleet_of(a=Model(20, "on_demand", idle_stop_s=0.3, replicas=2)) as fleet:
        fleet.await_states(a="idle")
        assert fleet.ask("a") == "served"
        eventually(lambda: not fleet.taken and fleet.states() == {"a": "idle"}, 20)
        assert len(fleet.launches) <= 2


def test_requests_that_one_replica_serves_do_not_have_another_that_has_failed_boot_again(fleet_of, monkeypatch):
    monkeypatch.setattr(keeper, "RETRY_FAILED_S", 0)
    with fleet_of(a=Model(70, replicas=2), late=Model(101)) as fleet:
        fleet.await_states(a="ready", late="failed")
        replicas = dict(fleet.roster.others)
        assert fleet.ask("a") == "served"
        late = base_of_name("late")
        eventually(lambda: fleet.ask("late") and fleet.roster.others.get(late) is not replicas[late])
        assert all(fleet.roster.others.get(number) is parts for number, parts in replicas.items() if number != late)


def test_a_launch_that_has_stood_by_begins_anew_if_its_files_have_changed(fleet_of):
    with fleet_of(a=SMALL, b=SMALL, c=SMALL) as fleet:
        eventually(lambda: len(fleet.engines) == 2)
        standing_by = [parts.board for number, parts in fleet.roster.others.items() if number in fleet.engines]
        eventually(lambda: all("done its imports" in board.snapshot.detail for board in standing_by))
        first, second = (board.snapshot.identity.model_name for board in standing_by)
        fleet.ask(first)
        fleet.files = Origin({"the weights": "others"})
        fleet.ask(second)
        assert [board.snapshot.history.generation for board in standing_by] == [1, 2]


def test_apply_touches_only_the_models_that_change_and_boots_no_stopped_one(fleet_of):
    with fleet_of(same=Model(), changed=Model(), gone=Model(), stopped=SMALL, bad=BROKEN) as fleet:
        fleet.await_states(same="ready", changed="ready", gone="ready", stopped="idle", bad="failed")
        fleet.launches.clear()
        stopped = Model(5, "on_demand", version=" 2")
        fleet.apply(same=Model(), changed=Model(version=" 2"), new=Model(), stopped=stopped, bad=BROKEN).result(30)
        fleet.await_states(same="ready", changed="ready", new="ready", stopped="idle", bad="failed")
        assert sorted(fleet.launches) == ["changed 2", "new"]
        assert fleet.ask("stopped") == "served" and fleet.launches[-1] == "stopped 2"


@pytest.mark.parametrize("name", ["a", "new"])
def test_a_model_that_does_not_boot_undoes_the_whole_apply(fleet_of, name):
    with fleet_of(a=Model(), b=Model()) as fleet:
        fleet.await_states(a="ready", b="ready")
        with pytest.raises(TidegateError, match=f"(?s)model {name}.*it does not boot"):
            fleet.apply(**{"a": Model(), name: BROKEN}).result(30)
        fleet.await_states(a="ready", b="ready")


def test_a_restart_of_one_model_leaves_the_others_and_a_stopped_one_stays_stopped(fleet_of):
    with fleet_of(a=Model(), b=Model(), c=SMALL) as fleet:
        fleet.await_states(a="ready", b="ready", c="idle")
        fleet.launches.clear()
        fleet.keeper.restart_all(False, base_of_name("b"))
        eventually(lambda: fleet.launches == ["b"])
        fleet.await_states(a="ready", b="ready", c="idle")
        fleet.keeper.restart_all(False)
        eventually(lambda: len(fleet.launches) == 3)
        fleet.await_states(a="ready", b="ready", c="idle")
        assert sorted(fleet.launches) == ["a", "b", "b"]


@pytest.mark.parametrize("sequences", [6, pytest.param(200, marks=pytest.mark.slow)])
def test_every_request_is_served_whatever_happens_meanwhile(fleet_of, sequences):
    for seed in range(sequences):
        rng = random.Random(seed)
        sizes = {name: (rng.choice([20, 70]), rng.choice([None, 1, 15])) for name in "abc"}
        models = {name: Model(size, "on_demand", sleeping_bytes=kept) for name, (size, kept) in sizes.items()}
        models["always"] = Model(20)
        with fleet_of(**models) as fleet, ThreadPoolExecutor() as pool:
            fleet.await_states(always="ready", a="idle", b="idle", c="idle")
            requests = [pool.submit(fleet.ask, name) for name in rng.sample("abc", 3)]
            for step in range(4):
                name, fault = rng.choice(list(models)), rng.choice(["death", "restart", "apply"])
                if fault == "death":
                    fleet.kill(base_of_name(name))
                elif fault == "restart":
                    fleet.keeper.restart_all(False, base_of_name(name))
                else:
                    models[name] = dataclasses.replace(models[name], version=f" {step}")
                    fleet.apply(**models).result(30)
                time.sleep(rng.choice([0, 0.01, 0.03]))
            assert [request.result() for request in requests] == ["served"] * 3, seed
            assert {fleet.ask(name) for name in ("always", *"abcabc")} == {"served"}, seed
