"""The size of the KV cache under pressure, and as the operator sets it. The GPU is modelled."""

import itertools

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.support.resizing_simulation import PAGE_TOKENS, ResizingSimulation
from tests.support.samples import GIB, MIB
from tests.support.simulation import TOKEN_BYTES, Simulation
from tidegate.controller.admin import views
from tidegate.controller.config.values import KvPin
from tidegate.controller.errors import EngineFailure, Refusal
from tidegate.controller.tuning import loop
from tidegate.controller.tuning.pins import Pins
from tidegate.controller.tuning.rule import RankMemory, Readings

CONTEXT, MARGIN_BYTES = 131072, 96 * MIB


def resizes(engine):
    return [event for event in engine.events() if "kv_tokens" in event or "KV cache" in event]


def status(engine):
    return views.status(engine.board.snapshot)


def test_half_of_the_cache_goes_to_another_process_with_no_hold_and_no_smaller_chunk_and_comes_back():
    engine = ResizingSimulation()
    boot_tokens, chunks = engine.kv_tokens, engine.prefill(CONTEXT)
    while engine.gpu.outside < boot_tokens * TOKEN_BYTES // 2:
        engine.gpu.outside += GIB // 2
        engine.tick()
        assert not engine.knobs.hold and engine.gpu.read().available_bytes >= engine.floor
    assert (
        engine.prefill(CONTEXT) == chunks and engine.gpu.total - engine.gpu.outside - engine.floor > engine.resting / 2
    )
    returned_bytes = status(engine).kv_cache.returned_bytes
    assert returned_bytes == (boot_tokens - engine.kv_tokens) * TOKEN_BYTES
    assert engine.gpu.outside < returned_bytes <= engine.gpu.outside + MARGIN_BYTES
    engine.gpu.outside = 0
    engine.tick(4)
    assert engine.kv_tokens < boot_tokens
    engine.tick(3)
    assert engine.kv_tokens == status(engine).kv_tokens == boot_tokens
    assert "above the floor and wants" in resizes(engine)[0] and "clear of the floor for 5 s" in resizes(engine)[-1]


def test_prefills_are_held_only_once_the_cache_is_at_its_least_or_running_requests_need_it():
    engine = ResizingSimulation()
    engine.pool.running_tokens = boot_tokens = engine.kv_tokens
    engine.gpu.outside = 4 * GIB
    engine.tick(1)
    assert engine.knobs.hold and engine.kv_tokens == boot_tokens and not engine.resizer.admits
    engine.pool.running_tokens = 0
    engine.tick(1)
    assert not engine.knobs.hold and engine.resizer.admits and CONTEXT < engine.kv_tokens < boot_tokens
    engine.gpu.outside = 16 * GIB
    engine.tick(1)
    assert engine.knobs.hold and engine.kv_tokens == CONTEXT == status(engine).kv_cache.min_tokens


def test_pressure_that_comes_and_goes_moves_the_cache_ever_more_rarely():
    engine, sizes = ResizingSimulation(), []
    for second in range(600):
        engine.gpu.outside = 3 * GIB * (second % 30 < 5) + second % 7 * 20 * MIB
        engine.tick(1)
        sizes.append(engine.kv_tokens)
    rises = [second for second, (before, after) in enumerate(itertools.pairwise(sizes)) if after > before]
    assert rises == [9, 18, 44, 84] and len(set(sizes[120:])) == 1  # the wait of 40 s outlasts every calm


def test_memory_that_flickers_does_not_keep_the_cache_from_growing():
    engine, sizes = ResizingSimulation(), []
    engine.gpu.outside = 4 * GIB
    engine.tick(3)
    for tick in range(100):
        engine.gpu.outside = GIB + tick % 2 * 150 * MIB
        engine.tick()
        sizes.append(engine.kv_tokens)
    assert sizes == sorted(sizes) and sizes[0] < sizes[-1]


def test_a_reading_from_before_a_shrink_does_not_shrink_it_again():
    engine = ResizingSimulation()
    engine.gpu.outside = 3 * GIB
    late = Readings({0: RankMemory(engine.governor.sample().headroom_bytes, 0, 0)})
    for _ in range(20):
        engine.loop.tick(late, engine.now)
    assert len(resizes(engine)) == 1 and not engine.knobs.hold


