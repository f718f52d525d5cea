"""The room of long prompts, which the KV cache borrows while there are only short ones. The GPU is modelled."""

import contextlib

import pytest

from tests.support.allocator import prefill_step
from tests.support.resizing_simulation import STRAGGLER_BYTES, ResizingSimulation
from tests.support.samples import GIB, MIB
from tests.support.simulation import TOKEN_BYTES
from tests.unit.controller.tuning.test_learning import serve, short_probe
from tests.unit.controller.tuning.test_resizing import CONTEXT, resizes, status
from tidegate.controller.tuning.cache_policy import GAP_BYTES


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
