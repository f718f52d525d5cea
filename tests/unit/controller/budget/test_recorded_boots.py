"""Boots that were recorded on an H200, replayed. The models have real widths, few layers and random weights.

Each report in `recorded/` is as the boot saved it, but for its names. The table beside it has the real steps of another
boot of that model: three prompts of 128K tokens, or one under DCP, and two batches of 32 requests.
"""

import csv
import dataclasses
from pathlib import Path

import pytest

from tests.support.samples import GIB, MIB
from tidegate.adapters.cost.model import Costs
from tidegate.adapters.protocol.messages import Measurement, ProbeShape
from tidegate.controller.budget import plans, reports
from tidegate.controller.budget.agreement import agree, capture_tokens, streamed_logits_bytes
from tidegate.controller.budget.offers import with_probe
from tidegate.controller.budget.refit import refit, relearn

RECORDED = Path(__file__).parent / "recorded"
MODELS = sorted(path.stem for path in RECORDED.glob("*.csv"))
CONTEXT = 131072


def load(name):
    return reports.load(RECORDED / f"{name}.json")


def replay(report, limit_mib=None, logits_bytes=0):
    """The agreement knows only the probe. The budget after warm-up has the rehearsal too."""
    offers = with_probe(limited(report, limit_mib), logits_bytes=logits_bytes)
    return refit(offers, report.request, agree(with_probe(offers, served=()), report.request), report.late_bytes)


def limited(report, limit_mib):
    limit_bytes = limit_mib * MIB if limit_mib else report.offers[0].reading.limit_bytes
    readings = (dataclasses.replace(offer.reading, limit_bytes=limit_bytes) for offer in report.offers)
    return {rank: dataclasses.replace(report.offers[rank], reading=own) for rank, own in enumerate(readings)}


@pytest.mark.parametrize("name", MODELS)
def test_the_engines_own_chunk_fits_the_whole_context(name):
    report = load(name)
    for budget in (replay(report), plans.plan(report, report.request)):
        assert (budget.min_chunk_tokens, budget.context_tokens, budget.gap) == (8192, CONTEXT, None)
    assert replay(report).kv_tokens == pytest.approx(report.outcome.kv_tokens, rel=0.02)


@pytest.mark.parametrize("name", MODELS)
def test_no_real_step_took_more_than_predicted_and_the_largest_took_nearly_that(name):
    offer = load(name).offers[0]
    costs, found = Costs(offer.probed, offer.kv.page_tokens), []
    with (RECORDED / f"{name}.csv").open() as table:
        for row in csv.DictReader(table):
            sizes = {key: int(value) for key, value in row.items()}
            found.append((sizes.pop("live_mib") * MIB, costs.step(ProbeShape(**sizes)).live_bytes, sizes))
    assert len(found) > 20 and [step for step in found if step[0] > step[1]] == []
    live_bytes, predicted_bytes, _ = max(found, key=lambda step: step[0])
    assert predicted_bytes <= 1.15 * live_bytes


def test_glm_keeps_its_context_and_a_large_chunk_by_leaving_out_the_sizes_that_attention_splits():
    budget = replay(load("glm-5.2-mtp-limited"))
    assert budget.context_tokens == CONTEXT and budget.chunk_tokens > 6000 and budget.min_chunk_tokens > 3000
    assert (budget.gap.low_tokens, budget.gap.high_tokens) == (512, 1024)
    assert replay(load("glm-5.2-mtp"), 13_200).min_chunk_tokens == 8192


