"""The probe plan and the cost model, on engines whose true cost is known."""

import dataclasses
import random

import pytest

from tests.support.samples import GIB, MIB, own_gpus, probed, reading, run_probe
from tidegate.adapters.cost.model import Costs
from tidegate.adapters.memory.probe import above_rest
from tidegate.adapters.protocol.messages import EngineFigures, Measurement, ProbeShape, Probing, Reach
from tidegate.controller.budget.agreement import agree
from tidegate.controller.budget.fitting import BudgetRequest
from tidegate.controller.budget.probe_plan import Bounds, next_shape
from tidegate.controller.errors import Refusal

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


@pytest.mark.parametrize("name", COSTS)
def test_the_prediction_is_never_under_the_cost_and_at_most_15_percent_over(name):
    cost, rng = COSTS[name], random.Random(0)
    model = Costs(probed(cost, CONTEXT))
    for _ in range(500):
        chunk = rng.randint(512, 2048)  # under that, the fixed 4 MiB of safety alone is near 15%
        prefix = rng.choice([0, rng.randint(256, 16384), rng.randint(256, CONTEXT - chunk)])
        assert 1 <= model.prefill(chunk, prefix).live_bytes / cost(chunk, prefix) <= 1.15, (chunk, prefix)


def test_a_kernel_switch_is_never_predicted_too_low():
    def cost(chunk, prefix):
        return 100 * KIB * chunk + (400 * MIB if prefix > 20_000 else 0) + (200 * MIB if chunk > 1500 else 0)

    model = Costs(probed(cost, CONTEXT))
    shapes = [(chunk, prefix) for chunk in range(256, 2049, 32) for prefix in range(0, 40_000, 500)]
    assert all(model.prefill(*shape).live_bytes >= cost(*shape) for shape in shapes)


def test_it_runs_the_full_chunk_with_and_without_a_prefix_up_to_the_end_of_the_context():
    shapes = [measurement.shape for measurement in probed(COSTS["flat"], CONTEXT).measured]
    assert shapes[0] == ProbeShape(256, 0) and {
        ProbeShape(2048, 0),
        ProbeShape(2048, 256),
        ProbeShape(2048, 129008),
    } <= set(shapes)
    assert shapes[1] == shapes[0] and len(shapes) - 1 == len(set(shapes)) < 40


def test_a_slow_engine_runs_only_what_a_prediction_needs():
    slow = probed(COSTS["logits"], CONTEXT, step_s=5, seconds=10)
    peak = Costs(slow).worst_prefill(2048, CONTEXT)
    assert len(slow.measured) == 7 and peak.extrapolated
    assert peak.live_bytes >= COSTS["logits"](2048, CONTEXT - 2048)


def test_no_shape_is_approved_that_one_rank_has_no_room_for():
    first = (Measurement(ProbeShape(256, 0), GIB, GIB, 0),) * 2

    def after_first(*available_gib):
        readings = (reading(gib, pool=str(rank)) for rank, gib in enumerate(available_gib))
        probings = {rank: Probing(memory, Reach(300, 16, 1), first) for rank, memory in enumerate(readings)}
        return next_shape(probings, Bounds(2 * GIB, 256, 120))

    assert after_first(10, 10) == ProbeShape(256, 32) and after_first(10, 3) is None


def test_what_a_smaller_logits_budget_saves_is_measured():
    def cost(chunk, prefix, budget):
        return 100 * KIB * chunk + min(4 * chunk * (chunk + prefix), budget)

    def measure(shape, earlier):
        size = cost(shape.chunk_tokens, shape.prefix_tokens, shape.logits_bytes or 544 * MIB)
        return Measurement(shape, size, size, 0)

    model = Costs(run_probe(measure, CONTEXT, logits_bytes=544 * MIB))
    assert model.prefill(2048, 129000, 64 * MIB).live_bytes == pytest.approx(cost(2048, 129000, 64 * MIB), rel=0.05)
    assert all(
        model.prefill(c, p, 64 * MIB).live_bytes >= cost(c, p, 64 * MIB) for c in (256, 2048) for p in (0, 9000, 70_000)
    )
    dense = Costs(probed(COSTS["logits"], CONTEXT, logits_bytes=544 * MIB))
    assert dense.prefill(2048, 129000, 64 * MIB) == dense.prefill(2048, 129000)


def test_a_small_chunk_that_costs_more_than_a_large_one_is_found_and_kept_room_for():
    """As measured on FlashAttention's sparse MLA, which splits a chunk of under 1024 tokens."""

    def cost(chunk, prefix):
        return MIB * chunk if chunk < 1024 and prefix > 1500 else 100 * KIB * chunk + 4 * chunk * prefix

    model = Costs(probed(cost, 32768))
    assert cost(1023, 30_000) <= model.worst_prefill(2048, 32768).live_bytes <= 1.1 * cost(1023, 30_000)
    for chunk in (300, 1000, 1100, 2048):
        assert 1 <= model.step(ProbeShape(chunk, 30_000)).live_bytes / cost(chunk, 30_000) <= 1.15


