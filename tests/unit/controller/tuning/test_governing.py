"""The governor and the tuner together, on a model of the CUDA allocator."""

import dataclasses
import random

import pytest

from tests.support.samples import GIB, MIB, probed
from tests.support.simulation import Simulation
from tidegate.adapters.memory.admission import step_tokens
from tidegate.adapters.protocol.messages import decode, encode
from tidegate.controller.errors import NotReady
from tidegate.controller.tuning.rule import RankMemory, Readings


def peaks_above_rest(sim):
    sim.tick()
    return sim.sample.peak_reserved_bytes - sim.resting, sim.sample.peak_allocated_bytes - sim.resting


def test_a_long_prompt_runs_in_one_workspace_with_no_release():
    sim = Simulation()
    assert set(sim.prefill(131072)) == {2048}
    reserved, live = peaks_above_rest(sim)
    assert GIB < live < reserved <= 1.2 * live
    assert (sim.sample.counts.carves, sim.sample.counts.releases, sim.sample.counts.faults) == (1, 0, 0)
    assert sim.events() == [] and decode(encode(sim.sample)) == sim.sample


@pytest.mark.parametrize("cached_tokens", [0, 120_000])
def test_expandable_segments_need_no_release_and_next_to_nothing_beside_the_tensors(cached_tokens):
    sim = Simulation(expandable=True)
    assert max(sim.prefill(131072, cached_tokens)) == 2048
    reserved, live = peaks_above_rest(sim)
    assert GIB < live <= reserved <= 1.05 * live
    assert (sim.sample.counts.carves, sim.sample.counts.releases, sim.events()) == (1, 0, [])


def test_the_workspace_serves_the_next_prompt_and_stays_while_the_rank_is_idle():
    sim = Simulation()
    for length in (60_000, 500, 30_000):
        sim.prefill(length)
    sim.tick(5)
    assert sim.sample.counts.carves == 1 and sim.sample.workspace_bytes > 400 * MIB
    sim.tick(60)
    sim.prefill(131072)
    sim.tick()
    assert (sim.sample.counts.carves, sim.sample.counts.releases, sim.sample.counts.idle_releases) == (1, 0, 0)


def test_a_workspace_that_someone_elses_empty_cache_has_dropped_is_made_again():
    sim = Simulation()
    sim.step(0, 100_000, first=True)
    sim.gpu.release()
    sim.prefill(100_000, 2048)
    assert peaks_above_rest(sim)[0] < 1.2 * GIB and sim.sample.counts.carves == 2


def test_with_a_stated_minimum_chunks_shrink_as_the_prefix_grows_and_the_cache_gains():
    sim = Simulation(min_chunk_tokens=512)
    chunks = sim.prefill(131072)
    assert chunks[0] == 2048 and chunks[-2] == 512 and chunks == sorted(chunks, reverse=True)
    assert sim.prefill(131072, cached_tokens=128_000)[0] == 512
    assert sim.budget.kv_tokens > Simulation().budget.kv_tokens + 20_000


def test_another_process_takes_10_gib_from_an_idle_server():
    """Release, hold prefills, say why, and recover alone."""
    sim = Simulation(floor_gib=12, total_gib=40)
    sim.prefill(131072)
    sim.gpu.outside = 10 * GIB
    sim.tick(2)
    assert sim.gpu.memory.reserved == sim.resting and sim.renewals > 1
    assert sim.step(0, 100, first=True) == 0 and sim.step(0, 1, first=True) == 1
    (why,) = sim.events()
    assert "holding all prefills" in why and "under the floor even with its own cache given back" in why

    sim.gpu.outside = 0
    sim.tick(20)
    assert set(sim.prefill(131072)) == {2048} and not sim.control.knobs.hold


def test_a_little_pressure_costs_chunk_size_and_holds_nothing():
    sim = Simulation()
    sim.gpu.outside = 600 * MIB
    sim.tick()
    assert sim.prefill(131072)[-2] < 2048
    assert sim.gpu.total - sim.gpu.outside - sim.resting - peaks_above_rest(sim)[0] >= sim.floor


