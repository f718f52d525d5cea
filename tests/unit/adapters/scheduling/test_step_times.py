import random

import pytest

from tests.support.simulated_scheduler import FAST, SIZES, SMALL_BOX
from tidegate.adapters.scheduling.step_times import StepTimes, work_of
from tidegate.adapters.scheduling.stopwatch import Stopwatch

CHUNK = [(50_000, 1024)]


def taught(hardware, steps, times=None):
    rng, times = random.Random(0), times or StepTimes()
    for _ in range(steps):
        chunks = [(rng.choice([0, rng.randrange(100_000)]), rng.choice(SIZES))]
        times = times.after(work_of(chunks), hardware.seconds(chunks, 0) * rng.uniform(0.9, 1.1))
    return times


@pytest.mark.parametrize("hardware", [FAST, SMALL_BOX])
def test_a_few_steps_teach_the_time_of_others_and_more_teach_the_overhead(hardware):
    for steps, error in ((8, 1 / 3), (50, 0.1)):
        assert taught(hardware, steps).seconds(work_of(CHUNK)) == pytest.approx(hardware.seconds(CHUNK, 0), rel=error)
    assert taught(hardware, 200).overhead_s(0) == pytest.approx(hardware.step_s, rel=0.4)


def test_a_step_that_compiles_a_kernel_teaches_nothing():
    times = taught(FAST, 50)
    assert times.after(work_of(CHUNK), 45).rates == times.rates


@pytest.mark.parametrize(("before", "after"), [(FAST, SMALL_BOX), (SMALL_BOX, FAST)])
def test_a_lasting_change_is_followed(before, after):
    times = taught(after, 30, taught(before, 200))
    assert times.seconds(work_of(CHUNK)) == pytest.approx(after.seconds(CHUNK, 0), rel=0.25)


def test_wild_times_leave_every_rate_positive_and_finite():
    rng, times = random.Random(0), StepTimes()
    for _ in range(3000):
        work = work_of([(rng.randrange(1 << 20), rng.choice(SIZES))], rng.choice([0, 256]))
        times = times.after(work, 10 ** rng.uniform(-4, 2))
        assert all(0 < rate < 1e6 for rate in times.rates)
    assert taught(FAST, 300, times).seconds(work_of(CHUNK)) == pytest.approx(FAST.seconds(CHUNK, 0), rel=0.25)


def test_a_launch_that_blocks_counts_for_its_prefill_and_not_for_the_decode_step_before_it():
    stopwatch = Stopwatch(iter([5, 108, 110]).__next__)
    stopwatch.launched(1, 0, is_prefill=False)
    stopwatch.launched(2, 1, is_prefill=False)
    assert stopwatch.stop(1) == 5
    stopwatch.launched(3, 6, is_prefill=True)
    assert (stopwatch.stop(2), stopwatch.stop(3)) == (5, 100)


def test_a_step_whose_result_never_comes_is_forgotten():
    stopwatch = Stopwatch(iter([15]).__next__)
    stopwatch.launched(1, 0, is_prefill=True)
    stopwatch.launched(2, 10, is_prefill=False)
    assert stopwatch.stop(2) == 5
