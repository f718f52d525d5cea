"""A workspace in which each step leaves a tensor, and a tensor that is larger than the floor, on a modelled GPU."""

import itertools

import pytest

from tests.support.resizing_simulation import ResizingSimulation
from tests.support.samples import GIB, MIB
from tests.support.simulation import TOKEN_BYTES
from tests.unit.controller.tuning.test_workspace import least_available
from tidegate.controller.tuning.rule import RankMemory, Readings

CONTEXT = 131072
STEPS_A_SECOND = 16


class SparseAttention:
    """As DeepSeek-V4.1 on SGLang: each step's metadata lives until the next has made its own."""

    kept = None

    def __call__(self, malloc, free, chunk, prefix, cell_bytes):
        before, self.kept = self.kept, malloc(chunk * 8192)
        if before:
            free(before)
        activations = malloc(chunk * MIB * 3 // 4)
        free(malloc(chunk * (prefix + chunk) * 8))
        free(activations)


def sparse_engine():
    return ResizingSimulation(floor_gib=1, run_step=SparseAttention())


def ramp(engine, size_bytes):
    """Another process takes 1 GiB a second. Yields before each step. The tuner's readings are nearly a tick old."""
    for number in itertools.count():
        engine.gpu.outside = min(size_bytes, number * GIB // STEPS_A_SECOND)
        assert engine.gpu.read().available_bytes >= 0, "the other process has run out of memory"
        if number % (STEPS_A_SECOND // 4) == 1:
            sample = engine.governor.sample()
        elif number % (STEPS_A_SECOND // 4) == 0 and number:
            engine.now += 0.25
            engine.board.record(engine._views())
            memory = RankMemory(sample.headroom_bytes, sample.reading.usable_bytes, 0.19, sample.cache.returned_bytes)
            engine.loop.tick(Readings({0: memory}), engine.now)
        yield


@pytest.mark.parametrize("after_steps", range(3, 36, 4))
def test_a_long_prompt_that_starts_while_another_process_takes_memory_runs_in_full_chunks(after_steps):
    engine = sparse_engine()
    boot_tokens, done = engine.kv_tokens, 0
    moments = ramp(engine, taken_bytes := boot_tokens * TOKEN_BYTES // 2)
    for _ in itertools.islice(moments, after_steps, after_steps + CONTEXT // 2048):
        done += engine.step(done, CONTEXT, not done)
    assert done == CONTEXT and not any("chunk_tokens" in event or "holding" in event for event in engine.events())
    assert (boot_tokens - engine.kv_tokens) * TOKEN_BYTES < taken_bytes + 2 * GIB


def test_memory_that_is_taken_at_once_costs_the_cache_little_more():
    engine = sparse_engine()
    boot_tokens, engine.gpu.outside = engine.kv_tokens, 3 * GIB
    engine.tick(5)
    assert 0 < (boot_tokens - engine.kv_tokens) * TOKEN_BYTES <= 3 * GIB + 96 * MIB


@pytest.mark.parametrize("first_tokens", [256, 2048, 4096, 16384, 28672, 61440, 81920, 114688])
def test_a_longer_prompt_follows_another_with_no_decoding_between_them(first_tokens):
    engine = sparse_engine()
    engine.prefill(first_tokens)
    assert least_available(engine, CONTEXT) >= engine.floor
    assert engine.sample.counts.carves == 1 and not engine.sample.counts.releases


@pytest.mark.parametrize("pressed_from_steps", [0, 5])
@pytest.mark.parametrize("taken_mib", [300, 1200, 2500])
def test_no_step_crosses_the_floor_because_pressure_has_ended_in_mid_prompt(pressed_from_steps, taken_mib):
    engine, done = sparse_engine(), 0
    engine.pin({"kv_tokens": engine.kv_tokens}, [])
    for number in range(12):
        if number == pressed_from_steps:
            engine.gpu.outside = taken_mib * MIB
            engine.tick(2)
        done += engine.step(done, CONTEXT, not done)
    engine.gpu.outside = 0
    engine.tick(7)
    assert least_available(engine, CONTEXT, done) >= engine.floor and not engine.knobs.hold
    engine.run_step(engine.gpu.memory.malloc, engine.gpu.memory.free, 1, 0, 4)  # it decodes
    engine.tick(30)
    assert set(engine.prefill(CONTEXT)) == {2048}
