"""Steps whose tensors fit badly into one block, on a model of the CUDA allocator."""

import pytest

from tests.support.allocator import ModelGpu
from tests.support.samples import GIB, MIB
from tests.support.simulation import Simulation
from tidegate.adapters.domain.steps import ProbeShape
from tidegate.adapters.memory.probe import measure

ROW = MIB // 4  # for each token


class LeavesMetadata:
    """As SGLang's attention backends do: a tensor made in mid-step lives until the next step has made its own."""

    kept = None

    def __call__(self, malloc, free, chunk, prefix, cell_bytes):
        early = malloc(chunk * ROW // 2)
        before, self.kept = self.kept, malloc(chunk * ROW // 16)
        for tensor in (early, before):
            if tensor:
                free(tensor)
        free(malloc(chunk * ROW))


def strands(front):
    """A small tensor comes to lie behind `front` times the largest one, which then needs memory behind it."""

    def step(malloc, free, chunk, prefix, cell_bytes):
        early, small = malloc(round(chunk * ROW * front)), malloc(chunk * ROW // 32)
        free(early)
        free(malloc(chunk * ROW))
        free(small)

    return step


def least_available(sim, prompt_tokens, cached_tokens=0):
    memory = sim.gpu.memory
    new_segment, seen = memory._new_segment, [sim.gpu.read().available_bytes]

    def watched(*wanted):
        block = new_segment(*wanted)
        seen.append(sim.gpu.read().available_bytes)
        return block

    memory._new_segment = watched
    sim.prefill(prompt_tokens, cached_tokens)
    sim.tick()
    return min(seen)


def test_the_probe_counts_a_workspace_that_its_step_has_pinned_and_leaves_none_pinned():
    gpu, step, measured = ModelGpu(8 * GIB), LeavesMetadata(), []
    for shape in (ProbeShape(256, 0), ProbeShape(2048, 0), ProbeShape(2048, 0, workspace_percent=150)):
        run = lambda probed_shape: step(gpu.memory.malloc, gpu.memory.free, probed_shape.chunk_tokens, 0, 4)  # noqa: E731
        measured.append(measure(gpu, run, shape, measured))
    assert measured[-1].reserved_bytes >= 1.5 * measured[1].live_bytes
    assert gpu.memory.reserved < measured[1].live_bytes / 2


@pytest.mark.parametrize("step", [LeavesMetadata, lambda: strands(0.7), lambda: strands(0.9)])
def test_a_prompt_keeps_the_floor_and_its_one_workspace(step):
    sim = Simulation(32768, run_step=step())
    assert least_available(sim, 32768) >= sim.floor
    assert (sim.sample.counts.carves, sim.sample.counts.releases, sim.events()) == (1, 0, [])


def test_an_overflow_that_crosses_the_floor_is_learned_and_smaller_chunks_then_fit():
    sim = Simulation(32768, total_gib=8, run_step=strands(0.01))
    sim.run_step = strands(0.5)
    assert least_available(sim, 2048) < sim.floor
    for _ in range(8):
        sim.prefill(4096)
        sim.tick()
    releases = sim.sample.counts.releases
    assert least_available(sim, 32768) >= sim.floor and sim.sample.counts.releases == releases
    assert set(sim.prefill(32768)) == {1024}

    following = Simulation(32768, total_gib=8, run_step=strands(0.01), served=sim.steps())
    following.run_step = strands(0.5)
    assert least_available(following, 32768) >= following.floor


@pytest.mark.parametrize("share", [8, 12])
def test_what_a_second_stream_takes_gets_room_beside_the_workspace_and_the_chunk_stays(share):
    """DeepSeek-V4 on vLLM overflowed workspaces of any size, and its chunk fell from 8,192 to 256."""

    def beside(front, stream):
        def step(malloc, free, chunk, prefix, cell_bytes):
            aside = malloc(chunk * ROW // share, stream)
            strands(front)(malloc, free, chunk, prefix, cell_bytes)
            free(aside)

        return step

    sim = Simulation(32768, run_step=beside(0.7, stream=0))
    sim.run_step = beside(0.5, stream=1)
    for _ in range(8):
        sim.prefill(8192)
        sim.tick()
    releases = sim.sample.counts.releases
    assert least_available(sim, 32768) >= sim.floor and sim.sample.counts.releases == releases
    assert sim.control.knobs.chunk_tokens == 2048 and sim.sample.workspace_bytes, sim.events()
