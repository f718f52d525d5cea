"""The fleet's step, carried out by the real keeper and supervisors on simulated engines."""

import functools
import random
import time

import pytest

from tests.support.fleet import Fleet
from tests.support.serve import eventually
from tidegate.controller.errors import Refusal, TidegateError
from tidegate.controller.fleet.keeper import Keeper
from tidegate.controller.fleet.member import Member
from tidegate.controller.replica.watch import Timeouts
from tidegate.workers.gateway.directions import Gate


@pytest.fixture
def fleet_of(monkeypatch, tmp_path):
    return functools.partial(Fleet, monkeypatch, tmp_path)


@pytest.mark.parametrize(
    ("count", "new_count", "has_room", "order"),
    [
        (1, 1, True, [1, 0]),
        (3, 3, True, [3, 2, 1, 0]),
        (3, 3, False, [2, 1, 0]),
        (2, 1, False, [0]),
        (1, 2, True, [1, 0]),
    ],
)
def test_a_new_config_rolls_through_the_replicas_with_no_pause(fleet_of, count, new_count, has_room, order):
    with fleet_of(count) as fleet:
        fleet.await_rest()
        fleet.apply("new", new_count, has_room).result(60)
        assert fleet.await_rest() == ("new", new_count) and fleet.pauses == 0
        assert [replica for name, replica in fleet.launches if name == "new"] == order


def test_a_sole_replica_with_no_room_pauses(fleet_of):
    with fleet_of(1) as fleet:
        fleet.await_rest()
        fleet.apply("new", 1, has_room=False).result(60)
        assert fleet.await_rest() == ("new", 1) and fleet.pauses == 1


@pytest.mark.parametrize("broken", [3, 2, 0])
def test_a_config_that_fails_on_any_replica_is_rolled_back_on_all(fleet_of, broken):
    with fleet_of(3) as fleet:
        fleet.await_rest()
        fleet.broken.add(("new", broken))
        with pytest.raises(TidegateError, match=f"(?s)replica {broken}.*it does not boot"):
            fleet.apply("new", 3).result(60)
        assert fleet.await_rest() == ("first", 3) and fleet.pauses == 0


def test_the_count_changes_with_no_restart_and_a_replica_that_does_not_boot_undoes_it(fleet_of):
    with fleet_of(2) as fleet:
        fleet.await_rest()
        for count in (4, 1):
            fleet.apply("first", count).result(60)
            assert fleet.await_rest() == ("first", count)
        fleet.broken.add(("first", 2))
        with pytest.raises(TidegateError, match="replica 2 did not boot"):
            fleet.apply("first", 3).result(60)
        assert fleet.await_rest() == ("first", 1) and fleet.launches.count(("first", 0)) == 1


def test_a_replica_that_fails_its_first_boot_ends_the_deployment_with_its_error(fleet_of):
    fleet = fleet_of(3)
    fleet.broken.add(("first", 2))
    with fleet:
        fleet.ending.result(60)
    assert str(fleet.error) == "replica 2: it does not boot"


def test_a_restart_takes_the_replicas_in_turn(fleet_of):
    with fleet_of(3) as fleet:
        fleet.await_rest()
        fleet.launches.clear()
        fleet.keeper.restart_all(is_cold=False)
        eventually(lambda: len(fleet.launches) == 3)
        fleet.await_rest()
        assert [replica for _, replica in fleet.launches] == [2, 1, 0] and fleet.pauses == 0


def test_an_apply_takes_the_place_of_a_restart_that_has_not_begun(fleet_of, monkeypatch):
    change = Member.change

    def change_right_after_a_restart(member, *arguments):
        member.parts.commands.ask_restart(is_cold=False)
        return change(member, *arguments)

    monkeypatch.setattr(Member, "change", change_right_after_a_restart)
    with fleet_of(1) as fleet:
        fleet.await_rest()
        fleet.apply("second", 1).result(60)
        assert fleet.await_rest() == ("second", 1)


