"""`memory.fraction` in the budget, on GPUs of 80 GiB whose engine charges 12 GiB to it before the cache."""

import dataclasses

import pytest

from tests.support.samples import GIB, MIB, SAMPLES, confirmation, offer, own_gpus, reading
from tidegate.adapters.domain.cache import Addresses, EngineFigures, FractionRule, KvCost, StateCost
from tidegate.controller.budget import plans, reports, warm_up
from tidegate.controller.budget.agreement import agree
from tidegate.controller.budget.fitting import BudgetRequest
from tidegate.controller.config.values import KvPin
from tidegate.controller.errors import Refusal

RULE, TOKENS_IN_GIB = FractionRule(80 * GIB, 12 * GIB), 16384


def request(fraction, **more):
    return BudgetRequest(2 * GIB, fraction=fraction, **more)


def report_of(offers, asked, **more):
    return reports.Report(reports.now(), "n", "vllm", "1", "m", 1 << 20, "f", asked, tuple(offers.values()), **more)


@pytest.mark.parametrize(("fraction", "kv_gib", "is_the_limit"), [(0.25, 8, True), (0.5, 28, True), (1, 58, False)])
def test_the_cache_is_what_the_engines_flag_would_make_it_unless_less_fits(fraction, kv_gib, is_the_limit):
    budget = agree(own_gpus(60, 65, fraction_rule=RULE), request(fraction))
    assert budget.kv_tokens == kv_gib * TOKENS_IN_GIB and ("memory.fraction" in budget.reason) == is_the_limit
    assert all(rank.kv_bytes + sum(item.bytes for item in rank.items) == 80 * GIB for rank in budget.ranks)


@pytest.mark.parametrize("token_bytes", [64 * 1024, 48 * 1024])
def test_a_cache_that_warm_up_leaves_more_memory_for_stops_at_the_fraction(token_bytes):
    offers, asked = own_gpus(30, fraction_rule=RULE, engine=EngineFigures(graphs_bytes=2 * GIB)), request(0.4875)
    agreed = agree(offers, asked)
    confirmed = dataclasses.replace(
        confirmation(offers[0], agreed.kv_tokens), addresses=Addresses(1 << 30, token_bytes)
    )
    settled = warm_up.settle(offers, asked, agreed, {0: confirmed}, 2048)
    assert agreed.kv_tokens < settled.kv_tokens <= 27 * TOKENS_IN_GIB + 16


def test_a_hybrids_states_come_out_of_the_fraction_too():
    (rank,) = own_gpus(60, fraction_rule=RULE).values()
    cost = KvCost(64 * 1024, 0, 16, states=StateCost(64 * MIB, 1, 0, 32, 0.9))
    (budget,) = agree({0: dataclasses.replace(rank, kv=cost)}, request(0.5, context_tokens=4096)).ranks
    assert budget.item("state_cache").bytes > 2 * GIB and budget.item("state_cache").bytes + budget.kv_bytes == 28 * GIB


@pytest.mark.parametrize(
    ("fraction", "more"),
    [
        (0.25, {"kv": KvPin(bytes=9 * GIB), "context_tokens": 9 * TOKENS_IN_GIB}),
        (0.25, {"context_tokens": 9 * TOKENS_IN_GIB}),
        (0.1, {}),
    ],
)
def test_a_context_or_weights_beyond_the_fraction_are_refused_with_it_as_the_cause(fraction, more):
    with pytest.raises(Refusal, match=f"memory.fraction of {fraction} is what limits the cache"):
        agree(own_gpus(60, fraction_rule=RULE), request(fraction, **more))


def test_of_a_pin_and_a_fraction_the_smaller_counts():
    offers, asked = own_gpus(60, fraction_rule=RULE), request(0.25, kv=KvPin(bytes=9 * GIB))
    budget = agree(offers, asked)
    assert budget.kv_tokens == 8 * TOKENS_IN_GIB and budget.pinned
    assert budget.reason.startswith("less than the 147,456 tokens of memory.kv, being limited by memory.fraction")
    settled = warm_up.settle(offers, asked, budget, {0: confirmation(offers[0], budget.kv_tokens)}, 2048)
    assert settled.kv_tokens == budget.kv_tokens


def test_a_smaller_pin_or_a_tighter_limit_stands():
    assert agree(own_gpus(60, fraction_rule=RULE), request(0.5, kv=KvPin(bytes=GIB))).kv_tokens == TOKENS_IN_GIB
    limited = {0: offer(reading(60, limit_gib=20), fraction_rule=RULE)}
    assert agree(limited, request(0.5)).kv_tokens == agree(limited, request(None)).kv_tokens


def test_a_saved_report_plans_for_its_own_fraction_and_for_another(tmp_path):
    offers = own_gpus(60, fraction_rule=RULE, engine=EngineFigures(most_kv_tokens=7 * TOKENS_IN_GIB))
    report = reports.load(reports.save(report_of(offers, request(0.25)), tmp_path))
    sizes = [plans.plan(report, asked).kv_tokens for asked in (report.request, request(0.5), request(None))]
    assert sizes == [gib * TOKENS_IN_GIB for gib in (7, 28, 58)]


def test_a_report_from_before_the_fraction_plans_for_one_by_what_the_rank_held():
    report = reports.load(SAMPLES / "boot-report-v1.json")
    memory = report.offers[0].reading
    fraction = (memory.reserved_bytes + 256 * MIB) / memory.total_bytes
    asked = dataclasses.replace(report.request, fraction=fraction, kv=None, context_tokens=None)
    assert plans.plan(report, asked).ranks[0].kv_bytes == pytest.approx(256 * MIB, abs=1)


def test_a_plan_refuses_a_cache_with_fewer_blocks_than_the_stated_requests_need():
    (rank,) = own_gpus(60).values()
    offers = {0: dataclasses.replace(rank, kv=KvCost(64 * 1024, 0, 16, block_bytes=64 * MIB))}
    report = report_of(offers, request(None), stated_requests=64)
    assert plans.plan(report, request(None, kv=KvPin(bytes=4 * GIB))).kv_tokens == 4 * TOKENS_IN_GIB
    with pytest.raises(Refusal, match="the budget leaves 32 for 64"):
        plans.plan(report, request(None, kv=KvPin(bytes=2 * GIB)))
