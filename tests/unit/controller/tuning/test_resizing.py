"""The size of the KV cache under pressure, with short prompts, and as the operator sets it. The GPU is modelled."""

import contextlib
import itertools

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.support.allocator import prefill_step
from tests.support.resizing_simulation import PAGE_TOKENS, STRAGGLER_BYTES, ResizingSimulation
from tests.support.samples import GIB, MIB
from tests.support.simulation import TOKEN_BYTES, Simulation
from tests.unit.controller.tuning.test_learning import serve, short_probe
from tidegate.controller.admin import views
from tidegate.controller.config.schema import KvPin
from tidegate.controller.errors import EngineFailure, Refusal
from tidegate.controller.tuning import loop
from tidegate.controller.tuning.cache_policy import GAP_BYTES
from tidegate.controller.tuning.pins import Pins
from tidegate.controller.tuning.policy import RankMemory, Readings

CONTEXT = 131072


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
    assert engine.gpu.outside < returned_bytes <= engine.gpu.outside + GIB + GAP_BYTES
    engine.gpu.outside = 0
    engine.tick(9)
    assert engine.kv_tokens < boot_tokens
    engine.tick(3)
    assert engine.kv_tokens == status(engine).kv_tokens == boot_tokens
    assert "short of their room" in resizes(engine)[0] and "memory free for 10 s" in resizes(engine)[-1]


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
    assert len(rises) == 2 and len(set(sizes[120:])) == 1


def test_memory_that_flickers_is_no_trend_for_the_cache_to_get_ahead_of():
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
    late = Readings({0: RankMemory(engine.governor.sample().headroom_bytes, 0, 0, engine.kv_tokens)})
    for _ in range(20):
        engine.loop.tick(late, engine.now)
    assert len(resizes(engine)) == 1 and not engine.knobs.hold


def test_the_cache_has_the_room_of_long_prompts_until_one_comes_which_runs_in_the_same_chunks():
    engine = ResizingSimulation()
    boot_tokens, chunks, (rank,) = engine.kv_tokens, engine.prefill(CONTEXT), engine.budget.ranks
    engine.tick(32)
    room_bytes = rank.item("transient").bytes + rank.item("allocator_slack").bytes
    assert status(engine).kv_cache.lent_tokens == engine.kv_tokens - boot_tokens > 0.8 * room_bytes / TOKEN_BYTES
    engine.gpu.take_peaks()
    assert engine.prefill(2048) == [chunks[0]] and engine.kv_tokens > boot_tokens
    assert engine.gpu.total - engine.gpu.take_peaks()[0] >= engine.floor
    assert engine.prefill(CONTEXT) == chunks and engine.kv_tokens == boot_tokens  # with no tick in between
    engine.tick(50)
    assert engine.kv_tokens == boot_tokens and engine.prefill(CONTEXT) == chunks
    engine.tick(15)
    lent, recalled, lent_again = resizes(engine)
    assert "for 30 s" in lent and "prompts need their room" in recalled and "for 60 s" in lent_again


def test_short_prompts_run_in_smaller_chunks_for_a_larger_loan_until_more_than_a_full_chunk_waits():
    engine = ResizingSimulation(32768, total_gib=12)
    boot_tokens, (rank,) = engine.kv_tokens, engine.budget.ranks
    engine.tick(32)
    room_bytes = rank.item("transient").bytes + rank.item("allocator_slack").bytes
    assert (engine.kv_tokens - boot_tokens) * TOKEN_BYTES > 0.7 * room_bytes
    engine.gpu.take_peaks()
    assert engine.prefill(1024) == [512] * 2 and engine.gpu.total - engine.gpu.take_peaks()[0] >= engine.floor
    engine.pool.queued_tokens = [1000]
    assert engine.prefill(1000) == [512, 488] and engine.kv_tokens > boot_tokens
    engine.pool.queued_tokens = [1000, 100]
    assert engine.prefill(1000) == [1000] and engine.kv_tokens == boot_tokens


def test_a_prompt_that_a_loan_would_cut_into_more_than_two_chunks_recalls_it():
    engine = ResizingSimulation(32768, total_gib=12)
    boot_tokens = engine.kv_tokens
    engine.tick(32)
    assert engine.kv_tokens > boot_tokens and engine.prefill(1025) == [1025] and engine.kv_tokens == boot_tokens


