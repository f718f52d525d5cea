"""A GPU's memory behind a cache, on a stand-in for the driver."""

import contextlib
import itertools
import random

import pytest

from tests.support.virtual_memory import Driver
from tidegate.adapters.resizing import device_memory
from tidegate.adapters.resizing.device_memory import DeviceMemory
from tidegate.adapters.resizing.spans import joined

GRANULE, GRANULES, FREE = Driver.granule_bytes, 300, 1000


def new_region():
    memory = DeviceMemory(driver := Driver(FREE))
    return driver, memory, memory.region(GRANULES * GRANULE - 3)


@pytest.mark.parametrize("seed", range(8))
def test_kept_content_stays_new_content_is_zero_no_address_faults_and_nothing_leaks(seed):
    rng, (driver, memory, region) = random.Random(seed), new_region()
    kept, taken_by_others = {}, 0
    for turn in range(1, 40):
        cuts = [rng.randrange(GRANULES * GRANULE - 200) for _ in range(rng.choice([0, 1, 8]))]
        spans = joined([range(rng.randrange(GRANULES * GRANULE - 3)), *(range(at, at + 40) for at in cuts)])
        wanted = {byte // GRANULE for span in spans for byte in span}
        driver.free_granules += taken_by_others
        taken_by_others = driver.free_granules if rng.random() < 0.2 else 0
        driver.free_granules -= taken_by_others
        with contextlib.suppress(MemoryError):
            region.keep(spans)
            assert all(driver.read(region.address + at * GRANULE) != "garbage" for at in wanted)
            kept |= dict.fromkeys(wanted - kept.keys())
        kept = {at: value for at, value in kept.items() if at in wanted}
        content = [driver.read(region.address + at * GRANULE) for at in range(GRANULES)]
        assert all(value in (None, content[at]) for at, value in kept.items())
        for at in kept:
            kept[at] = (turn, at)
            driver.write(region.address + at * GRANULE, kept[at])
        assert (FREE - driver.free_granules - taken_by_others) * GRANULE == region.size_bytes + memory.overhead_bytes


def test_a_shrink_gives_back_all_but_the_last_granule_that_it_touches():
    driver, _, region = new_region()
    region.keep([range(280 * GRANULE)])
    before = driver.free_granules
    region.keep([range(34 * GRANULE + 1)])
    assert (driver.free_granules - before, region.size_bytes) == (245, 35 * GRANULE)
    region.keep([range(100 * GRANULE)])
    assert {driver.read(region.address + at * GRANULE) for at in range(GRANULES)} == {0}


def filled_region(granules):
    """Each granule that it keeps holds its own number."""
    driver, memory, region = new_region()
    region.keep([range(granules * GRANULE)])
    for at in range(granules):
        driver.write(region.address + at * GRANULE, at)
    return driver, memory, region


def assert_sound(driver, memory, region, granules):
    content = [driver.read(region.address + at * GRANULE) for at in range(GRANULES)]
    assert content[:granules] == list(range(granules)) and "garbage" not in content
    assert (FREE - driver.free_granules) * GRANULE == region.size_bytes + memory.overhead_bytes


def calls_of_a_resize(before, after):
    (driver, _, region), calls = filled_region(before), []
    driver.fault = calls.append
    region.keep([range(after * GRANULE)])
    return calls


def fail_once(driver, number, error):
    numbers = itertools.count()
    driver.fault = lambda name: error if next(numbers) == number else None


def run_out_from(driver, number):
    numbers = itertools.count()
    driver.fault = lambda name: (
        MemoryError() if next(numbers) >= number and name in ("create", "map", "allow") else None
    )


@pytest.fixture
def no_pauses(monkeypatch):
    monkeypatch.setattr(device_memory, "RETRY_PAUSES_S", (0, 0, 0))


@pytest.mark.parametrize("error", [MemoryError, OSError])
def test_a_growth_in_which_any_one_call_fails_is_made_or_undone_and_the_next_one_succeeds(error, no_pauses):
    refusals = 0
    for number in range(len(calls_of_a_resize(43, 150))):
        driver, memory, region = filled_region(43)
        fail_once(driver, number, error)
        try:
            region.keep([range(150 * GRANULE)])
        except error:
            refusals += 1
            assert region.size_bytes == 43 * GRANULE
        assert_sound(driver, memory, region, 43)
        region.keep([range(150 * GRANULE)])
        assert_sound(driver, memory, region, 43)
        assert region.size_bytes == 150 * GRANULE
    assert refusals


@pytest.mark.parametrize("error", [MemoryError, OSError])
def test_a_shrink_in_which_any_one_call_fails_keeps_the_content_and_raises_nothing(error, no_pauses):
    calls = calls_of_a_resize(150, 43)
    assert set(calls) == {"create", "release", "map", "allow", "unmap", "copy", "synchronize"}
    for number in range(len(calls)):
        driver, memory, region = filled_region(150)
        fail_once(driver, number, error)
        region.keep([range(43 * GRANULE)])
        assert_sound(driver, memory, region, 43)
        region.keep([range(43 * GRANULE)])
        assert region.size_bytes == 43 * GRANULE


@pytest.mark.parametrize(("before", "after"), [(43, 150), (150, 43)])
def test_a_driver_that_stays_out_of_memory_loses_no_content_and_a_later_call_mends_the_rest(before, after, no_pauses):
    for number in range(len(calls_of_a_resize(before, after))):
        driver, memory, region = filled_region(before)
        run_out_from(driver, number)
        with contextlib.suppress(MemoryError):
            region.keep([range(after * GRANULE)])
            assert_sound(driver, memory, region, 43)
        driver.fault = lambda name: None
        region.keep([range(43 * GRANULE)])
        assert_sound(driver, memory, region, 43)
        assert region.size_bytes == 43 * GRANULE