def test_growth_does_not_count_on_the_memory_of_requests_that_stay_beyond_the_new_size():
    engine = ResizingSimulation()
    engine.pool.unmovable = [engine.pool.blocks - 100 * n for n in range(1, 9)]
    engine.loop.submit({"kv_tokens": 200_000}, [])
    engine.tick()
    engine.gpu.outside = engine.gpu.read().available_bytes - engine.floor - GIB
    with pytest.raises(Refusal, match="above its floor, and would need 2,500"):
        engine.pin({"kv_tokens": 280_000}, [])


def test_a_size_from_the_config_stays_until_the_operator_sets_another_or_auto():
    engine = ResizingSimulation(kv=KvPin(tokens=400_000))
    engine.tick(40)
    engine.gpu.outside = 6 * GIB
    engine.tick(2)
    assert engine.kv_tokens == 400_000 and engine.knobs.hold and status(engine).kv_cache.pinned
    assert engine.pin({"kv_tokens": 200_001}, []).knobs.kv_tokens == engine.kv_tokens == 200_000 + PAGE_TOKENS
    engine.tick(40)
    assert engine.kv_tokens == 200_000 + PAGE_TOKENS and not engine.knobs.hold
    engine.pin({}, ["kv_tokens"])
    engine.tick(12)
    assert 250_000 < engine.kv_tokens < 400_000 and not status(engine).kv_cache.pinned


@pytest.mark.parametrize("why", ["above its floor", "no pages"])
def test_growth_that_is_refused_leaves_every_pin_as_it_was(tmp_path, why):
    engine = ResizingSimulation(kv=KvPin(tokens=200_000), pins=Pins(tmp_path))
    engine.pin({"chunk_tokens": 512}, [])
    engine.gpu.outside, engine.backing.fails = (6 * GIB, False) if "floor" in why else (0, True)
    with pytest.raises(Refusal, match=f"the KV cache cannot grow: rank 0 .*{why}"):
        engine.pin({"kv_tokens": 500_000, "empty_cache_tokens": 7}, ["chunk_tokens"])
    assert (engine.kv_tokens, engine.knobs.kv_tokens, engine.knobs.chunk_tokens) == (200_000, 200_000, 512)
    assert Pins(tmp_path).values == engine.control.pins == {"chunk_tokens": 512} and status(engine).kv_cache.pinned


def test_a_size_outside_the_bounds_or_for_a_fixed_cache_is_refused_with_the_reason():
    engine = ResizingSimulation()
    for tokens in (CONTEXT - 1, engine.kv_tokens + 1, 0):
        with pytest.raises(Refusal, match=f"allowed: {CONTEXT} to {engine.kv_tokens} .*full context"):
            engine.pin({"kv_tokens": tokens}, [])
    with pytest.raises(Refusal, match="cannot be resized: the engine sizes it"):
        Simulation().pin({"kv_tokens": CONTEXT}, [])


def test_a_stored_size_is_applied_at_boot_or_set_aside_if_the_ranks_refuse_it(tmp_path):
    Pins(tmp_path).update({"kv_tokens": 300_000}, [])
    assert ResizingSimulation(kv=KvPin(tokens=200_000), pins=Pins(tmp_path)).kv_tokens == 300_000
    Pins(tmp_path).update({"floor_bytes": 12 * GIB}, [])
    engine = ResizingSimulation(kv=KvPin(tokens=200_000), pins=Pins(tmp_path))
    engine.tick(5)
    assert engine.kv_tokens == 200_000 and sum("cannot grow" in event for event in engine.events()) == 1
    assert "the pin kv_tokens=300000 is kept but not applied; it did not fit" in status(engine).notes


def test_the_tuner_has_the_cache_while_a_stored_size_is_set_aside():
    engine = ResizingSimulation()
    engine.pin({"kv_tokens": 200_000}, [])
    engine.control.pins["kv_tokens"], engine.gpu.outside = 400_000, 8 * GIB  # as a new controller finds it
    engine.pin({"chunk_tokens": 512}, [])
    engine.gpu.outside = 11 * GIB
    engine.tick(2)
    assert engine.kv_tokens < 200_000 and not engine.knobs.hold and "kv_tokens=400000" in str(status(engine).notes)