def test_a_loan_is_a_little_smaller_where_that_gives_short_prompts_a_larger_chunk():
    def step(malloc, free, chunk, prefix, _):
        free(malloc(chunk * (MIB // 4 + 16 * prefix)))

    engine = ResizingSimulation(run_step=step)
    (rank,) = engine.budget.ranks
    engine.tick(32)
    room_bytes = rank.item("transient").bytes + rank.item("allocator_slack").bytes
    assert 0.8 < status(engine).kv_cache.lent_tokens * TOKEN_BYTES / room_bytes < 0.85
    assert engine.prefill(2048) == [2048] and status(engine).kv_cache.lent_tokens


def test_an_output_that_grows_long_leaves_a_loan_in_place_until_a_prompt_waits():
    engine = ResizingSimulation()
    engine.tick(32)
    engine.pool.prompt_tokens = CONTEXT
    engine.resizer.step(prompts_wait=False)
    assert engine.kv_tokens == engine.knobs.loan.kv_tokens
    engine.resizer.step(prompts_wait=True)
    assert engine.kv_tokens == engine.budget.kv_tokens


def after_learning():
    """Real steps have taken far less than the probe's estimate. Returns the room that the boot kept, too."""
    engine = ResizingSimulation(probed=short_probe())
    (rank,) = engine.budget.ranks
    serve(engine, CONTEXT)
    serve(engine, CONTEXT)
    engine.tick(64)
    return engine, rank.item("transient").bytes + rank.item("allocator_slack").bytes


def test_the_room_that_real_steps_have_shown_no_need_for_is_lent_too():
    engine, room_bytes = after_learning()
    assert engine.board.snapshot.budget.ranks[0].item("correction").bytes > room_bytes / 2
    assert status(engine).kv_cache.lent_tokens * TOKEN_BYTES > 0.9 * room_bytes
    engine.gpu.take_peaks()
    assert engine.prefill(2048) == [2048] and status(engine).kv_cache.lent_tokens
    assert set(engine.prefill(CONTEXT)) == {2048} and engine.kv_tokens == engine.budget.kv_tokens
    assert engine.gpu.total - engine.gpu.take_peaks()[0] >= engine.floor


def test_another_process_takes_that_part_of_a_loan_first_and_the_cache_gets_it_back():
    engine, _ = after_learning()
    lent_tokens, engine.gpu.outside = status(engine).kv_cache.lent_tokens, GIB
    engine.tick()
    assert 0 < status(engine).kv_cache.lent_tokens < lent_tokens - GIB // TOKEN_BYTES
    assert "short of their room" in resizes(engine)[-1] and engine.prefill(2048) == [2048]
    engine.gpu.outside = 0
    engine.tick(62)
    assert status(engine).kv_cache.lent_tokens == pytest.approx(lent_tokens, rel=0.01)


def test_a_loan_follows_short_prompts_that_take_more_than_predicted():
    engine = ResizingSimulation()
    engine.prefill(CONTEXT)
    engine.tick(32)
    before, run_step = engine.knobs.loan, engine.run_step

    def costlier(malloc, free, *shape):
        scratch = malloc(40 * MIB)
        run_step(malloc, free, *shape)
        free(scratch)

    engine.run_step = costlier
    engine.prefill(6144)
    engine.tick()
    assert engine.knobs.loan.number == before.number and engine.knobs.loan.chunk_tokens < before.chunk_tokens
    assert "more memory than the loan left them" in resizes(engine)[-1]


def test_the_memory_that_running_requests_keep_after_a_recall_is_not_taken_for_pressure():
    engine = ResizingSimulation()
    boot_tokens = engine.kv_tokens
    engine.tick(32)
    engine.pool.unmovable = [engine.pool.blocks - 10, engine.pool.blocks - 500]
    engine.step(0, CONTEXT, True)
    engine.tick(5)
    assert engine.knobs.kv_tokens == boot_tokens
    assert (status(engine).kv_tokens - boot_tokens) * TOKEN_BYTES == 2 * STRAGGLER_BYTES
    engine.pool.unmovable = []
    engine.tick(1)
    assert engine.kv_tokens == boot_tokens


def test_growth_does_not_count_on_the_memory_of_requests_that_stay_beyond_the_new_size():
    engine = ResizingSimulation()
    engine.pool.unmovable = [engine.pool.blocks - 100 * n for n in range(1, 9)]
    engine.loop.submit({"kv_tokens": 200_000}, [])
    engine.tick()
    engine.gpu.outside = engine.gpu.read().available_bytes - engine.floor - GIB
    with pytest.raises(Refusal, match="above its floor, and would need 2,500"):
        engine.pin({"kv_tokens": 280_000}, [])


def test_a_long_prompt_waits_while_running_requests_have_its_room():
    engine = ResizingSimulation()
    engine.tick(32)
    engine.pool.running_tokens = engine.kv_tokens
    assert engine.step(0, CONTEXT, True) == 0
    engine.tick(1)
    assert engine.step(0, CONTEXT, True) == 0 and engine.knobs.loan is None
    engine.pool.running_tokens = 0
    engine.tick(1)
    assert sum(engine.prefill(CONTEXT)) == CONTEXT


def with_a_pinned_workspace(prompt_tokens):
    """Returns the tensor that has outlived the prompt's last step, too."""
    engine = ResizingSimulation()
    engine.prefill(prompt_tokens)
    leftover = engine.gpu.memory.malloc(16 * MIB)
    engine.tick(32)
    return engine, leftover


@pytest.mark.parametrize("prompt_tokens", [CONTEXT // 4, CONTEXT // 2, CONTEXT])
def test_a_loan_takes_what_a_pinned_workspace_leaves_and_the_rest_once_that_is_free(prompt_tokens):
    engine, leftover = with_a_pinned_workspace(prompt_tokens)
    boot_tokens, whole_tokens = engine.budget.kv_tokens, engine.knobs.loan.kv_tokens
    assert boot_tokens <= engine.kv_tokens < whole_tokens
    assert 0 <= engine.gpu.read().available_bytes - engine.floor < 64 * MIB
    engine.gpu.take_peaks()
    assert [engine.prefill(2048) for _ in range(9)] == [[2048]] * 9 and engine.kv_tokens < whole_tokens
    engine.tick(5)
    engine.gpu.memory.free(leftover)
    assert [engine.prefill(2048) for _ in range(9)] == [[2048]] * 9 and engine.kv_tokens == whole_tokens
    engine.tick(5)
    assert len(resizes(engine)) == 1 and status(engine).kv_cache.lent_tokens == whole_tokens - boot_tokens
    assert set(engine.prefill(CONTEXT)) == {2048} and engine.kv_tokens == boot_tokens
    assert engine.gpu.total - engine.gpu.take_peaks()[0] >= engine.floor


class KeepsItsScratch:
    """As DeepSeek-V4's attention does. It is replaced in mid-step by a larger one."""

    size_bytes, block = 0, None

    def __call__(self, malloc, free, chunk, prefix, cell_bytes):
        if self.size_bytes and not self.block:
            self.block = malloc(self.size_bytes)
        prefill_step(malloc, free, chunk, prefix, cell_bytes)

    @contextlib.contextmanager
    def set_aside(self, memory):
        if self.block:
            memory.free(self.block)
        yield
        self.block = self.block and memory.malloc(self.size_bytes)


def test_scratch_that_a_step_has_left_in_the_workspace_does_not_cut_a_loan_short():
    engine = ResizingSimulation(run_step=(scratch := KeepsItsScratch()))
    engine.governor._scratch_set_aside = lambda: scratch.set_aside(engine.gpu.memory)
    scratch.size_bytes = 12 * MIB
    engine.prefill(CONTEXT)
    engine.tick(32)
    assert engine.kv_tokens == engine.knobs.loan.kv_tokens and scratch.block and not engine.sample.workspace_bytes


def test_a_loan_that_is_cut_short_asks_again_ever_more_rarely_and_never_while_idle():
    engine, _ = with_a_pinned_workspace(CONTEXT // 2)
    for prompt_tokens, tries in ((0, 0), (100, 14)):
        engine.pool.prompt_tokens, before = prompt_tokens, engine.governor.cache.serial
        for _ in range(10_000):
            engine.resizer.step()
        assert engine.governor.cache.serial - before == tries


def test_a_loan_that_is_cut_short_is_not_sent_again():
    engine, _ = with_a_pinned_workspace(CONTEXT // 2)
    engine.lost_deliveries = 1
    engine.tick(10)
    assert engine.lost_deliveries == 1


@pytest.mark.parametrize("outside_mib", [56, 64, 300, 2000])
def test_pressure_on_a_loan_that_is_cut_short_costs_the_cache_no_more_than_the_loan_and_that_much(outside_mib):
    engine, _ = with_a_pinned_workspace(CONTEXT // 2)
    engine.gpu.outside = outside_mib * MIB
    engine.tick(3)
    assert engine.knobs.loan is None and engine.gpu.read().available_bytes >= engine.floor
    assert 0 <= (engine.budget.kv_tokens - engine.kv_tokens) * TOKEN_BYTES <= outside_mib * MIB + GAP_BYTES
    assert not any("chunk_tokens" in event or "holding" in event for event in engine.events())
    assert set(engine.prefill(CONTEXT // 2)) == {2048}


def test_a_long_prompt_recalls_a_loan_that_is_cut_short():
    engine, _ = with_a_pinned_workspace(CONTEXT // 2)
    assert engine.kv_tokens > engine.budget.kv_tokens
    assert sum(engine.prefill(CONTEXT)) == CONTEXT and engine.kv_tokens == engine.budget.kv_tokens


def test_a_loan_that_another_process_has_taken_the_memory_of_is_refused():
    engine, _ = with_a_pinned_workspace(CONTEXT // 4)
    engine.gpu.outside = GIB
    engine.step(0, 100, True)
    assert "above its floor" in engine.governor.cache.refusal


@pytest.mark.parametrize(("context_tokens", "said"), [(CONTEXT, " while prompts have at most 1,024"), (1024, "")])
def test_a_loan_names_the_longest_prompt_that_leaves_it_in_place_unless_that_is_any(context_tokens, said):
    engine = ResizingSimulation(context_tokens, run_step=lambda malloc, free, chunk, *_: free(malloc(chunk * MIB // 2)))
    engine.tick(32)
    assert f"may have {engine.kv_tokens:,} tokens{said}: every rank" in resizes(engine)[0]


def test_pressure_ends_a_loan():
    engine = ResizingSimulation()
    boot_tokens = engine.kv_tokens
    engine.tick(32)
    engine.gpu.outside = GIB
    engine.tick()
    assert engine.kv_tokens < boot_tokens and engine.knobs.loan is None and not engine.knobs.hold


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
