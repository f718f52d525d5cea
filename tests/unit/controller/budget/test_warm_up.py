"""The equation after warm-up, when measurements take the place of estimates."""

import dataclasses

import pytest

from tests.support.samples import CUSHION, GIB, MIB, confirmation, own_gpus, probed
from tidegate.adapters.domain.cache import Addresses, EngineFigures
from tidegate.adapters.domain.steps import Measurement, ProbeShape
from tidegate.controller.budget import claims
from tidegate.controller.budget.agreement import agree
from tidegate.controller.budget.fitting import BudgetRequest
from tidegate.controller.budget.offers import with_probed
from tidegate.controller.budget.warm_up import WarmUpTookMore, capture_tokens, concessions, late_bytes, settle

RESERVE = ("transient", "allocator_slack")
TOKENS_PER_GIB, TOKEN_BYTES = 16384, 64 * 1024
LOGITS = probed(lambda chunk, prefix: 4 * chunk * (chunk + prefix), 1 << 20)
FLAT = probed(lambda chunk, prefix: MIB * chunk, 65536, chunk_tokens=16384)


def warmed_up(offers, request, late_bytes, others_bytes=0, token_bytes=None):
    """With `token_bytes`, the cache can be resized, and a token really takes that much."""
    agreed = agree(offers, request)
    spared_bytes = agreed.kv_tokens * (TOKEN_BYTES - (token_bytes or TOKEN_BYTES))
    confirmed = confirmation(offers[0], agreed.kv_tokens, late_bytes - spared_bytes, others_bytes)
    if token_bytes:
        confirmed = dataclasses.replace(
            confirmed, addresses=Addresses(claims.address_tokens(agreed, offers), token_bytes)
        )
    final = settle(offers, request, agreed, {0: confirmed}, capture_tokens(offers, request, agreed))
    assert sum(item.bytes for item in final.ranks[0].items) + final.ranks[0].kv_bytes == final.ranks[0].total_bytes
    return agreed, final


@pytest.mark.parametrize("token_bytes", [None, TOKEN_BYTES])
def test_a_little_more_comes_out_of_the_margin(token_bytes):
    agreed, final = warmed_up(own_gpus(20, probed=LOGITS), BudgetRequest(GIB), 100 * MIB, token_bytes=token_bytes)
    assert concessions(agreed, final) == [] and final.ranks[0].kv_bytes == agreed.ranks[0].kv_bytes
    assert [final.ranks[0].item(name).bytes for name in ("cushion", "correction")] == [CUSHION, -100 * MIB]


@pytest.mark.parametrize(("context_tokens", "lowered"), [(None, "the context"), (262144, "the chunk at the longest")])
def test_more_lowers_the_context_or_the_chunk_now_and_a_fixed_cache_at_the_next_boot(context_tokens, lowered):
    offers, request = own_gpus(22, probed=LOGITS), BudgetRequest(GIB, context_tokens=context_tokens)
    agreed, final = warmed_up(offers, request, GIB)
    (concession,) = concessions(agreed, final)
    assert concession.startswith(lowered) and final.kv_tokens == agreed.kv_tokens
    next_boot = agree(offers, request, {0: GIB})
    assert next_boot.min_chunk_tokens == 2048 and next_boot.ranks[0].item("graphs").origin == "last boot"
    freed_bytes = agreed.ranks[0].sum_of(*RESERVE) - next_boot.ranks[0].sum_of(*RESERVE)  # by a shorter context
    assert agreed.ranks[0].kv_bytes - next_boot.ranks[0].kv_bytes + freed_bytes == GIB


def test_more_comes_out_of_a_cache_that_can_be_resized_at_once():
    offers, request = own_gpus(22, probed=LOGITS), BudgetRequest(GIB, context_tokens=262144)
    agreed, final = warmed_up(offers, request, GIB, token_bytes=TOKEN_BYTES)
    assert final.workload == agreed.workload and agreed.kv_tokens - final.kv_tokens == TOKENS_PER_GIB


def test_what_nothing_else_covers_ends_the_boot_and_leaves_the_floor_alone():
    with pytest.raises(WarmUpTookMore, match=r"on rank 0, which leaves it 500 MiB short; the next boot allows for it"):
        warmed_up(own_gpus(20), BudgetRequest(2 * GIB), CUSHION + 500 * MIB)


def test_a_token_that_takes_four_fifths_of_the_engines_estimate_leaves_none_of_the_offer_unused():
    offers, token_bytes = own_gpus(20, probed=FLAT), TOKEN_BYTES * 4 // 5
    agreed, final = warmed_up(offers, BudgetRequest(GIB, context_tokens=32768), 0, token_bytes=token_bytes)
    assert final.kv_tokens * token_bytes == pytest.approx(agreed.ranks[0].kv_bytes, rel=0.001)


@pytest.mark.parametrize("token_bytes", [None, TOKEN_BYTES])
def test_what_a_neighbour_takes_during_warm_up_is_not_the_ranks_cost(token_bytes):
    offers, request = own_gpus(30, probed=FLAT), BudgetRequest(GIB, context_tokens=32768)
    agreed, final = warmed_up(offers, request, 50 * MIB, round(8.7 * GIB), token_bytes)
    assert (final.kv_tokens, final.workload) == (agreed.kv_tokens, agreed.workload)
    assert late_bytes(offers, {0: confirmation(offers[0], agreed.kv_tokens, 50 * MIB, 9 * GIB)}) == {0: 50 * MIB}


def test_graphs_that_take_less_than_their_estimate_give_the_chunk_back():
    offers = own_gpus(6, probed=FLAT, engine=EngineFigures(graphs_bytes=3 * GIB))
    agreed, final = warmed_up(offers, BudgetRequest(0, None, 32768), GIB)
    assert (agreed.chunk_tokens, final.chunk_tokens, final.kv_tokens) == (1024, 2048, agreed.kv_tokens)


def test_a_wide_batch_that_is_only_extrapolated_from_a_rehearsal_refuses_nothing():
    wide, request = dataclasses.replace(FLAT, max_requests=256), BudgetRequest(0, None, 32768)
    agreed = agree(offers := own_gpus(6, probed=wide), request)
    batch = Measurement(ProbeShape(0, 32000, decodes=2), 321 * MIB, 321 * MIB, 0)
    rehearsed = with_probed(offers, dataclasses.replace(wide, served=(batch,)))
    final = settle(rehearsed, request, agreed, {0: confirmation(offers[0], agreed.kv_tokens)}, 2048)
    assert final.context_tokens == agreed.context_tokens and final.ranks[0].item("transient").origin == "extrapolated"
    assert final.chunk_tokens >= agreed.chunk_tokens // 2
