"""The probe plan and the profile, on engines whose true cost is known."""

import dataclasses
import random
from types import SimpleNamespace

import pytest

from tests.support.samples import GIB, MIB, board, own_gpus, probed, reading, run_probe
from tidegate.adapters.domain.cache import EngineFigures
from tidegate.adapters.domain.steps import Gap, Measurement, Probed, ProbeShape, Reach
from tidegate.adapters.memory.probe import above_rest
from tidegate.adapters.memory.profile import Profile
from tidegate.adapters.protocol.messages import NextStep, Probing, Proceed
from tidegate.controller.boot.probing import Prober
from tidegate.controller.budget.agreement import agree
from tidegate.controller.budget.fitting import BudgetRequest
from tidegate.controller.budget.probe_plan import Bounds, next_shape

CONTEXT = 131072
KIB = 1024
COSTS = {
    "flat": lambda c, p: 116 * KIB * c,
    "logits": lambda c, p: 100 * KIB * c + 4 * c * (c + p),
    "capped logits": lambda c, p: 100 * KIB * c + min(4 * c * (c + p), 300 * MIB),
    "a fallback kernel": lambda c, p: 100 * KIB * c + 256 * c * (c + p),
    "the larger of an MLP and a gathered prefix": lambda c, p: max(136 * KIB * c, 48 * KIB * c + 16.5 * KIB * (c + p)),
    "a gather on any prefix": lambda c, p: (100 + 128 * (p > 0)) * KIB * c,
    "the square of the length": lambda c, p: 100 * KIB * c + (c + p) ** 2 / 16,
}


def table(measured):
    return Profile(measured, 16).live


def at_the_end(measured, chunk_tokens, context_tokens=CONTEXT):
    return table(measured).prefill(chunk_tokens, context_tokens - chunk_tokens)