@pytest.mark.parametrize(("requests", "tokens"), [(30, 480), (8, 800), (4, 1000)])
def test_a_batch_of_short_prompts_costs_glm_what_a_split_step_does_and_takes_nothing_from_the_chunk(requests, tokens):
    """On an H100, 30 prompts of 16 tokens took 1,819 MiB, and one prompt of 512 tokens took 153."""
    report, live_bytes = load("glm-5.2-mtp"), 1819 * MIB * tokens // 480
    costs, shape = Costs(report.offers[0].probed, report.offers[0].kv.page_tokens), ProbeShape(tokens, 0, requests)
    assert live_bytes <= costs.step(shape).live_bytes <= 1.1 * live_bytes
    assert live_bytes <= costs.step(ProbeShape(tokens + 1500, 0, requests + 1)).live_bytes
    assert live_bytes <= costs.prefill(tokens, 0).live_bytes
    assert costs.step(ProbeShape(tokens, 0, decodes=8)).live_bytes < live_bytes / 4
    offers = with_probe(limited(report, None), served=(Measurement(shape, live_bytes, live_bytes, 0),))
    budget = relearn(offers, report.request, replay(report), report.late_bytes)
    assert (budget.min_chunk_tokens, budget.gap) == (8192, None)


@pytest.mark.parametrize("name", MODELS)
def test_only_glm_has_to_keep_its_short_prompts_from_crowding_long_ones(name):
    offer = load(name).offers[0]
    split = Costs(offer.probed, offer.kv.page_tokens).probe.split
    assert (split and (split.step_tokens, split.weight)) == ((1023, 13) if name.startswith("glm-5.2") else None)


def test_a_crowd_that_the_probe_had_no_room_for_does_not_take_the_chunk_away():
    assert replay(load("qwen3-next-sglang-limited")).min_chunk_tokens > 4096


def test_graphs_are_captured_for_the_chunk_that_is_likely_once_their_estimate_is_measured():
    report = load("qwen3-next-sglang-limited")
    offers = with_probe(limited(report, None), served=())
    agreed = agree(offers, report.request)
    assert agreed.chunk_tokens < replay(report).min_chunk_tokens + 512 <= capture_tokens(offers, report.request, agreed)
    known = agree(offers, report.request, report.late_bytes)
    assert capture_tokens(offers, report.request, known) == known.chunk_tokens


def test_a_workspace_that_has_held_a_smaller_chunk_replaces_the_fear_of_what_is_stranded():
    report = load("glm-5.2-mtp-limited")
    measured = report.offers[0].probed.measured
    plain = max((m for m in measured if m.shape.is_plain and m.shape.chunk_tokens == 4096), key=lambda m: m.live_bytes)
    longest = max(m.shape.prefix_tokens for m in measured if m.shape.chunk_tokens == 4096)
    held = Measurement(
        ProbeShape(4096, longest, workspace_percent=112), plain.live_bytes, plain.live_bytes * 112 // 100, 0
    )
    offers = with_probe(limited(report, None), measured=(*measured, held))
    budget = replay(dataclasses.replace(report, offers=tuple(offers.values())))
    assert replay(report).min_chunk_tokens < 4096 and budget.min_chunk_tokens > 6000


def test_a_chunk_that_runs_outside_the_graphs_is_not_predicted_from_one_inside_them():
    offer = load("qwen3-next-sglang-limited").offers[0]
    assert Costs(offer.probed).step(ProbeShape(7680, 60_000)).live_bytes >= 791 * MIB  # as such steps took


def test_a_streaming_indexer_gives_up_its_logits_before_the_chunk():
    report, limit_mib = load("deepseek-v4.1-dspark"), 12_800
    offers = with_probe(limited(report, limit_mib), served=())
    size_bytes = streamed_logits_bytes(offers, report.request, 2 * GIB)
    chunks = [agree(with_probe(offers, logits_bytes=own), report.request).min_chunk_tokens for own in (0, size_bytes)]
    assert 0 < size_bytes <= 512 * MIB and chunks[0] < chunks[1]
    assert streamed_logits_bytes(dict(enumerate(report.offers)), report.request, 2 * GIB) == 0


def test_the_overflow_is_budgeted_where_no_workspace_has_held_the_step():
    """DeepSeek-V4's largest step has 2,117 MiB of tensors. In 1.5 times that, it overflowed least, to 3,398."""
    report = load("deepseek-v4-limited")
    assert Costs(report.offers[0].probed).probe.workspace_factor == 1.5
    rank = replay(report).ranks[0]
    assert 3398 * MIB <= rank.item("transient").bytes + rank.item("allocator_slack").bytes < 3700 * MIB
