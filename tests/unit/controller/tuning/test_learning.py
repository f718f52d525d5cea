"""Real steps raise the profile, and the cache or the chunk gives way, on a model of the CUDA allocator."""

import pytest

from tests.support.resizing_simulation import ResizingSimulation
from tests.support.samples import GIB, MIB
from tests.support.simulation import Simulation
from tidegate.adapters.domain.steps import Measurement, ProbeShape
from tidegate.adapters.memory.profile import highest

CONTEXT = 131072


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


def test_steps_that_take_more_get_it_from_the_cache_and_the_next_boot_starts_from_there():
    sim = ResizingSimulation()
    sim.cell_bytes, boot_tokens = 5, sim.kv_tokens
    for _ in range(3):
        sim.prefill(CONTEXT)
        sim.tick(1)
    overruns = sim.sample.counts.overruns
    assert set(serve(sim, CONTEXT)) == {2048} and 0 < overruns == sim.sample.counts.overruns
    assert sim.kv_tokens < boot_tokens and sim.sample.workspace_bytes > 2048 * CONTEXT * 5
    again = Simulation(served=sim.profiles.get("simulated").probed.served)
    again.cell_bytes = 5
    assert set(serve(again, CONTEXT)) == {2048} and again.sample.counts.overruns == 0


def test_steps_that_take_less_lower_nothing():
    sim = Simulation()
    sim.cell_bytes, knobs = 1, sim.governor.knobs
    serve(sim, CONTEXT)
    assert (sim.governor.knobs, sim.profiles.get("simulated").probed.served) == (knobs, ())


@pytest.mark.parametrize("more_mib", [400, 600, 1500])
def test_one_small_step_that_takes_more_holds_nothing_and_costs_no_chunk(more_mib):
    sim = Simulation()
    one_costly_step(sim, more_mib)
    sim.tick(30)
    assert set(serve(sim, CONTEXT)) == {2048} and not sim.knobs.hold


def test_a_log_keeps_only_the_steps_that_took_more_than_every_smaller_one():
    def step(size_mib, chunk=2048, prefix=9000):
        return Measurement(ProbeShape(chunk, prefix), size_mib * MIB, size_mib * MIB, 0)

    assert highest([step(400)], [step(100), step(300, prefix=20_000)]) == (step(400),)
    assert set(highest([step(400), step(300, chunk=512)])) == {step(400), step(300, chunk=512)}
    assert len(highest(step(1, chunk, root * root) for chunk in range(1, 4000, 9) for root in range(0, 900, 30))) == 1
