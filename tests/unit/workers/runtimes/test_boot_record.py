import dataclasses

import pytest

from tidegate.adapters.domain.cache import Addresses, KvCost
from tidegate.adapters.domain.readings import Reading
from tidegate.adapters.protocol.keeping import CacheLabel, StandbyPlan
from tidegate.adapters.protocol.messages import (
    Agreement,
    Allowance,
    Barrier,
    Capabilities,
    Confirmation,
    Go,
    Hello,
    Knobs,
    Loaded,
    Offer,
    Proceed,
)
from tidegate.controller.tuning.control import VERSION_STEP
from tidegate.workers.runtimes.boot_record import BootRecord, Replay
from tidegate.workers.spec import LaunchError

READING = Reading("cuda", "gpu:0", 100, 50, 40, 30)
LABEL = CacheLabel("a launch", "a layout", 1500)
CONFIRMATION = Confirmation(READING, 1000, 900, 256, 1, addresses=Addresses(1500, 8), label=LABEL)
OFFER = Offer(READING, 10, KvCost(8, 0, 1), 900)
KNOBS = Knobs(VERSION_STEP, 256, 0, 0, 0, 0, kv_tokens=1000, workspace_bytes=64)


def recorded(confirmation=CONFIRMATION):
    record = BootRecord()
    for answer in (Capabilities(), Allowance(5, None, (None,)), Agreement(1100, 1), Agreement(1000, 1)):
        record.note([], answer)
    record.note([confirmation], Go(KNOBS, 900, (), probed="the profile"))
    return record


def test_each_standby_gets_the_serving_boots_sizes_and_profile_with_a_scratch_cache():
    record = recorded()
    for _ in range(2):
        replay = Replay(record, 300, 20)
        assert replay.answer([Hello(0, 1, "1", ())]).standby == StandbyPlan(300, 20, LABEL)
        assert replay.answer([Loaded(READING, 256)]).stored == "the profile"
        assert replay.answer([Barrier()]) == Proceed()
        assert [replay.answer([OFFER]).kv_tokens for _ in range(2)] == [1100, 1000]
        knobs = replay.answer([dataclasses.replace(CONFIRMATION, reading=None)]).knobs
        assert (knobs.kv_tokens, knobs.workspace_bytes, knobs.chunk_tokens) == (300, 0, 256)
        assert knobs.version < replay.parking_knobs.version < KNOBS.version


@pytest.mark.parametrize("change", [{"kv_tokens": 999}, {"context_tokens": 800}, {"addresses": None}])
def test_one_that_makes_another_cache_does_not_boot(change):
    with pytest.raises(LaunchError, match="another cache"):
        Replay(recorded(), 300, 20).answer([dataclasses.replace(CONFIRMATION, **change)])


def test_a_cache_of_one_size_has_none():
    with pytest.raises(LaunchError, match="cannot be resized"):
        Replay(recorded(dataclasses.replace(CONFIRMATION, label=None)), 300, 20)
