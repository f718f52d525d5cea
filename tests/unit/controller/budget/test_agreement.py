import contextlib
import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.samples import CUSHION, GIB, MIB, offer, own_gpus, probed, reading
from tidegate.adapters.domain.cache import EngineFigures
from tidegate.adapters.memory.profile import Profile
from tidegate.adapters.memory.settling import settled
from tidegate.controller.budget.agreement import agree
from tidegate.controller.budget.fitting import BudgetRequest
from tidegate.controller.budget.logits import logits_budget
from tidegate.controller.config.values import KvPin
from tidegate.controller.errors import Refusal
from tidegate.controller.tuning.knobs import knob_ranges

TOKENS_PER_GIB = 16384
LOGITS = probed(lambda chunk, prefix: 4 * chunk * (chunk + prefix), 1 << 20)


def test_the_tightest_rank_sets_the_size():
    budget = agree(own_gpus(20, 12, 30), BudgetRequest(2 * GIB))
    assert (budget.limited_by, budget.kv_tokens) == (1, 10 * TOKENS_PER_GIB)
    assert budget.context_tokens == budget.kv_tokens


def test_ranks_on_one_pool_split_it_and_its_floor():
    budget = agree(
        {0: offer(reading(22, reserved_gib=10)), 1: offer(reading(22, reserved_gib=12))}, BudgetRequest(2 * GIB)
    )
    assert [rank.kv_bytes + CUSHION // 2 for rank in budget.ranks] == [11 * GIB, 9 * GIB]


def test_a_limit_takes_over_where_it_is_tighter():
    assert agree({0: offer(reading(60, limit_gib=16))}, BudgetRequest(2 * GIB)).ranks[0].kv_bytes == 4 * GIB - 64 * MIB
    assert agree({0: offer(reading(5, limit_gib=64))}, BudgetRequest(2 * GIB)).ranks[0].kv_bytes == 3 * GIB - CUSHION


def test_cpu_ranks_leave_most_memory_to_the_host_unless_it_is_asked_for():
    offers = own_gpus(42, context_tokens=8192)
    assert agree(offers, BudgetRequest(2 * GIB, on_cpu=True)).kv_tokens == 10 * TOKENS_PER_GIB
    asked = 30 * TOKENS_PER_GIB
    assert agree(offers, BudgetRequest(2 * GIB, context_tokens=asked, on_cpu=True)).kv_tokens == asked
    assert agree(offers, BudgetRequest(2 * GIB, KvPin(bytes=30 * GIB), on_cpu=True)).kv_tokens == asked


@pytest.mark.parametrize("page_tokens", [1, 16])
def test_a_request_of_the_whole_context_leaves_the_engine_its_spare_pages(page_tokens):
    plain, spare_tokens = own_gpus(20, page_tokens=page_tokens)[0], 3 * page_tokens
    offers = {0: dataclasses.replace(plain, kv=dataclasses.replace(plain.kv, spare_tokens=spare_tokens))}
    agreed = agree(offers, BudgetRequest(GIB, KvPin(tokens=4096)))
    assert (agreed.kv_tokens, agreed.context_tokens) == (4096, 4096 - spare_tokens)
    stated = agree(offers, BudgetRequest(GIB, KvPin(tokens=4096), 4096))
    assert (stated.kv_tokens, stated.context_tokens) == (4096 + spare_tokens, 4096)
    with pytest.raises(Refusal, match="holds only 4,096 tokens"):
        agree(offers, BudgetRequest(GIB, KvPin(tokens=4096), 4097))


def test_a_pin_that_does_not_fit_is_refused_with_the_rank_and_the_shortfall():
    with pytest.raises(Refusal, match=r"memory.kv needs 12.00 GiB .* rank 1 is 2.00 GiB short"):
        agree(own_gpus(20, 12), BudgetRequest(2 * GIB, KvPin(bytes=12 * GIB)))


def test_an_asked_context_keeps_the_full_chunk_if_it_can_and_else_gets_the_largest_that_fits():
    def chunks(spare_gib):
        budget = agree(own_gpus(spare_gib, probed=LOGITS), BudgetRequest(0, context_tokens=262144))
        return budget.chunk_tokens, budget.min_chunk_tokens

    assert [chunks(gib) for gib in (19, 17.2, 16.3)] == [(2048, 2048), (2048, 1024), (2048, 256)]


def test_an_open_context_is_the_longest_that_is_safe_at_full_speed():
    budget = agree(own_gpus(18, probed=LOGITS), BudgetRequest(0))
    assert budget.min_chunk_tokens == 2048 and budget.context_tokens == pytest.approx(262144, rel=0.01)
    with pytest.raises(Refusal, match="rank 0 is"):
        agree(own_gpus(18, probed=LOGITS), BudgetRequest(0, None, budget.context_tokens + 16, 2048, 2048))


def test_what_the_engine_measured_and_the_margin_it_keeps_are_lines_of_their_own():
    figures = EngineFigures(peak_bytes=GIB, graphs_bytes=GIB, most_kv_tokens=10 * TOKENS_PER_GIB)
    (rank,) = agree(own_gpus(12, engine=figures, warmed_up=True), BudgetRequest(0)).ranks
    lines = [rank.item(name) for name in ("transient", "graphs", "engine_margin")]
    assert [(line.bytes, line.origin) for line in lines] == [(GIB, "engine"), (GIB, "measured"), (GIB, "engine")]
    assert rank.kv_bytes == 10 * GIB


def test_a_final_agreement_stays_under_the_provisional_one():
    assert agree(own_gpus(12), BudgetRequest(0), ceiling_tokens=4096).kv_tokens == 4096


def test_the_logits_budget_goes_by_the_context_and_the_memory():
    def budgets(free_gib, streams=False, stated=False):
        contexts = (8192, 131072, 1 << 20)
        return [
            logits_budget(2 * GIB, BudgetRequest(0, None, n if stated else None), n, free_gib * GIB, streams) // MIB
            for n in contexts
        ]

    assert budgets(40) == budgets(40, streams=True) == budgets(4, stated=True) == [256, 1088, 2048]
    assert budgets(4) == [256, 544, 2048] and budgets(1) == [256, 512, 512]
    assert budgets(4, streams=True) == budgets(4, streams=True, stated=True) == [256, 256, 256]


@given(
    ranks=st.lists(st.tuples(st.integers(0, 2), st.floats(0, 20), st.booleans()), min_size=1, max_size=4),
    free_gib=st.lists(st.floats(0, 60), min_size=3, max_size=3),
    floor_gib=st.integers(0, 8),
    limit_gib=st.none() | st.integers(9, 80),
    pin_gib=st.none() | st.integers(1, 30),
    context_tokens=st.none() | st.integers(64, 300_000),
    bytes_per_token=st.integers(500, 500_000),
    page_tokens=st.sampled_from([1, 16, 256, 4352]),
)
def test_no_agreement_exceeds_any_offer_or_takes_a_pool_under_its_floor(
    ranks, free_gib, floor_gib, limit_gib, pin_gib, context_tokens, bytes_per_token, page_tokens
):
    coarse = dataclasses.replace(LOGITS, measured=LOGITS.measured[:12])
    offers = {
        rank: offer(
            reading(free_gib[pool], held, f"gpu:{pool}", 256, limit_gib),
            bytes_per_token,
            page_tokens,
            probed=coarse if grows else None,
        )
        for rank, (pool, held, grows) in enumerate(ranks)
    }
    with contextlib.suppress(Refusal):
        budget = agree(offers, BudgetRequest(floor_gib * GIB, pin_gib and KvPin(bytes=pin_gib * GIB), context_tokens))
        kv_bytes, length = budget.kv_tokens * bytes_per_token, budget.context_tokens
        step_bytes = 4 * min(budget.min_chunk_tokens, length) * length
        assert budget.kv_tokens % page_tokens == 0 and length <= budget.kv_tokens and context_tokens in (None, length)
        for rank, (pool, held, grows) in zip(budget.ranks, ranks, strict=True):
            assert budget.kv_tokens <= rank.kv_tokens and kv_bytes <= rank.kv_bytes
            assert sum(item.bytes for item in rank.items) + rank.kv_bytes == rank.total_bytes
            taken = sum(kv_bytes + step_bytes * growing for other, _, growing in ranks if other == pool)
            assert taken <= (free_gib[pool] - floor_gib) * GIB
            assert limit_gib is None or int(held * GIB) + kv_bytes + step_bytes * grows <= (limit_gib - floor_gib) * GIB


def test_the_smallest_chunk_is_one_that_the_engine_can_run():
    request = BudgetRequest(0, context_tokens=262144, min_chunk_tokens=300)
    assert agree(own_gpus(30, probed=LOGITS, page_tokens=256), request).min_chunk_tokens == 512
    assert (
        agree(own_gpus(30, probed=LOGITS, engine=EngineFigures(min_chunk_tokens=384)), request).min_chunk_tokens == 384
    )


def test_a_gather_that_the_engines_profile_misses_comes_out_of_the_cache():
    profile = EngineFigures(peak_bytes=GIB)
    stock_kv_bytes = 20 * GIB - profile.peak_bytes - 140 * MIB
    dcp = probed(lambda chunk, prefix: (GIB + 256 * MIB * (prefix > 0)) * chunk / 4096, 65536, chunk_tokens=4096)
    offers = {0: offer(reading(20), context_tokens=65536, probed=dcp, engine=profile)}
    budget = agree(offers, BudgetRequest(GIB, max_chunk_tokens=4096))
    assert budget.min_chunk_tokens == 4096 and stock_kv_bytes - budget.ranks[0].kv_bytes >= 116 * MIB + GIB


def test_a_shape_that_would_cross_the_floor_never_runs_and_is_marked_extrapolated():
    def cost(chunk, prefix):
        return 9 * GIB * chunk * (chunk + prefix) / (2048 * 131072)

    climbed = probed(cost, 131072, reading(6), 2 * GIB)
    assert 2 * GIB < max(measurement.live_bytes for measurement in climbed.measured) <= 4 * GIB
    peak = Profile(climbed).live.prefill(2048, 131072 - 2048)
    assert peak.extrapolated and 9 * GIB <= peak.bytes <= 10 * GIB
    budget = agree({0: offer(reading(6), 1024, context_tokens=131072, probed=climbed)}, BudgetRequest(2 * GIB))
    assert budget.ranks[0].item("transient").bytes < 4 * GIB


def test_a_context_that_does_not_fit_is_refused_with_the_rank_the_shortfall_and_what_fits():
    asked = round(13.46 * GIB / 65536)
    with pytest.raises(Refusal, match=r"needs 13.46 GiB .* rank 0 is 1.08 GiB short; a context of 202,832 tokens fits"):
        agree(own_gpus(12.38, 16.93), BudgetRequest(0, context_tokens=asked))


def test_a_pinned_size_gives_the_same_blocks_whatever_a_boot_finds():
    sizes = {
        agree(own_gpus(gib), BudgetRequest(0, KvPin(bytes=int(13.46 * GIB)))).kv_tokens for gib in (16.93, 17.59, 18.13)
    }
    assert sizes == {220528}


def test_the_budget_waits_for_a_compiler_to_exit():
    readings = iter(reading(70 - outside_gib) for outside_gib in (33, 33, 2, 2))
    memory = settled(lambda: next(readings), sleep=lambda seconds: None)
    assert agree({0: offer(memory)}, BudgetRequest(0)).ranks[0].item("non_torch").bytes == 2 * GIB


def test_the_alignment_is_the_running_engines():
    flat = probed(lambda chunk, prefix: MIB * chunk, 65536, chunk_tokens=16384)
    budget = agree(own_gpus(12, page_tokens=4352, probed=flat), BudgetRequest(0, None, 32768, 16384))
    assert budget.kv_tokens % 4352 == 0 and budget.chunk_sizes == (16384, 4352) and budget.chunk_tokens == 4352
    assert str(knob_ranges(16384, None, 4352, GIB, None)["chunk_tokens"]).startswith(
        "4352 to 13056 in multiples of 4352"
    )
