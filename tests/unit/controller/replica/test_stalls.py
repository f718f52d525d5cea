"""When an engine counts as stuck."""

import dataclasses
from types import SimpleNamespace

from tests.support.simulation import Simulation
from tidegate.adapters.rank import Rank
from tidegate.controller.replica import stalls


def watch_for(seconds, pulse_of, answers, times=None):
    """Two ranks under a deadline of 120 s. Returns the stall and its time, if there is one."""
    watch, asked = stalls.Watch(0), 0
    for now in times or range(seconds):
        samples = {rank: (SimpleNamespace(pulse=pulse_of(rank, now) + asked * answers), 0) for rank in (0, 1)}
        if isinstance(watch := stalls.judge(watch, now, samples, 120), stalls.Stall):
            return watch.rank, now
        asked += watch.ask_now
    return None


def test_neither_an_idle_engine_nor_a_slow_one_is_stuck():
    assert watch_for(1000, lambda rank, now: 7, answers=True) is None
    assert watch_for(1000, lambda rank, now: now // 110, answers=False) is None


def test_a_rank_that_stops_in_a_step_is_blamed_by_the_deadline():
    rank, when = watch_for(1000, lambda rank, now: min(now, 51 - rank), answers=False)
    assert rank == 1 and 170 <= when <= 174


def test_a_controller_that_was_suspended_asks_before_it_blames():
    assert watch_for(0, lambda rank, now: 7, answers=True, times=[0, 1, 5000, 5001, 5002]) is None


def test_a_held_engine_answers_and_one_that_lets_work_wait_does_not():
    sim = Simulation()
    rank = SimpleNamespace(governor=sim.governor, _use_logits_budget=id, _news=SimpleNamespace(set=int))

    def pulse_after(knobs, work_waits):
        Rank.apply(rank, knobs, work_waits)
        return sim.governor.latest().pulse

    held = dataclasses.replace(knobs := sim.governor.knobs, version=knobs.version + 2, hold=True)
    assert [pulse_after(*case) for case in [(knobs, False), (knobs, True), (held, True), (held, True)]] == [1, 1, 1, 2]


def stalled_after(compiles, silent=()):
    """Two ranks whose step never ends. `compiles` gives the ranks that compile at each time."""
    watch = stalls.Watch(0)
    for now in range(5000):
        samples = {rank: (SimpleNamespace(pulse=7), now * (rank in silent)) for rank in (0, 1)}
        if isinstance(watch := stalls.judge(watch, now, samples, 120, compiles(now), 3600), stalls.Stall):
            return watch.rank, now
    return None


def test_ten_minutes_of_compiling_are_no_stall_and_a_collective_that_spins_is():
    assert stalled_after(lambda now: [])[1] in range(120, 125)
    assert stalled_after(lambda now: [1] * (now < 600))[1] in range(719, 725)
    assert stalled_after(lambda now: [1], silent=[1]) == (1, 3602)


def test_a_frozen_rank_is_caught_as_fast_while_another_compiles():
    assert stalled_after(lambda now: [0], silent=[1]) == stalled_after(lambda now: [], silent=[1]) == (1, 61)


def test_another_process_that_is_stuck_is_a_stall_though_the_ranks_go_on():
    watch = stalls.Watch(0)
    for now in range(100):
        samples = {0: (SimpleNamespace(pulse=now), 0)}
        if isinstance(watch := stalls.judge(watch, now, samples, 120, stuck_s={"the detokenizer": now}), stalls.Stall):
            break
    assert (watch.rank, watch.reason) == (None, "the detokenizer has been stuck for 61 s")


def test_the_old_readings_of_a_worker_that_has_just_woken_blame_nobody():
    watch = stalls.Watch(0)
    for now, age_s in enumerate([0, 300, 301, 0, 0, 0, 0, 0, 300, 0]):
        watch = stalls.judge(watch, now, {0: (SimpleNamespace(pulse=now), age_s)}, 120)
        assert isinstance(watch, stalls.Watch)
