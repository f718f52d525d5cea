"""Boots that were recorded on an H200, replayed. The models have real widths, few layers and random weights.

Each report in `recorded/` is as the boot saved it, but for its names. The table beside it has the real steps of another
boot of that model: three prompts of 128K tokens, or one under DCP, and two batches of 32 requests.
"""

import csv
import dataclasses
import random
from pathlib import Path

import pytest

from tests.support.samples import MIB
from tidegate.adapters.domain.steps import Gap, Measurement, ProbeShape
from tidegate.adapters.memory.admission import mixed_step
from tidegate.adapters.memory.profile import DECODING, Profile, Span, shape_of
from tidegate.adapters.memory.table import NOISE_BYTES
from tidegate.adapters.protocol.messages import Knobs
from tidegate.controller.budget import plans, reports
from tidegate.controller.budget.agreement import agree
from tidegate.controller.budget.offers import profile_of, with_probed
from tidegate.controller.budget.warm_up import capture_tokens

RECORDED = Path(__file__).parent / "recorded"
MODELS = sorted(path.stem for path in RECORDED.glob("*.csv"))
CONTEXT, GLM = 131072, "glm-5.2-mtp"


def load(name):
    return reports.load(RECORDED / f"{name}.json")


def profile(name):
    return profile_of(dict(enumerate(load(name).offers)))


def replay(report, limit_mib=None, served=()):
    offers = dict(enumerate(report.offers))
    offers = with_probed(offers, profile_of(offers).raised_by(served).probed)
    for rank, offer in offers.items() if limit_mib else ():
        offers[rank] = dataclasses.replace(
            offer, reading=dataclasses.replace(offer.reading, limit_bytes=limit_mib * MIB)
        )
    return plans.plan(dataclasses.replace(report, offers=tuple(offers.values())), report.request)


def looked_up(table, shape, gap=None):
    return table.prefill(shape.chunk_tokens, shape.prefix_tokens, alone=shape.width == 1, gap=gap).bytes


@pytest.mark.parametrize("name", MODELS)
def test_the_engines_own_chunk_fits_the_whole_context_and_the_cache_is_no_smaller_than_it_was(name):
    budget = replay(report := load(name))
    assert (budget.min_chunk_tokens, budget.context_tokens, budget.gap) == (8192, CONTEXT, None)
    assert 1 <= budget.kv_tokens / report.outcome.kv_tokens <= 1.03


@pytest.mark.parametrize("name", MODELS)
def test_no_real_step_took_more_than_the_profile_says_and_the_largest_took_nearly_what_its_size_did(name):
    table, steps = profile(name).live, []
    with (RECORDED / f"{name}.csv").open() as rows:
        for row in csv.DictReader(rows):
            sizes = {key: int(value) for key, value in row.items()}
            steps.append((sizes.pop("live_mib") * MIB, ProbeShape(**sizes)))
    assert len(steps) > 20 and [step for step in steps if step[0] > looked_up(table, step[1]) + NOISE_BYTES] == []
    live_bytes, shape = max(steps, key=lambda step: step[0])
    if not any(step.shape.is_alone for step in profile(name).probed.served if step.live_bytes < live_bytes / 2):
        assert table.chunk(shape.chunk_tokens, shape.prefix_tokens).bytes <= 1.15 * live_bytes


def test_glm_keeps_its_context_and_a_large_chunk_by_leaving_out_the_sizes_that_attention_splits():
    budget = replay(load("glm-5.2-mtp-limited"))
    assert (budget.context_tokens, budget.min_chunk_tokens, budget.gap) == (CONTEXT, 4096, Gap(256, 1024))
    assert replay(load(GLM), 13_200).min_chunk_tokens == 8192