def test_a_call_whose_size_is_replaced_before_it_is_reached_is_told_so():
    engine = ResizingSimulation()
    engine.pool.running_tokens = 300_000
    answer = engine.loop.submit({"kv_tokens": 200_000}, [])
    engine.pin({"kv_tokens": 300_000}, [])
    with pytest.raises(EngineFailure, match="another size has been set"):
        answer.result(0)


def test_a_shrink_that_waits_for_running_requests_says_so_and_stands(monkeypatch):
    engine = ResizingSimulation()
    engine.pool.running_tokens = 300_000
    answer = engine.loop.submit({"kv_tokens": 200_000}, [])
    engine.tick()
    assert not answer.done() and engine.kv_tokens == 300_000
    monkeypatch.setattr(loop.time, "monotonic", lambda now=loop.time.monotonic: now() + loop.APPLY_TIMEOUT_S)
    engine.tick()
    with pytest.raises(EngineFailure, match="running requests still use"):
        answer.result(0)
    engine.pool.running_tokens = 0
    engine.tick()
    assert engine.kv_tokens == 200_000


ACTIONS = st.one_of(
    st.tuples(st.just("outside"), st.integers(0, 12 * GIB)),
    st.tuples(st.just("running"), st.integers(0, 400_000)),
    st.tuples(st.just("lose"), st.integers(1, 3)),
    st.tuples(st.just("pin"), st.integers(CONTEXT, 500_000)),
    st.tuples(st.just("wait"), st.sampled_from([1, 12, 35])),
)


@settings(max_examples=12, phases=[Phase.generate])
@given(st.lists(ACTIONS, max_size=15))
def test_whatever_has_happened_the_cache_ends_at_its_size_at_boot(actions):
    engine = ResizingSimulation()
    boot_tokens = engine.kv_tokens
    for action, number in actions:
        engine.gpu.outside = number if action == "outside" else engine.gpu.outside
        engine.lost_deliveries = number if action == "lose" else engine.lost_deliveries
        engine.pool.running_tokens = (
            min(number, engine.kv_tokens) if action == "running" else engine.pool.running_tokens
        )
        if action == "pin":
            engine.loop.submit({"kv_tokens": number}, [])
        engine.tick(number if action == "wait" else 0.5)
        assert engine.kv_tokens >= max(CONTEXT, engine.pool.running_tokens - PAGE_TOKENS)
    engine.gpu.outside = engine.pool.running_tokens = engine.lost_deliveries = 0
    engine.loop.submit({}, ["kv_tokens"])
    engine.tick(90)
    assert engine.knobs.kv_tokens == boot_tokens and sum(engine.prefill(CONTEXT)) == CONTEXT
    assert engine.kv_tokens == boot_tokens


def test_a_shrink_that_returns_nothing_is_not_repeated_and_the_cache_comes_back():
    engine = ResizingSimulation()
    boot_tokens, engine.backing.is_pooled = engine.kv_tokens, True
    engine.gpu.outside += GIB
    engine.tick(20)
    assert 0 < (boot_tokens - engine.kv_tokens) * TOKEN_BYTES <= GIB + MARGIN_BYTES
    engine.gpu.outside -= GIB
    engine.tick(15)
    assert engine.kv_tokens == boot_tokens and not engine.knobs.hold


def test_under_a_fraction_the_cache_takes_no_larger_pin_and_leaves_the_rest_to_others():
    engine = ResizingSimulation(fraction=0.5)
    boot_tokens = engine.kv_tokens
    assert 0 <= engine.gpu.total // 2 - engine.resting < PAGE_TOKENS * TOKEN_BYTES
    engine.tick(70)
    engine.gpu.outside = engine.budget.ranks[0].item("beyond_fraction").bytes
    engine.tick(5)
    assert engine.kv_tokens == boot_tokens and not resizes(engine) and not engine.knobs.hold
    with pytest.raises(Refusal, match=r"memory\.fraction"):
        engine.pin({"kv_tokens": boot_tokens + PAGE_TOKENS}, ())
