"""What real steps teach a budget, on the recorded boots. The one from an H100 had a limit of 12 GiB."""

import dataclasses
import random

import pytest

from tests.support.samples import MIB
from tests.unit.controller.budget.test_recorded_boots import MODELS, limited, load, replay
from tidegate.adapters.cost.model import Costs
from tidegate.adapters.cost.transient import last_runs
from tidegate.adapters.memory.admission import mixed_step
from tidegate.adapters.memory.workspace import DECODING, Forecast, Span, shape_of
from tidegate.adapters.protocol.messages import Knobs, Measurement, ProbeShape
from tidegate.controller.budget.offers import with_probe
from tidegate.controller.budget.refit import relearn

GLM = "glm-5.2-mtp-h100"


def learned(report, limit_mib, steps):
    offers = with_probe(limited(report, limit_mib), served=tuple(steps))
    return relearn(offers, report.request, replay(report, limit_mib), report.late_bytes)


@pytest.mark.parametrize("name", [*MODELS, GLM])
def test_steps_that_agree_with_the_probe_lower_no_prediction_below_what_it_measured(name):
    offer, rng = load(name).offers[0], random.Random(0)
    costs = Costs(offer.probed, offer.kv.page_tokens)
    ran = [m for m in last_runs(offer.probed.measured).values() if m.shape.is_plain and m.shape.is_alone]
    least = {  # a longer prefix is taken to cost no less
        shape: min(
            m.live_bytes
            for m in ran
            if m.shape.chunk_tokens == shape.chunk_tokens and m.shape.prefix_tokens >= shape.prefix_tokens
        )
        for shape in (m.shape for m in ran)
    }
    for served in [*([m] for m in ran), *(rng.sample(ran, rng.randint(2, 6)) for _ in range(50))]:
        taught = costs.having_served(served)
        assert [shape for shape, size in least.items() if taught.step(shape).live_bytes < size - 16 * MIB] == []


@pytest.mark.parametrize("limit_mib", [12_288, 13_312, 24_576])
def test_a_cheap_small_chunk_and_a_costly_batch_of_its_size_leave_glm_its_chunk(limit_mib):
    """Both ran after that boot."""
    report, sizes = load(GLM), {ProbeShape(887, 887, decodes=3): 372, ProbeShape(896, 0, 4): 3397}
    steps = [Measurement(shape, mib * MIB, mib * MIB, 0) for shape, mib in sizes.items()]
    assert learned(report, limit_mib, steps).workload == replay(report, limit_mib).workload


def test_a_step_that_is_split_against_all_expectation_is_not_put_down_to_its_company():
    report, step = load(GLM), Measurement(ProbeShape(893, 100, decodes=1), 3397 * MIB, 3397 * MIB, 0)
    assert learned(report, None, [step]).workload == replay(report).workload


def probed_with(keeps):
    """GLM's costs, had the probe run only some of its chunks."""
    probed = load(GLM).offers[0].probed
    kept = (m for m in probed.measured if m.shape.is_plain and m.shape.is_alone and keeps(m.shape.chunk_tokens))
    return Costs(dataclasses.replace(probed, measured=tuple(kept)), 64)


@pytest.mark.parametrize("largest", [512, 768])
def test_short_prompts_are_known_to_be_split_where_no_chunk_is_large_enough_to_escape_that(largest):
    costs = probed_with(lambda chunk: chunk <= largest)
    cheap = [Measurement(ProbeShape(512, prefix), 257 * MIB, 257 * MIB, 0) for prefix in (512, 1024)]
    assert costs.step(ProbeShape(largest, 0, 4)).live_bytes >= 3.79 * largest * MIB
    assert costs.having_served(cheap).step(ProbeShape(512, 1540)).live_bytes >= 1941 * MIB


@pytest.mark.parametrize("left_out", [(), (256,), (320, 384), (192, 256, 320)])
def test_the_longest_short_prompt_does_not_depend_on_which_chunks_were_probed(left_out):
    assert probed_with(lambda chunk: chunk not in left_out).probe.split.prompt_tokens == 256


def test_a_chunks_prediction_covers_every_smaller_one_on_any_prefix():
    costs = probed_with(bool)
    for prefix in range(0, 2400, 100):
        smaller = (costs.step(ProbeShape(chunk, prefix)).live_bytes for chunk in range(64, 1025, 64))
        assert costs.prefill(1024, prefix, alone=True).live_bytes >= max(smaller), prefix


def glm_bytes(spans, beside):
    """Stands in for the GPU. Attention splits decoding, prompts of up to 256 tokens, and a small step beyond a length
    of 2,048. `beside` is the MiB that each other token holds meanwhile."""
    sizes = [span.new_tokens if span.prompt_tokens else 3 for span in spans]
    tokens, split = sum(sizes), sum(size for size in sizes if size <= 256)
    if any(span.new_tokens > 256 and span.computed_tokens + span.new_tokens > 2048 for span in spans):
        split = tokens if tokens < 1024 else split
    split *= split < 1024
    return round(max(0.284 * tokens, 3.79 * split + beside * (tokens - split)) * MIB)


def steps_for(knobs, prompts, decodes):
    done = [0] * len(prompts)
    while waiting := [n for n, size in enumerate(prompts) if done[n] < size]:
        left = [prompts[n] - done[n] for n in waiting]
        count, tokens = mixed_step(knobs, knobs.chunk_tokens, 3 * decodes, left)
        tokens = min(tokens, 3 * decodes + sum(left[:count]))
        tokens, spans = (knobs.gap.cut(tokens) if knobs.gap else tokens) - 3 * decodes, []
        for n in waiting[:count]:
            if new_tokens := min(tokens, prompts[n] - done[n]):
                spans.append(Span(done[n], new_tokens, prompts[n]))
                done[n], tokens = done[n] + new_tokens, tokens - new_tokens
        yield [*spans, *[DECODING] * decodes]


@pytest.mark.parametrize("beside", [0.135, 0.19])  # as real steps took
@pytest.mark.parametrize("limit_mib", [12_288, 24_576])
def test_mixed_prompts_in_chunks_of_any_size_keep_to_their_prediction_and_leave_glm_its_chunk(limit_mib, beside):
    report, rng = load(GLM), random.Random(1)
    budget, costs = replay(report, limit_mib), Costs(report.offers[0].probed, report.offers[0].kv.page_tokens)
    forecast = Forecast(costs)
    for _ in range(300):
        knobs = Knobs(1, rng.choice([256, 512, 896, 2048, 8192]), 0, 0, 0, 0, gap=budget.gap, split=costs.probe.split)
        prompts = rng.choices([8, 60, 250, 300, 600, 1000, 1900, 7900], k=rng.choice([1, 2, 3, 12]))
        for spans in steps_for(knobs, prompts, rng.choice([0, 1, 8, 20])):
            shape, live_bytes = shape_of(spans), glm_bytes(spans, beside)
            goes_on = any(span.computed_tokens + span.new_tokens < span.prompt_tokens for span in spans)
            assert live_bytes <= forecast.step(knobs, shape).live_bytes, spans
            forecast.measured(knobs, shape, live_bytes, False, goes_on)
    assert len(forecast.log.steps) > 20
    assert learned(report, limit_mib, forecast.log.steps).workload == budget.workload
