"""The real runner and supervisor, on a modelled cluster."""

import random

import pytest

from tests.support.samples import CUSHION
from tests.support.world import World
from tidegate.controller.state.lessons import QUIET_S

RUNS_OUT, RESTART = [("runs out",)], [("restart",)]


def launches(monkeypatch, *faults):
    """Return each launch's config, and its margin as a multiple of the usual one."""
    world = World(random.Random(0), list(faults))
    assert world.run(monkeypatch) == "ready"
    return [(config, 1 + earlier.precautions.added_margin_bytes / CUSHION) for config, earlier in world.launches]


@pytest.mark.parametrize("sequences", [1500, pytest.param(10_000, marks=pytest.mark.slow)])
def test_sequences_of_faults_end_no_healthy_engine_never_run_two_and_come_to_rest(monkeypatch, sequences):
    """`World` asserts the first two at every step, and that a standby takes over only with the config in force."""
    worlds = [World(random.Random(seed)) for seed in range(sequences)]
    ends = [world.run(monkeypatch) for world in worlds]
    assert {is_for_new_config for world in worlds for is_for_new_config in world.takeovers} == {False, True}
    assert set(ends) == {"ready", "failed", "stopped"} and ends.count("ready") > sequences / 2


def test_each_death_from_memory_doubles_the_margin_and_each_quiet_day_halves_what_was_added(monkeypatch):
    day = [("time passes", QUIET_S)]
    seen = launches(monkeypatch, RUNS_OUT, RUNS_OUT, [("dies",)], day, [], RESTART, day, day, [], RESTART)
    assert [margin for _, margin in seen] == [1, 2, 4, 4, 2.5, 1.375]


def test_deaths_from_memory_do_not_follow_into_another_config(monkeypatch):
    assert launches(monkeypatch, RUNS_OUT, [("apply",)]) == [("first", 1), ("first", 2), ("after 2", 1)]


def test_a_failed_apply_leaves_the_good_config_what_it_had_learned(monkeypatch):
    seen = launches(monkeypatch, RUNS_OUT, [("boot runs out", 56), ("apply",)])
    assert [config for config, _ in seen[2:]] == ["after 2"] * 5 + ["first"] and seen[-1] == ("first", 2)


def test_a_cold_restart_keeps_nothing_and_the_next_one_is_ordinary(monkeypatch):
    world = World(random.Random(0), [RUNS_OUT, [("misfit", 30), ("restart",)], [("cold restart",)], RESTART])
    world.run(monkeypatch)
    *_, guarded, cold, ordinary = (earlier for _, earlier in world.launches)
    assert guarded.misfits and guarded.precautions.added_margin_bytes and not guarded.is_cold
    assert cold.is_cold and not (cold.misfits or cold.precautions.added_margin_bytes or ordinary.is_cold)


def test_only_the_launch_after_wrong_answers_is_told_of_them(monkeypatch):
    world = World(random.Random(0), [[("gives NaN",)], [("dies",)]])
    assert world.run(monkeypatch) == "ready" and world.checkpoint.restarts["wrong_answers"] == 1
    assert [earlier.specs[0].follows_wrong_answers for _, earlier in world.launches] == [False, True, False]


@pytest.mark.parametrize(
    ("for_s", "then", "end", "configs"),
    [
        (20, "restart", "ready", ["first"] * 3),
        (1000, "restart", "failed", ["first"] * 3),
        (30, "apply", "ready", ["first", "after 1", "after 1", "first"]),
    ],
)
def test_a_boot_that_fails_its_canary_gets_one_more_try(monkeypatch, for_s, then, end, configs):
    world = World(random.Random(0), [[("canary fails", for_s), (then,)]])
    assert world.run(monkeypatch) == end and [config for config, _ in world.launches] == configs