def test_a_restart_on_the_way_back_from_a_failed_apply_leaves_no_replica_with_its_config(fleet_of, monkeypatch):
    go_back = Keeper._go_back

    def go_back_and_restart(keeper, cause):
        is_first_failure = not keeper._rollout.failure
        go_back(keeper, cause)
        if is_first_failure:
            keeper.restart_all(is_cold=False)

    monkeypatch.setattr(Keeper, "_go_back", go_back_and_restart)
    with fleet_of(3) as fleet:
        fleet.await_rest()
        fleet.broken.add(("new", 0))
        assert "On the way back" not in str(fleet.apply("new", 3, has_room=False).exception(60))
        assert fleet.await_rest() == ("first", 3)


@pytest.mark.parametrize(("name", "count"), [("first", 3), ("broken", 2)], ids=["a new count", "a failed apply"])
def test_a_restart_goes_on_after_an_apply_that_has_not_launched_those_replicas(fleet_of, name, count):
    with fleet_of(2) as fleet:
        fleet.await_rest()
        fleet.launches.clear()
        fleet.broken.add(("broken", 2))
        with fleet.keeper._changing:
            fleet.keeper.restart_all(is_cold=False)
            rollout = fleet.apply(name, count)
        rollout.exception(60)
        eventually(lambda: ("first", 0) in fleet.launches, 20)
        fleet.await_rest()
        assert [replica for _, replica in fleet.launches if replica < 2] == [1, 0] and fleet.pauses == 0


def test_a_restart_that_an_apply_puts_off_is_taken_back_from_its_supervisor(fleet_of):
    with fleet_of(1) as fleet:
        member = fleet._enlist(1, fleet.keeper.first.setups.current, {})  # no supervisor takes its commands
        member.owe_restart(is_cold=True)
        member.restart()
        member.put_off_restart()
        commands = member.parts.commands
        assert member.seen.owes_restart and not (commands.restart.is_set() or commands.cold.is_set())
        member.restart()
        assert commands.restart.is_set() and commands.cold.is_set()


def test_a_cold_restart_stays_cold_if_another_restart_follows_before_its_turn(fleet_of, monkeypatch):
    def boot(name, carryover, *more):
        were_cold.append(carryover.is_cold)
        return Fleet._boot(fleet, name, carryover, *more)

    were_cold = []
    with fleet_of(2) as fleet:
        fleet.await_rest()
        monkeypatch.setattr(fleet, "_boot", boot)
        with fleet.keeper._changing:
            fleet.keeper.restart_all(is_cold=True)
            fleet.keeper.restart_all(is_cold=False)
        eventually(lambda: len(were_cold) == 2)
        assert were_cold == [True, True]


def test_a_new_controller_adopts_every_replica_with_its_key(fleet_of):
    with fleet_of(3) as fleet:
        fleet.await_rest()
        before = fleet.directions.upstreams
        fleet.replace_controller()
        fleet.await_rest()
        assert fleet.directions.upstreams == before and before[2].key == "key of 2" and len(fleet.launches) == 3


def test_the_gateway_keeps_no_request_for_a_replica_that_cannot_launch_again(fleet_of, monkeypatch):
    def refuse(*_):
        raise Refusal("its GPU is gone")

    monkeypatch.setattr("tests.support.fleet.Timeouts", lambda _, boot_s: Timeouts(0.1, boot_s))
    with fleet_of(2) as fleet:
        fleet.await_rest()
        fleet.keeper._members[1].setups.current.launcher.preflight = refuse
        fleet.kill(1)
        eventually(lambda: [upstream.replica for upstream in fleet.directions.upstreams] == [0], 20)


def test_the_first_replica_gives_up_only_once_no_other_is_left(fleet_of):
    with fleet_of(2) as fleet:
        fleet.await_rest()
        fleet.wrong.add(0)
        fleet.kill(0)
        eventually(lambda: fleet.keeper.first.parts.board.snapshot.history.wrong_boots > 3)
        assert (fleet.directions.gate, fleet.directions.away) == (Gate.OPEN, (0,))
        fleet.wrong.clear()
        fleet.await_rest()
        fleet.wrong |= {0, 1}
        fleet.kill(0)
        fleet.kill(1)
        assert "canary" in str(fleet.ending.result(60))


