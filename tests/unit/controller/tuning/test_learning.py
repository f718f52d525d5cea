"""Real steps move the cost model, the budget and the chunk, on a model of the CUDA allocator."""

import pytest

from tests.support.samples import GIB, MIB
from tests.support.simulation import Simulation
from tidegate.adapters.cost.step_log import MAX_CELLS, StepLog, merged
from tidegate.adapters.protocol.messages import Measurement, Probed, ProbeShape

CONTEXT = 131072


def short_probe():
    """It stopped at a prefix of 1,024, where its last slope was five times the true one."""
    steps = [(chunk, prefix) for chunk in (256, 512, 1024, 2048) for prefix in (0, 256, 1024)]
    sizes = (51200 * chunk + 20 * chunk * prefix for chunk, prefix in steps)
    return Probed(tuple(Measurement(ProbeShape(*s), size, size, 0) for s, size in zip(steps, sizes, strict=True)), 1, 0)


def serve(sim, prompt_tokens):
    """With the tuner ticking between the steps."""
    chunks = []
    while sum(chunks) < prompt_tokens:
        chunks.append(sim.step(sum(chunks), prompt_tokens, first=not chunks))
        assert chunks[-1] and sim.gpu.read().available_bytes >= sim.floor
        if len(chunks) % 8 == 0:
            sim.tick()
    sim.tick()
    return chunks


def transient(budget):
    return budget.ranks[0].item("transient")


def test_the_chunk_grows_back_as_steps_show_the_room_and_the_next_boot_starts_from_there():
    sim = Simulation(total_gib=11.8, probed=short_probe())
    assert sim.budget.min_chunk_tokens <= 768 and transient(sim.budget).origin == "extrapolated"
    first = serve(sim, CONTEXT)
    assert first[-2] > sim.budget.min_chunk_tokens and "real steps have taken less memory" in sim.events()[0]
    assert set(serve(sim, CONTEXT)) == {2048} and sim.sample.counts.overruns == 0
    assert (
        sim.board.snapshot.budget.min_chunk_tokens == 2048 and transient(sim.board.snapshot.budget).origin == "measured"
    )

    again = Simulation(total_gib=11.8, probed=short_probe(), served=sim.lessons.steps("simulated"))
    assert again.budget.min_chunk_tokens == 2048 and again.budget.kv_tokens > sim.budget.kv_tokens
    assert set(serve(again, CONTEXT)) == {2048}


def test_steps_that_take_more_than_was_probed_lower_the_chunk_only_where_they_do_not_fit():
    sim = Simulation()
    sim.cell_bytes = 7
    serve(sim, 60_000)
    chunks = serve(sim, CONTEXT)
    assert chunks[0] == 2048 and chunks[-2] < 1536 and "real steps have taken more memory" in sim.events()[0]
    assert sim.board.snapshot.budget.context_tokens == CONTEXT and not sim.control.knobs.hold


def one_costly_step(sim, more_mib, compiled=False):
    run = sim._run

    def tuned(*shape):
        scratch, sim.governor.compiled = sim.gpu.memory.malloc(more_mib * MIB), compiled
        run(*shape)
        sim.gpu.memory.free(scratch)

    sim._run = tuned
    sim.prefill(77)
    sim._run = run
    sim.tick(15)


@pytest.mark.parametrize("more_mib", [400, 600, 1500])
def test_one_small_step_that_takes_more_holds_nothing_and_is_forgotten_once_larger_ones_do_not(more_mib):
    sim = Simulation()
    one_costly_step(sim, more_mib)
    serve(sim, CONTEXT)
    sim.tick(30)
    assert set(serve(sim, CONTEXT)) == {2048}
    assert Simulation(served=sim.lessons.steps("simulated")).budget.kv_tokens >= sim.budget.kv_tokens


def test_a_step_that_compiled_a_kernel_teaches_nothing():
    sim = Simulation()
    one_costly_step(sim, 600, compiled=True)
    assert (sim.steps(), sim.sample.counts.overruns, sim.events()) == ((), 0, [])


def test_steps_that_take_what_was_probed_move_nothing():
    sim = Simulation()
    knobs = sim.governor.knobs
    for length in (CONTEXT, 5000, 70_000):
        serve(sim, length)
    assert (sim.governor.knobs, sim.events()) == (knobs, [])


def test_prompt_logprobs_that_do_not_fit_are_served_in_smaller_chunks():
    sim = Simulation(8192, logprobs_bytes=303 * MIB // 2048, floor_gib=2, total_gib=12)
    assert transient(sim.budget).bytes < 200 * MIB
    sim.gpu.take_peaks()
    chunks = sim.prefill(8192, logprobs=True)
    sim.tick()
    assert max(chunks) < 1024 and sim.gpu.total - sim.sample.peak_reserved_bytes >= sim.floor
    assert set(sim.prefill(8192)) == {2048} and sim.sample.counts.overruns == 0


def test_cache_that_a_release_does_not_return_is_no_headroom():
    sim = Simulation(floor_gib=6, total_gib=40)
    memory, before = sim.gpu.memory, sim.sample.headroom_bytes
    blocks = [memory.malloc(size) for size in (3 * GIB - 100 * MIB, 100 * MIB)]
    memory.free(blocks[0])
    memory.malloc(2 * MIB)  # it lands in the large block, and stays
    memory.free(blocks[1])
    sim.tick(1)
    assert memory.reserved == sim.resting + 3 * GIB - 100 * MIB
    assert sim.sample.headroom_bytes == pytest.approx(before - 3 * GIB + 100 * MIB, abs=8 * MIB)
    assert sim.control.knobs.hold


def test_a_tensor_that_outlives_its_step_inside_the_workspace_does_not_move_it_again_and_again():
    """As a draft model's hidden states do."""
    sim, kept = Simulation(), []
    run = sim._run

    def with_a_draft(*shape):
        kept.append(sim.gpu.memory.malloc(16 * MIB))
        run(*shape)
        if len(kept) > 1:
            sim.gpu.memory.free(kept.pop(0))

    sim._run = with_a_draft
    serve(sim, CONTEXT)
    assert sim.sample.counts.carves <= 2 and sim.sample.counts.releases == 0


def test_a_workspace_that_a_release_cannot_return_is_still_room_for_the_steps():
    """DeepSeek-V4.1 keeps each step's attention metadata, inside the workspace, until the next step."""
    sim = Simulation()
    sim.step(0, CONTEXT, first=True)
    metadata = sim.gpu.memory.malloc(95 * MIB)
    sim.tick(5)
    sim.governor._release("releases")
    sim.tick(2)
    assert sim.sample.workspace_bytes > GIB and sim.events() == []
    sim.gpu.memory.free(metadata)
    assert set(sim.prefill(CONTEXT, 2048)) == {2048} and sim.governor.latest().counts.carves == 1


def test_a_peak_that_never_comes_again_is_outvoted_and_the_log_stays_short():
    def step(size_mib, chunk=2048, prefix=9000):
        return Measurement(ProbeShape(chunk, prefix), size_mib * MIB, size_mib * MIB, 0)

    log = StepLog([step(900)])
    for _ in range(3):
        assert log.steps == (step(900),)
        log.add(step(300))
    assert log.steps == (step(300),) and merged(log.steps, [step(400)], [step(100)]) == (step(400),)
    assert len(merged(step(1, c, p * p) for c in range(1, 4000, 9) for p in range(0, 900, 30))) == MAX_CELLS
