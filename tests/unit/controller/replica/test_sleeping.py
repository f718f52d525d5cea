"""A sleep, with the real tuner, resizer and governor. The GPU is modelled."""

import dataclasses
from types import SimpleNamespace

import pytest

from tests.support.resizing_simulation import ResizingSimulation
from tests.support.samples import GIB
from tidegate.adapters.protocol.messages import Sleep
from tidegate.controller.replica.sleeping import hosts_have_room
from tidegate.controller.tuning.control import version_after


def sleep_and_wake(engine, meanwhile=lambda: None, shares_memory=True):
    engine.board.post(shares_memory=shares_memory)
    version = version_after(engine.knobs.version)

    def sleep_on_ranks(knobs):
        assert engine.kv_tokens == 256
        meanwhile()
        return engine.loop.wake(knobs.version)

    asleep = dataclasses.replace(engine.knobs, version=version, kv_tokens=256, sleep=Sleep(False))
    awake = engine.resizer.sleep(asleep, sleep_on_ranks)
    assert awake.version > version and awake.sleep is None
    engine.governor.apply(awake)


def test_it_wakes_with_one_context_and_grows_by_its_grant():
    engine = ResizingSimulation()
    full_tokens, sizes = engine.kv_tokens, engine.board.snapshot.tuning.cache
    sleep_and_wake(engine)
    engine.tick()
    assert engine.kv_tokens == sizes.min_tokens < full_tokens
    engine.board.post(granted_tokens=full_tokens)
    engine.tick()
    assert engine.kv_tokens == full_tokens


def test_with_no_neighbour_left_it_wakes_at_its_full_size():
    engine = ResizingSimulation()
    full_tokens = engine.kv_tokens
    sleep_and_wake(engine, shares_memory=False)
    assert engine.kv_tokens == full_tokens


def test_it_does_not_serve_on_a_cache_that_could_not_grow():
    engine = ResizingSimulation()
    with pytest.raises(MemoryError, match="cannot grow after the sleep"):
        sleep_and_wake(engine, lambda: setattr(engine.gpu, "outside", 16 * GIB))


@pytest.mark.parametrize(
    ("addresses", "source", "has_room"), [("ab", "cuda", True), ("aa", "cuda", False), ("aa", "meminfo", True)]
)
def test_weights_move_only_to_a_host_that_keeps_half_of_its_free_memory(addresses, source, has_room):
    sample = SimpleNamespace(weights=SimpleNamespace(size_bytes=30 * GIB), reading=SimpleNamespace(source=source))
    view = SimpleNamespace(samples={0: (sample, 0)}, host_available_bytes=100 * GIB)
    assert hosts_have_room({0: view, 1: view}, list(addresses)) == has_room