@pytest.mark.parametrize("name", COSTS)
def test_a_look_up_is_never_under_the_cost_and_exact_for_each_listed_chunk_at_the_end_of_the_context(name):
    cost, rng = COSTS[name], random.Random(0)
    looked_up = table(measured := probed(cost, CONTEXT))
    for _ in range(500):
        chunk = rng.randint(1, 2048)
        prefix = rng.choice([0, rng.randint(256, 16384), rng.randint(256, CONTEXT - 2048)])
        assert looked_up.prefill(chunk, prefix).bytes >= int(cost(chunk, prefix)), (chunk, prefix)
    for chunk in (256, 512, 1024, 2048):
        assert at_the_end(measured, chunk) == (pytest.approx(cost(chunk, CONTEXT - chunk), rel=0.001), False)
    for prefix in range(CONTEXT // 2, CONTEXT - 2048, 1000):
        assert looked_up.prefill(2048, prefix).bytes <= 1.15 * cost(2048, prefix), prefix


def test_a_kernel_switch_is_never_predicted_too_low():
    def cost(chunk, prefix):
        return 100 * KIB * chunk + (400 * MIB if prefix > 20_000 else 0) + (200 * MIB if chunk > 1500 else 0)

    model = table(probed(cost, CONTEXT))
    shapes = [(chunk, prefix) for chunk in range(256, 2049, 32) for prefix in range(0, 40_000, 500)]
    assert all(model.prefill(*shape).bytes >= cost(*shape) for shape in shapes)


def test_it_runs_the_full_chunk_with_and_without_a_prefix_up_to_the_end_of_the_context():
    shapes = [measurement.shape for measurement in probed(COSTS["flat"], CONTEXT).measured]
    assert shapes[0] == ProbeShape(256, 0) and {
        ProbeShape(2048, 0),
        ProbeShape(2048, 129008),
    } <= set(shapes)
    assert shapes[1] == shapes[0] and len(shapes) - 1 == len(set(shapes)) < 20


def test_a_slow_engine_runs_only_what_a_prediction_needs():
    slow = probed(COSTS["logits"], CONTEXT, step_s=5, seconds=10)
    peak = at_the_end(slow, 2048)
    assert len(slow.measured) == 7 and peak.extrapolated
    assert peak.bytes >= COSTS["logits"](2048, CONTEXT - 2048)


def test_no_shape_is_approved_that_one_rank_has_no_room_for():
    first = (Measurement(ProbeShape(256, 0), GIB, GIB, 0),) * 2

    def after_first(*available_gib):
        readings = {rank: reading(gib, pool=str(rank)) for rank, gib in enumerate(available_gib)}
        probings = {rank: Probing(memory, Reach(300, 16, 1), first) for rank, memory in readings.items()}
        answers, asked = [], iter([probings, {}])
        barrier = SimpleNamespace(gather=lambda *kinds: next(asked), answer=answers.append)
        Prober(barrier, board().events, 2 * GIB).run(lambda *seen: next_shape(*seen, Bounds(256, 120)))
        return answers[0]

    assert after_first(10, 10) == NextStep(ProbeShape(256, 32)) and after_first(10, 2.9) == Proceed()


def test_a_small_chunk_that_costs_more_than_a_large_one_is_found_and_kept_room_for():
    """As measured on FlashAttention's sparse MLA, which splits a chunk of under 1024 tokens."""

    def cost(chunk, prefix):
        return MIB * chunk if chunk < 1024 and prefix > 1500 else 100 * KIB * chunk + 4 * chunk * prefix

    measured = probed(cost, 32768)
    assert [step.shape.chunk_tokens for step in measured.measured].count(1023) == 1
    assert at_the_end(measured, 2048, 32768) == (cost(1023, 30_000), False)
    assert all(table(measured).chunk(chunk, 30_000).bytes >= cost(chunk, 30_000) for chunk in range(1, 2049))


@pytest.mark.parametrize("edge_tokens", [512, 600, 800, 1000])
def test_an_edge_anywhere_between_two_listed_sizes_is_found_by_running_it(edge_tokens):
    def cost(chunk, prefix):
        return MIB * chunk if chunk <= edge_tokens else 100 * KIB * chunk

    assert 1 <= at_the_end(probed(cost, 32768), 2048, 32768).bytes / cost(edge_tokens, 0) <= 1.125


def test_in_little_memory_the_probe_goes_on_once_it_has_seen_the_tile_reach_its_budget():
    def measure(shape, earlier):
        size = min(4 * shape.chunk_tokens * shape.prefix_tokens, 795 * MIB) + 10 * KIB * shape.chunk_tokens
        size += 130 * shape.prefix_tokens
        return Measurement(shape, size, size + 300 * shape.prefix_tokens, 0)

    peak = at_the_end(run_probe(measure, 4 * CONTEXT, reading(1.55)), 2048, 4 * CONTEXT)
    assert (
        not peak.extrapolated and 1 <= peak.bytes / measure(ProbeShape(2048, 4 * CONTEXT - 2048), ()).live_bytes <= 1.1
    )


def test_a_cost_that_jumps_once_is_followed_to_the_end_of_the_context_in_little_room():
    """Sparse attention switches kernels where a prompt outgrows its top-k."""

    def cost(chunk, prefix):
        return 100 * KIB * chunk + (900 * MIB if chunk + prefix > 1200 else 0)

    peak = at_the_end(probed(cost, CONTEXT, reading(2.5)), 2048)
    assert not peak.extrapolated and 1 <= peak.bytes / cost(2048, CONTEXT) <= 1.1


def test_a_step_that_compiled_a_kernel_is_run_again_and_its_first_peak_is_dropped():
    def measure(shape, earlier):
        tunes = shape.chunk_tokens == 1024 and all(m.shape.chunk_tokens < 1024 for m in earlier)
        size = COSTS["flat"](shape.chunk_tokens, 0) + 256 * MIB * tunes
        return Measurement(shape, size, size, 200 if tunes else 0.01)

    measured = run_probe(measure, CONTEXT)
    assert table(measured).prefill(1024, 0).bytes < 130 * MIB and not at_the_end(measured, 2048).extrapolated


def batch_cost(shape):
    """Each request samples from logits of its own, and three times as many if it verifies drafts."""
    chunk_bytes = 100 * KIB * shape.chunk_tokens + 600 * KIB * shape.chunk_tokens * shape.logprobs
    return chunk_bytes + 2 * MIB * (shape.requests + 3 * shape.decodes)


def test_wide_batches_drafts_and_prompt_logprobs_are_measured():
    reach = {"requests": 256, "decode_tokens": 3, "mixes": True, "logprobs": True}
    looked_up = table(run_probe(lambda shape, _: Measurement(shape, *[batch_cost(shape)] * 2, 0.01), CONTEXT, **reach))
    steps = {
        ProbeShape(0, 9000, decodes=256): looked_up.batch(256),
        ProbeShape(1283, 50_000, decodes=255): looked_up.prefill(2048, 50_000),
        ProbeShape(1024, 9, logprobs=True): looked_up.prefill(1024, 9, alone=True, logprobs=True),
    }
    for shape, cost in steps.items():
        assert 1 <= cost.bytes / batch_cost(shape) <= 1.15 and not cost.extrapolated, shape
    assert looked_up.prefill(2048, 0).bytes >= batch_cost(ProbeShape(2048, 0, 256))


def test_a_series_that_the_engine_cannot_run_is_tried_once_and_the_rest_goes_on():
    def measure(shape, earlier):
        return Measurement(
            shape, *[batch_cost(shape)] * 2, 0.01, "KeyError" * bool(shape.decodes and not shape.chunk_tokens)
        )

    result = run_probe(measure, CONTEXT, requests=32, decode_tokens=1, logprobs=True)
    assert sum(bool(m.error) for m in result.measured) == 1 and any(m.shape.logprobs for m in result.measured)


def test_a_shape_that_an_earlier_boot_ran_out_of_memory_on_is_not_run_and_counts_as_that_large():
    failed = Measurement(ProbeShape(1024, 65536), 5 * GIB, 5 * GIB, 0)
    result = probed(COSTS["flat"], CONTEXT, too_large=(failed.shape,))
    assert not any(m.shape.chunk_tokens >= 1024 and m.shape.prefix_tokens >= 65536 for m in result.measured)
    measured = dataclasses.replace(result, too_large=(failed,))
    assert table(measured).prefill(1024, 65536) == (5 * GIB, True) and at_the_end(measured, 512).bytes < 100 * MIB


def test_what_a_step_keeps_until_the_next_one_counts_and_what_stays_for_good_does_not():
    steps = [Measurement(ProbeShape(chunk, 0), 100, 120, 0) for chunk in (256, 8192, 8192, 2)]
    assert [m.live_bytes for m in above_rest(steps, [1000, 1395, 1395, 1300])] == [100, 195, 195, 100]


def test_where_small_steps_are_the_costly_ones_and_do_not_fit_an_engine_that_can_leaves_them_out():
    def cost(chunk, prefix):
        return 4 * MIB * chunk if chunk < 1024 else 300 * KIB * chunk

    figures, request = EngineFigures(skips_sizes=True), BudgetRequest(0, context_tokens=8192)
    budget = agree(own_gpus(1.6, probed=probed(cost, 8192), engine=figures), request)
    assert (budget.min_chunk_tokens, budget.gap) == (2048, Gap(256, 1024))
    assert agree(own_gpus(1.6, probed=probed(cost, 8192)), request).min_chunk_tokens == 256


def test_a_compiler_on_a_cpu_neither_spends_the_probes_time_nor_counts_as_a_step():
    history, bounds, compiling = [], Bounds(2048, 10, on_gpu=False), ProbeShape(2, 0, 2)
    while shape := next_shape(history, Reach(16384, 16, 8), 8 * GIB, bounds):
        compiles = shape == compiling and all(step.shape != shape for step in history)
        size_bytes = GIB if compiles else MIB
        history.append(Measurement(shape, size_bytes, size_bytes, 58 if compiles else 0.01))
    table = Profile(Probed(tuple(history), 8, 0), 16).live
    assert table.batch(8).bytes == MIB and not table.chunk(2048, 14000).extrapolated