def test_a_pinned_chunk_is_left_alone_and_what_does_not_fit_with_it_waits():
    sim = Simulation()
    sim.pin({"chunk_tokens": 2048}, [])
    sim.gpu.outside = 600 * MIB
    sim.tick()
    assert set(sim.prefill(20_480)) == {2048} and sim.step(0, 131072, first=True) == 0


def test_without_figures_to_rise_on_no_knob_grows_but_the_hold_ends():
    sim = Simulation()
    sim.gpu.outside = 2 * GIB
    sim.tick()
    sim.gpu.outside = 0
    sim.tick(60, may_rise=False)
    assert set(sim.prefill(2560)) == {256}


def test_observe_mode_changes_nothing_and_records_what_it_would_have_done():
    sim = Simulation(mode="observe", total_gib=80, floor_gib=30)
    knobs = sim.governor.knobs
    sim.prefill(65536)
    assert peaks_above_rest(sim)[0] > 8 * GIB  # as in the stock engine
    sim.gpu.outside = 10 * GIB
    sim.tick(2)
    counts = sim.sample.counts
    assert (counts.releases, counts.carves, sim.governor.knobs) == (0, 0, knobs) and counts.withheld_releases > 0
    assert sim.events()[0].startswith("would move chunk_tokens 2048 -> 256")
    with pytest.raises(NotReady, match="observe"):
        sim.pin({"chunk_tokens": 512}, [])


def test_a_fault_is_counted_and_does_not_fail_the_step():
    sim = Simulation()
    sim.gpu.carve = lambda size: 1 / 0
    assert sim.prefill(4096) == [2048, 2048]
    sim.tick()
    assert (sim.sample.counts.faults, sim.sample.counts.prefill_steps) == (2, 2)


@pytest.mark.parametrize("seed", [2, 4, 6, *(pytest.param(n, marks=pytest.mark.slow) for n in (0, 1, 3, 5, 7, 8, 9))])
def test_random_prompts_prefixes_and_pressure_never_cross_the_floor_through_an_act_of_ours(seed):
    rng = random.Random(seed)
    sim = Simulation(rng.choice([32768, 131072]), min_chunk_tokens=rng.choice([None, 256, 1024]))
    gpu, served = sim.gpu, 0
    new_segment = gpu.memory._new_segment

    def checked(size, small):
        block = new_segment(size, small)
        assert gpu.read().available_bytes >= sim.floor
        return block

    gpu.memory._new_segment = checked
    while served < 12:
        prompt = rng.choice([rng.randint(2, 3000), rng.randint(2, sim.budget.context_tokens)])
        done = start = rng.choice([0, rng.randrange(prompt)])
        while done < prompt:
            if rng.random() < 0.02:
                gpu.outside = rng.choice([0, 0, rng.randrange(GIB), rng.randrange(2 * GIB)])
            sim.tick()
            done += sim.step(done, prompt, first=done == start)
        sim.tick(rng.choice([0.5, 15]))
        served += 1
    assert sim.sample.counts.faults == 0


def test_a_hold_that_runs_out_leaves_the_smallest_chunk():
    sim = Simulation(min_chunk_tokens=256)
    sim.pin({"chunk_tokens": 2048}, [])
    sim.gpu.outside = 2 * GIB
    sim.tick()
    assert step_tokens(dataclasses.replace(sim.governor.knobs, hold=False), None, 130_000) == 256


def test_a_lasting_allocation_of_the_first_request_moves_no_knob():
    sim = Simulation(total_gib=12)
    sim.gpu.memory.malloc(32 * MIB)
    sim.tick(30)
    assert set(sim.prefill(131072)) == {2048} and sim.events() == []


def test_a_controller_that_adopts_under_pressure_does_not_start_at_full_speed():
    sim = Simulation()
    running = sim.control.knobs.version
    sim.loop.resume(Readings({0: RankMemory(-GIB, GIB, 0)}))
    assert sim.control.knobs.hold and sim.control.knobs.version > running + 2


def test_steps_that_get_expandable_segments_after_the_boot_need_no_release_even_without_a_workspace():
    without_workspace = probed(lambda chunk, prefix: chunk * MIB // 4, 131072)
    assert Simulation(probed=without_workspace).knobs.empty_cache_tokens == 8192
    assert Simulation(probed=dataclasses.replace(without_workspace, expandable=True)).knobs.empty_cache_tokens == 0