@pytest.mark.parametrize("has_new_controller", [False, True])
def test_another_node_has_the_gateway_while_the_first_is_lost(fleet_of, has_new_controller):
    with fleet_of(3) as fleet:
        fleet.await_rest()
        for lost in (0, 1):
            fleet.lost.add(lost)
            directions = eventually(functools.partial(fleet.deputies.get, lost + 1))
            assert directions.gate == Gate.OPEN and [upstream.replica for upstream in directions.upstreams] == [1, 2]
        if has_new_controller:
            fleet.replace_controller()
        fleet.lost.clear()
        fleet.await_rest()
        eventually(lambda: not fleet.deputies)


@pytest.mark.parametrize("then", ["nothing", "a new controller", "a new replica of its number"])
def test_a_replica_that_is_retired_out_of_reach_ends_once_its_node_is_back(fleet_of, then):
    with fleet_of(2) as fleet:
        fleet.await_rest()
        fleet.lost.add(1)
        fleet.apply("first", 1).result(60)
        assert fleet.engines[1] == "first" and list(fleet.keeper.first.handover.leftovers) == [1]
        if then == "a new controller":
            fleet.replace_controller()
        elif then == "a new replica of its number":
            rollout = fleet.apply("first", 2)
            eventually(lambda: fleet.roster.others)
            assert not fleet.keeper.first.handover.leftovers
            fleet.lost.clear()
            rollout.result(60)
        fleet.lost.clear()
        fleet.await_rest()
        eventually(lambda: not fleet.keeper.first.handover.leftovers)


@pytest.mark.parametrize("sequences", [25, pytest.param(500, marks=pytest.mark.slow)])
def test_sequences_of_faults_leave_one_config_on_every_replica(fleet_of, sequences):
    """`Fleet` asserts that no replica has two engines, and that a stop leaves none."""
    for seed in range(sequences):
        rng, rollout = random.Random(seed), None
        with fleet_of(rng.randint(1, 4), look_s=0.002) as fleet:
            fleet.await_rest()
            for step in range(rng.randint(1, 6)):
                fault = rng.choice(["death", "death", "apply", "bad apply", "count", "restart", "controller", "node"])
                is_free = rollout is None or rollout.done()
                if fault == "death":
                    fleet.kill(rng.randrange(4))
                elif fault == "node":
                    fleet.lost.add(rng.randrange(1, 4))
                elif fault == "restart":
                    fleet.keeper.restart_all(is_cold=False)
                elif fault == "controller":
                    fleet.replace_controller()
                    rollout = None
                elif is_free:
                    name = fleet.kept[0] if fault == "count" else f"config {step}"
                    fleet.broken |= {(name, rng.randrange(4))} if fault == "bad apply" else set()
                    rollout = fleet.apply(name, rng.randint(1, 4), has_room=rng.random() < 0.5)
                time.sleep(rng.choice([0, 0.005, 0.03]))
            fleet.lost.clear()
            if rollout:
                rollout.exception(60)
            name, count = fleet.kept
            if not any((name, replica) in fleet.broken for replica in range(count)):
                assert fleet.await_rest() == (name, count), seed


@pytest.mark.slow
def test_64_replicas_of_8_ranks_agree_roll_and_recover(fleet_of):
    with fleet_of(64, look_s=0.05) as fleet:
        fleet.await_rest()
        fleet.apply("new", 64).result(600)
        for replica in range(0, 64, 2):
            fleet.kill(replica)
        fleet.await_rest()
        fleet.replace_controller()
        assert fleet.await_rest() == ("new", 64) and fleet.pauses == 0 and len(fleet.launches) == 64 + 65 + 32
