"""A GPU's memory behind a cache, on a stand-in for the driver."""

import contextlib
import random

import pytest

from tests.support.virtual_memory import Driver
from tidegate.adapters.resizing.device_memory import DeviceMemory
from tidegate.adapters.resizing.spans import joined

GRANULE, GRANULES, FREE = Driver.granule_bytes, 300, 1000


def new_region():
    memory = DeviceMemory(driver := Driver(FREE))
    return driver, memory, memory.region(GRANULES * GRANULE - 3)


@pytest.mark.parametrize("seed", range(8))
def test_kept_content_stays_new_content_is_zero_no_address_faults_and_nothing_leaks(seed):
    own, (driver, memory, region) = random.Random(seed), new_region()
    kept, taken_by_others = {}, 0
    for turn in range(1, 40):
        cuts = [own.randrange(GRANULES * GRANULE - 200) for _ in range(own.choice([0, 1, 8]))]
        spans = joined([range(own.randrange(GRANULES * GRANULE - 3)), *(range(at, at + 40) for at in cuts)])
        wanted = {byte // GRANULE for span in spans for byte in span}
        driver.free_granules += taken_by_others
        driver.free_granules -= (taken_by_others := driver.free_granules * (own.random() < 0.2))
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
