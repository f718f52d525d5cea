"""Which model boots next, and which give way to it."""

import dataclasses
import random

import pytest

from tidegate.controller.fleet.turns import Decision, Stage, Tenant, decide

GPU, OTHER_GPU = ("node", "0"), ("node", "1")
BOOT_S = 30


def tenant(number, stage, size=40, place=GPU, **more):
    figures = {"is_on_demand": True, "boot_s": BOOT_S, "need_bytes": size, "fixed_bytes": {place: size}} | more
    return Tenant(number, f"m{number}", frozenset([place]), stage, **figures)


def test_a_model_that_fits_boots_beside_the_others():
    tenants = [tenant(0, Stage.SERVING, stage_s=999, idle_s=999), tenant(1, Stage.ASKING)]
    assert decide(tenants, {GPU: 40}) == Decision(admitted={1: True})


@pytest.mark.parametrize(
    ("served_s", "idle_s", "waited_s", "gives_way"),
    [
        (999, 1, 0, True),
        (20, 10, 0, True),
        (20, 3, 20, False),
        (999, 0, 59, False),
        (999, 0, 60, True),
        (59, 0, 999, False),
    ],
)
def test_a_model_gives_way_when_it_is_idle_or_has_had_its_turn(served_s, idle_s, waited_s, gives_way):
    tenants = [tenant(0, Stage.SERVING, stage_s=served_s, idle_s=idle_s), tenant(1, Stage.ASKING, stage_s=waited_s)]
    assert decide(tenants, {GPU: 39}) == Decision(leaving={0: "m1 needs its memory"} if gives_way else {})


def test_no_replica_gives_way_to_another_of_its_own_model():
    serving = tenant(0, Stage.SERVING, stage_s=999, idle_s=999)
    asking = dataclasses.replace(tenant(1, Stage.ASKING), name=serving.name)
    assert decide([serving, asking], {GPU: 39}) == Decision(admitted={1: False})


def test_only_as_many_go_as_must_and_never_one_that_is_always_on():
    serving = [
        tenant(number, Stage.SERVING, 20, idle_s=100 * number, is_on_demand=number < 4) for number in range(1, 5)
    ]
    elsewhere = tenant(5, Stage.SERVING, place=OTHER_GPU, idle_s=999)
    assert decide([*serving, elsewhere, tenant(0, Stage.ASKING)], {GPU: 5}).leaving.keys() == {3, 2}
    assert decide([serving[-1], tenant(0, Stage.ASKING)], {GPU: 5}) == Decision(admitted={0: False})


def test_one_boots_at_a_time_in_each_memory_and_a_restart_waits_for_none():
    askers = [tenant(0, Stage.ASKING), tenant(1, Stage.ASKING, stage_s=1), tenant(2, Stage.ASKING, place=OTHER_GPU)]
    assert decide(askers, {}).admitted.keys() == {1, 2}
    assert decide([*askers, tenant(3, Stage.MOVING)], {}).admitted.keys() == {2}
    assert decide([*askers, tenant(3, Stage.ASKING, holds_memory=True)], {}).admitted.keys() == {2, 3}


def test_a_model_stops_after_its_idle_time():
    tenants = [tenant(number, Stage.SERVING, idle_s=599 + number, idle_stop_s=600) for number in range(2)]
    assert decide(tenants, {}).leaving == {1: "it has had no request for 600 s"}


@pytest.mark.parametrize("seed", range(8))
def test_models_that_do_not_fit_together_neither_thrash_nor_starve(seed):
    """Each is asked for all the time, with short pauses, and a second is a step."""
    rng = random.Random(seed)
    tenants = [tenant(number, Stage.ASKING, rng.randint(51, 90)) for number in range(rng.randint(2, 4))]
    longest_wait_s, serving_s, seconds = 0, 0, 3000
    for _ in range(seconds):
        present = [one for one in tenants if one.stage is not Stage.ASKING]
        assert len(present) <= 1
        decision = decide(tenants, {GPU: 100 - sum(one.need_bytes for one in present)})
        for number, one in enumerate(tenants):
            stage = one.stage
            if number in decision.admitted:
                stage, longest_wait_s = Stage.MOVING, max(longest_wait_s, one.stage_s)
            elif number in decision.leaving:
                stage = Stage.ASKING
            elif stage is Stage.MOVING and one.stage_s >= BOOT_S:
                stage = Stage.SERVING
            serving_s += stage is Stage.SERVING
            stage_s = one.stage_s + 1 if stage is one.stage else 0
            tenants[number] = dataclasses.replace(one, stage=stage, stage_s=stage_s, idle_s=rng.choice([0, 0, 0, 3]))
    assert serving_s > 0.6 * seconds
    assert max(longest_wait_s, *(one.stage_s for one in tenants)) <= (len(tenants) - 1) * (3 * BOOT_S + 5)


def sleeper(number, size, stage=Stage.EMPTY, **more):
    return tenant(number, stage, fixed_bytes={GPU: size}, is_asleep=True, **{"idle_s": 999} | more)


@pytest.mark.parametrize(("sleeping_bytes", "sleeps"), [({GPU: 10}, True), ({GPU: 11}, False), (None, False)])
def test_a_model_sleeps_only_if_that_leaves_the_other_its_room(sleeping_bytes, sleeps):
    tenants = [tenant(0, Stage.SERVING, idle_s=999, sleeping_bytes=sleeping_bytes), tenant(1, Stage.ASKING)]
    decision = decide(tenants, {GPU: 10})
    assert decision.leaving.keys() == {0} and decision.sleeping == ({0} if sleeps else set())


@pytest.mark.parametrize(("room", "leaving"), [(40, set()), (37, {2}), (33, {2, 3}), (20, {0})])
def test_sleepers_go_before_a_model_that_serves_but_not_in_vain(room, leaving):
    sleepers = [sleeper(2, 4), sleeper(3, 4, Stage.ASKING, idle_s=0)]
    tenants = [tenant(0, Stage.SERVING, idle_s=999), tenant(1, Stage.ASKING, stage_s=1), *sleepers]
    assert decide(tenants, {GPU: room}).leaving.keys() == leaving


def test_a_sleeper_needs_only_what_it_does_not_have_to_wake():
    tenants = [tenant(0, Stage.SERVING, idle_s=999), sleeper(1, 30, Stage.ASKING)]
    assert decide(tenants, {GPU: 10}) == Decision(admitted={1: True})
    assert decide(tenants, {GPU: 9}).leaving.keys() == {0}


def test_a_sleeper_ends_under_pressure_and_after_its_idle_time():
    assert decide([sleeper(0, 4)], {GPU: 0}) == Decision()
    assert decide([sleeper(0, 4)], {GPU: -1}).leaving == {0: "memory has run short"}
    assert decide([sleeper(0, 4, idle_stop_s=600)], {GPU: 50}).leaving.keys() == {0}
