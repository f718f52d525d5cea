"""A deep model's cache grows by a granule in each layer at once, which is not in proportion to its tokens."""

import collections

import pytest

from tests.support.resizing_simulation import ResizingSimulation
from tests.support.samples import GIB, MIB
from tidegate.controller.tuning.rule import RankMemory, Readings

with_steps = pytest.mark.parametrize("step_mib", [64, 154, 184, 208, 280, 292])


@with_steps
@pytest.mark.parametrize("kept_mib", [0, 200])  # more than the margin
def test_after_pressure_the_cache_has_its_size_at_boot_if_that_fits_and_does_not_try_otherwise(step_mib, kept_mib):
    engine = ResizingSimulation(step_bytes=step_mib * MIB)
    engine.gpu.outside = 2 * GIB
    engine.tick(2)
    before, engine.gpu.outside = len(engine.events()), kept_mib * MIB
    engine.tick(28)
    assert (engine.kv_tokens == engine.budget.kv_tokens) == (not kept_mib)
    assert not any("stayed clear" not in event for event in engine.events()[before:])


@with_steps
def test_readings_from_before_it_grew_back_do_not_shrink_it_again(step_mib):
    engine, late, sizes = ResizingSimulation(step_bytes=step_mib * MIB), collections.deque(maxlen=10), []
    for tick in range(130):
        engine.now, engine.gpu.outside = engine.now + 0.5, 2 * GIB * (tick < 16)
        engine.board.record(engine._views())
        late.append(RankMemory(engine.sample.headroom_bytes, 0, 4.5, engine.sample.cache.returned_bytes))
        engine.loop.tick(Readings({0: late[0]}), engine.now)
        sizes.append(engine.knobs.kv_tokens)
    assert sizes[30:] == sorted(sizes[30:]) and sizes[30] < sizes[-1] == engine.budget.kv_tokens


@with_steps
def test_the_rounding_of_a_shrink_is_not_taken_for_more_pressure(step_mib):
    engine = ResizingSimulation(step_bytes=step_mib * MIB)
    engine.gpu.outside = 3 * GIB
    engine.tick(5)
    assert len(engine.events()) == 1
