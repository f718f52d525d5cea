"""A deep model's cache grows by a granule in each layer at once, which is not in proportion to its tokens."""

import pytest

from tests.support.resizing_simulation import ResizingSimulation
from tests.support.samples import GIB, MIB
from tests.support.simulation import TOKEN_BYTES
from tests.unit.controller.tuning.test_workspace import least_available

pytestmark = pytest.mark.parametrize("step_mib", [64, 154, 184, 208, 280, 292])


def test_a_loan_stays_and_leaves_short_prompts_their_room(step_mib):
    engine = ResizingSimulation(step_bytes=step_mib * MIB)
    engine.tick(60)
    assert len(engine.events()) == 1 and engine.kv_tokens > engine.budget.kv_tokens
    assert 0 <= (engine.knobs.loan.kv_tokens - engine.kv_tokens) * TOKEN_BYTES < step_mib * MIB
    serial = engine.governor.cache.serial
    assert least_available(engine, 2048) >= engine.floor and engine.governor.cache.serial == serial


@pytest.mark.parametrize("kept_mib", [0, 100])
def test_after_pressure_the_cache_has_its_size_at_boot_if_that_fits_and_does_not_try_otherwise(step_mib, kept_mib):
    engine = ResizingSimulation(step_bytes=step_mib * MIB)
    engine.gpu.outside = 2 * GIB
    engine.tick(2)
    before, engine.gpu.outside = len(engine.events()), kept_mib * MIB
    engine.tick(28)
    assert (engine.kv_tokens == engine.budget.kv_tokens) == (not kept_mib)
    assert not any("short of their room" in event for event in engine.events()[before:])