def test_in_little_room_the_probe_goes_on_once_it_has_seen_the_tile_reach_its_budget():
    def measure(shape, earlier):
        tile = min(4 * shape.chunk_tokens * shape.prefix_tokens, shape.logits_bytes or 795 * MIB)
        size = tile + 10 * KIB * shape.chunk_tokens + 130 * shape.prefix_tokens
        return Measurement(shape, size, size + 300 * shape.prefix_tokens, 0)

    peak = Costs(run_probe(measure, 4 * CONTEXT, reading(1.55), logits_bytes=795 * MIB)).worst_prefill(
        2048, 4 * CONTEXT
    )
    assert not peak.extrapolated and 1 <= peak.live_bytes / measure(ProbeShape(2048, 4 * CONTEXT), ()).live_bytes <= 1.1


def test_a_cost_that_jumps_once_is_followed_to_the_end_of_the_context_in_little_room():
    """Sparse attention switches kernels where a prompt outgrows its top-k."""

    def cost(chunk, prefix):
        return 100 * KIB * chunk + (900 * MIB if chunk + prefix > 1200 else 0)

    peak = Costs(probed(cost, CONTEXT, reading(2.5))).worst_prefill(2048, CONTEXT)
    assert not peak.extrapolated and 1 <= peak.live_bytes / cost(2048, CONTEXT) <= 1.1


def test_a_step_that_compiled_a_kernel_is_run_again_and_its_first_peak_is_dropped():
    def measure(shape, earlier):
        tunes = shape.chunk_tokens == 1024 and all(m.shape.chunk_tokens < 1024 for m in earlier)
        size = COSTS["flat"](shape.chunk_tokens, 0) + 256 * MIB * tunes
        return Measurement(shape, size, size, 200 if tunes else 0.01)

    costs = Costs(run_probe(measure, CONTEXT))
    assert costs.prefill(1024, 0).live_bytes < 130 * MIB and not costs.worst_prefill(2048, CONTEXT).extrapolated


def batch_cost(shape):
    """Each request samples from logits of its own, and three times as many if it verifies drafts."""
    chunk_bytes = 100 * KIB * shape.chunk_tokens + 600 * KIB * shape.chunk_tokens * shape.logprobs
    return chunk_bytes + 2 * MIB * (shape.requests + 3 * shape.decodes)


def test_wide_batches_drafts_and_prompt_logprobs_are_measured():
    reach = {"requests": 256, "decode_tokens": 3, "mixes": True, "logprobs": True}
    costs = Costs(run_probe(lambda shape, _: Measurement(shape, *[batch_cost(shape)] * 2, 0.01), CONTEXT, **reach))
    steps = [
        ProbeShape(0, 9000, decodes=200),
        ProbeShape(2048, 0, 100),
        ProbeShape(1500, 50_000, decodes=150),
        ProbeShape(900, 9, logprobs=True),
    ]
    for shape in steps:
        assert 1 <= costs.step(shape).live_bytes / batch_cost(shape) <= 1.15, shape
    assert not costs.batch(256).extrapolated


def test_a_series_that_the_engine_cannot_run_is_tried_once_and_the_rest_goes_on():
    def measure(shape, earlier):
        return Measurement(
            shape, *[batch_cost(shape)] * 2, 0.01, "KeyError" * bool(shape.decodes and not shape.chunk_tokens)
        )

    found = run_probe(measure, CONTEXT, requests=32, decode_tokens=1, logprobs=True)
    assert sum(bool(m.error) for m in found.measured) == 1 and found.measured[-1].shape.logprobs


def test_a_shape_that_an_earlier_boot_ran_out_of_memory_on_is_not_run_and_counts_as_that_large():
    failed = Measurement(ProbeShape(1024, 65536), 5 * GIB, 5 * GIB, 0)
    found = probed(COSTS["flat"], CONTEXT, too_large=(failed.shape,))
    assert not any(m.shape.chunk_tokens >= 1024 and m.shape.prefix_tokens >= 65536 for m in found.measured)
    costs = Costs(dataclasses.replace(found, too_large=(failed,)))
    assert costs.prefill(1024, 65536).live_bytes > 5 * GIB and costs.prefill(1024, 65536).extrapolated
    assert costs.worst_prefill(512, CONTEXT).live_bytes < 100 * MIB


def test_what_a_step_keeps_until_the_next_one_counts_and_what_stays_for_good_does_not():
    steps = [Measurement(ProbeShape(chunk, 0), 100, 120, 0) for chunk in (256, 8192, 8192, 2)]
    assert [m.live_bytes for m in above_rest(steps, [1000, 1395, 1395, 1300])] == [100, 195, 195, 100]


def test_no_refinement_runs_unless_there_is_room_for_twice_its_estimate():
    def cost(chunk, prefix):
        return 4 * MIB * chunk if chunk < 1024 and prefix > 1500 else 100 * KIB * chunk

    found = probed(cost, 32768, reading(5))
    assert max(m.live_bytes for m in found.measured) <= 2.5 * GIB
    assert ProbeShape(2048, 30704) in [
        m.shape for m in probed(cost, 32768, too_large=(ProbeShape(896, 4096),)).measured
    ]


def test_where_small_steps_are_the_costly_ones_a_smaller_one_still_is_measured_for_the_last_resort():
    def cost(chunk, prefix):
        return 4 * MIB * chunk if chunk < 1024 else 300 * KIB * chunk

    figures, request = EngineFigures(skips_sizes=True), BudgetRequest(0, context_tokens=8192)
    budget = agree(own_gpus(1.3, probed=probed(cost, 8192), engine=figures), request)
    assert budget.min_chunk_tokens == 2048 and 128 <= budget.gap.low_tokens < 256
    with pytest.raises(Refusal, match="short"):
        agree(own_gpus(1.3, probed=probed(cost, 8192)), request)