@pytest.mark.parametrize(("requests", "tokens"), [(30, 480), (8, 800), (4, 1000)])
def test_a_batch_of_short_prompts_costs_glm_what_a_split_step_does_and_takes_nothing_from_the_chunk(requests, tokens):
    """On an H100, 30 prompts of 16 tokens took 1,819 MiB, and one prompt of 512 tokens took 153."""
    table, shape, live_bytes = profile(GLM).live, ProbeShape(tokens, 0, requests), 1819 * MIB * tokens // 480
    assert live_bytes <= min(looked_up(table, shape), looked_up(table, ProbeShape(tokens + 1500, 0, requests + 1)))
    budget = replay(load(GLM), served=[Measurement(shape, live_bytes, live_bytes, 0)])
    assert (budget.min_chunk_tokens, budget.gap) == (8192, None)


@pytest.mark.parametrize("name", MODELS)
def test_only_glm_has_to_keep_its_short_prompts_from_crowding_long_ones(name):
    split = profile(name).live.split
    assert (split and dataclasses.astuple(split)) == ((256, 1023, 13) if name == GLM else None)


@pytest.mark.parametrize("left_out", [(320, 384), (320, 384, 768, 896)])
def test_the_costly_sizes_do_not_depend_on_which_chunks_were_probed(left_out):
    probed = profile(GLM).probed
    kept = tuple(step for step in probed.measured if step.shape.chunk_tokens not in left_out)
    table = Profile(dataclasses.replace(probed, measured=kept), 64).live
    assert table.split == profile(GLM).live.split and table.prefill(8192, 0).bytes >= 3.79 * 1023 * MIB


def test_a_crowd_that_the_probe_had_no_room_for_does_not_take_the_chunk_away():
    assert replay(load("qwen3-next-sglang-limited")).chunk_tokens == 8192


def test_graphs_are_captured_for_the_chunk_that_is_likely_once_their_estimate_is_measured():
    report = load("qwen3-next-sglang-limited")
    agreed = agree(offers := dict(enumerate(report.offers)), report.request)
    assert agreed.chunk_tokens < replay(report).chunk_tokens == capture_tokens(offers, report.request, agreed)


def test_a_chunk_that_runs_outside_the_graphs_is_not_looked_up_from_one_inside_them():
    assert profile("qwen3-next-sglang-limited").live.chunk(7680, 60_000).bytes >= 791 * MIB  # as such steps took


def test_the_overflow_is_budgeted_where_no_workspace_has_held_the_step():
    """DeepSeek-V4's largest step has 2,117 MiB of tensors. In 1.12 times that, it took least, which was 3,108."""
    assert profile("deepseek-v4-limited").workspace_factor == 1.12
    assert (
        3108 * MIB <= replay(load("deepseek-v4-limited")).ranks[0].sum_of("transient", "allocator_slack") < 3200 * MIB
    )


def glm_bytes(spans, beside):
    """Stands in for the GPU. Attention splits decoding, prompts of up to 256 tokens, and a small step beyond a length
    of 2,048. `beside` is the MiB that each other token holds meanwhile."""
    sizes = [span.new_tokens if span.prompt_tokens else 3 for span in spans]
    tokens, split = sum(sizes), sum(size for size in sizes if size <= 256)
    if any(span.new_tokens > 256 and span.computed_tokens + span.new_tokens > 2048 for span in spans):
        split = tokens if tokens < 1024 else split
    split = split if split < 1024 else 0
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
@pytest.mark.parametrize("gap", [None, Gap(256, 1024), Gap(512, 1024)])
def test_mixed_prompts_in_chunks_of_any_size_keep_to_what_glms_chunk_is_budgeted_for(gap, beside):
    table, rng = profile(GLM).live, random.Random(1)
    for _ in range(300):
        knobs = Knobs(1, rng.choice([256, 512, 896, 2048, 8192]), 0, 0, 0, 0, gap=gap, split=table.split)
        prompts = rng.choices([8, 60, 250, 300, 600, 1000, 1900, 7900], k=rng.choice([1, 2, 3, 12]))
        for spans in steps_for(knobs, prompts, rng.choice([0, 1, 8, 20])):
            live_bytes = glm_bytes(spans, beside)
            assert live_bytes <= table.prefill(knobs.chunk_tokens, CONTEXT, gap=gap).bytes, spans
            assert live_bytes <= looked_up(table, shape_of(spans)) + NOISE_BYTES, spans
