"""The agent's real holder, with a GPU's memory on a stand-in for the driver."""

import os
import random
from pathlib import Path

import pytest

from tests.support.serve import eventually
from tests.support.virtual_memory import Driver
from tidegate.adapters.keeping import slab_test
from tidegate.adapters.protocol import holding
from tidegate.adapters.protocol.holding import Slab
from tidegate.adapters.resizing.device_memory import DeviceMemory
from tidegate.adapters.resizing.spans import joined
from tidegate.workers.agent import holder as holder_module

GRANULE, GRANULES, FREE = Driver.granule_bytes, 300, 1000


def used_bytes(driver):
    driver.collect()
    return (FREE - driver.free_granules) * GRANULE


@pytest.mark.parametrize("seed", range(4))
def test_a_gpus_content_outlives_its_process_and_a_shrink_closes_the_agents_descriptors(launch, holder, seed):
    rng, driver, content = random.Random(seed), Driver(FREE), {}
    for generation in range(6):
        memory = DeviceMemory(driver, shelf := launch())
        region = memory.region(GRANULES * GRANULE)
        for slab, descriptor in shelf.slabs():
            region.restore(slab, descriptor)
        region.finish_restoring()
        for turn in range(3):
            found = [driver.read(region.address + at * GRANULE) for at in range(GRANULES)]
            assert all(found[at] == value for at, value in content.items())
            beyond = rng.randrange(GRANULES)
            spans = joined([range(rng.randrange(1, GRANULES)), range(beyond, beyond + 1)])
            region.keep([range(span.start * GRANULE, span.stop * GRANULE) for span in spans])
            content = {at: content.get(at, (generation, turn, at)) for span in spans for at in span}
            for at, value in content.items():
                driver.write(region.address + at * GRANULE, value)
            assert holder.size_bytes("shelf") == region.size_bytes == used_bytes(driver) - memory.overhead_bytes
        driver.end_process()
    assert holder.clear() and used_bytes(driver) == 0


def test_a_slab_that_cannot_be_exported_fails_no_growth_and_leaves_nothing_held(launch, holder):
    region = DeviceMemory(driver := Driver(FREE), shelf := launch()).region(GRANULES * GRANULE)
    region.keep([range(100 * GRANULE)])
    driver.fault = lambda name: OSError("no descriptors") if name == "export" else None
    region.keep([range(200 * GRANULE)])
    assert region.size_bytes == 200 * GRANULE and "no descriptors" in shelf.problem and not holder.clear()


def test_an_agent_with_too_few_descriptors_holds_nothing_and_names_the_limit(launch, holder, monkeypatch):
    shelf = launch()
    shelf.put(Slab(0, 0, 1), 0)
    monkeypatch.setattr(holder_module, "LOW_DESCRIPTORS", 1 << 30)
    shelf.put(Slab(0, 1, 1), 0)
    assert "ulimit -Hn" in shelf.problem and not holder.clear()


def test_a_frozen_agent_holds_a_rank_up_only_until_the_deadline_and_then_lets_go(launch, holder, monkeypatch):
    monkeypatch.setattr(holding, "TIMEOUT_S", 0.2)
    shelf = launch()
    shelf.put(Slab(0, 0, 1), 0)
    with holder._lock:
        shelf.set_label("late")
    assert "timed out" in shelf.problem
    eventually(lambda: holder.label("shelf") is None and not holder._shelves, 5)


def test_a_process_of_the_last_launch_can_no_longer_change_a_shelf(launch, holder):
    old = launch()
    old.set_label("kept")
    new = launch()
    old.set_label("stale")
    assert old.problem and new.label() == "kept"


def test_no_child_of_the_agent_inherits_a_descriptor(launch):
    (shelf := launch()).put(Slab(0, 0, 1), 0)
    held = [
        int(link.name) for link in Path("/proc/self/fd").iterdir() if int(link.name) >= holder_module.LOW_DESCRIPTORS
    ]
    assert held and not any(map(os.get_inheritable, held))
    assert [os.get_inheritable(descriptor) for _, descriptor in shelf.slabs()] == [False]


def device_problem(driver, shelf):
    return slab_test.problem(slab_test.DeviceSlabs(driver), shelf, lambda: -used_bytes(driver), GRANULE)


def test_a_sound_gpu_passes_the_self_test_and_has_all_its_memory_back(launch):
    assert device_problem(driver := Driver(FREE), launch()) == "" and used_bytes(driver) == 0


@pytest.mark.parametrize("call", ["create", "export", "take", "map"])
def test_a_driver_that_cannot_do_a_step_fails_the_self_test(launch, call):
    driver = Driver(FREE)
    driver.fault = lambda name: OSError("not supported") if name == call else None
    assert "not supported" in device_problem(driver, launch()) and used_bytes(driver) == 0


def test_a_driver_that_loses_the_content_or_keeps_the_memory_fails_the_self_test(launch, monkeypatch):
    monkeypatch.setattr(slab_test, "RETURN_WAITS_S", (0,))
    forgetful, greedy = Driver(FREE), Driver(FREE)
    forgetful.download = lambda address, into: None
    greedy.collect = lambda: None
    assert "other content" in device_problem(forgetful, launch())
    assert "has not come back" in device_problem(greedy, launch())


@pytest.mark.parametrize("adopts", [True, False])
def test_a_standbys_scratch_reaches_no_shelf_and_it_then_maps_the_kept_slabs_or_makes_its_own(
    holder, tmp_path, monkeypatch, adopts
):
    monkeypatch.setattr(holder_module, "MAX_DESCRIPTORS", 3)
    driver, paths, size_bytes = Driver(FREE), (f"{tmp_path}/a", f"{tmp_path}/b"), 200 * GRANULE
    holder.listen(paths[0])
    serving = DeviceMemory(driver, serving_shelf := holding.Shelf(paths[0], "shelf")).region(GRANULES * GRANULE)
    serving.keep([range(size_bytes)])
    driver.write(serving.address + 199 * GRANULE, "kept")
    holder.listen_too(paths[1])
    standby = DeviceMemory(driver, shelf := holding.Shelf(paths[1], "shelf", connects=False)).region(GRANULES * GRANULE)
    standby.keep([range(40 * GRANULE)])
    standby.keep([])
    standby.bare([range(220 * GRANULE)])
    assert holder.size_bytes("shelf") == serving_shelf.size_bytes() == size_bytes

    holder.stop_listening(paths[0])
    serving_shelf.clear()
    shelf.connect()
    if adopts:
        for slab, descriptor in shelf.slabs():
            standby.restore(slab, descriptor)
        standby.finish_restoring()
    else:
        shelf.clear()
    standby.keep([range(size_bytes)])
    contents = [driver.read(standby.address + at * GRANULE) for at in range(GRANULES)]
    assert ("kept" in contents) == (contents[199] == "kept") == adopts and holder.size_bytes("shelf") == size_bytes
