import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.samples import GIB, offer, own_gpus, reading
from tidegate.controller.budget import Wishes, agree
from tidegate.controller.config import KvPin
from tidegate.controller.errors import Refusal

TOKENS_PER_GIB = 16384


def test_the_tightest_rank_sets_the_size():
    budget = agree(own_gpus(20, 12, 30), Wishes(2 * GIB))
    assert (budget.limited_by, budget.kv_tokens) == (1, 10 * TOKENS_PER_GIB)
    assert budget.context_tokens == budget.kv_tokens


def test_ranks_on_one_pool_split_it_and_its_floor():
    budget = agree({0: offer(reading(22, reserved_gib=10)), 1: offer(reading(22, reserved_gib=12))}, Wishes(2 * GIB))
    assert [rank.kv_bytes for rank in budget.ranks] == [11 * GIB, 9 * GIB]


def test_a_limit_takes_over_where_it_is_tighter():
    assert agree({0: offer(reading(60, limit_gib=16))}, Wishes(2 * GIB)).ranks[0].kv_bytes == 4 * GIB
    assert agree({0: offer(reading(5, limit_gib=64))}, Wishes(2 * GIB)).ranks[0].kv_bytes == 3 * GIB


def test_cpu_ranks_leave_most_memory_to_the_host_unless_it_is_asked_for():
    offers = {0: offer(reading(42), context_tokens=8192)}
    assert agree(offers, Wishes(2 * GIB, on_cpu=True)).kv_tokens == 10 * TOKENS_PER_GIB
    asked = 30 * TOKENS_PER_GIB
    assert agree(offers, Wishes(2 * GIB, context_tokens=asked, on_cpu=True)).kv_tokens == asked
    assert agree(offers, Wishes(2 * GIB, KvPin(bytes=30 * GIB), on_cpu=True)).kv_tokens == asked


def test_a_pin_that_does_not_fit_is_refused_with_the_rank_and_the_shortfall():
    with pytest.raises(Refusal, match=r"memory.kv needs 12.00 GiB .* rank 1 is 2.00 GiB short"):
        agree(own_gpus(20, 12), Wishes(2 * GIB, KvPin(bytes=12 * GIB)))


@given(
    ranks=st.lists(st.tuples(st.integers(0, 2), st.floats(0, 20)), min_size=1, max_size=8),
    free_gib=st.lists(st.floats(0, 60), min_size=3, max_size=3),
    floor_gib=st.integers(0, 8),
    limit_gib=st.none() | st.integers(9, 80),
    pin_gib=st.none() | st.integers(1, 30),
    bytes_per_token=st.integers(500, 500_000),
    page_tokens=st.sampled_from([1, 16, 256, 4352]),
)
def test_no_agreement_exceeds_any_offer_or_takes_a_pool_under_its_floor(
    ranks, free_gib, floor_gib, limit_gib, pin_gib, bytes_per_token, page_tokens
):
    offers = {
        rank: offer(reading(free_gib[pool], held, f"gpu:{pool}", 256, limit_gib), bytes_per_token, page_tokens)
        for rank, (pool, held) in enumerate(ranks)
    }
    with contextlib.suppress(Refusal):
        budget = agree(offers, Wishes(floor_gib * GIB, pin_gib and KvPin(bytes=pin_gib * GIB)))
        kv_bytes = budget.kv_tokens * bytes_per_token
        assert budget.kv_tokens % page_tokens == 0 and budget.context_tokens <= budget.kv_tokens
        for rank, (pool, held) in zip(budget.ranks, ranks, strict=True):
            assert budget.kv_tokens <= rank.kv_tokens and kv_bytes <= rank.kv_bytes
            assert sum(rank.items.values()) + rank.kv_bytes == rank.total_bytes
            assert kv_bytes * sum(pool == other for other, _ in ranks) <= (free_gib[pool] - floor_gib) * GIB
            assert limit_gib is None or int(held * GIB) + kv_bytes <= (limit_gib - floor_gib) * GIB
