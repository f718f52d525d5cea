import dataclasses

import pytest

from tidegate.adapters.domain.readings import Reading
from tidegate.adapters.protocol.messages import Confirmation, Loaded
from tidegate.controller.budget.held import as_if_cold

GIB = 1 << 30


def reading(pool, available_gib, reserved_gib):
    return Reading("host", pool, 100 * GIB, available_gib * GIB, reserved_gib * GIB, reserved_gib * GIB)


@pytest.mark.parametrize(("pools", "available_gib"), [("ab", 40), ("aa", 70)])
def test_what_is_held_for_all_ranks_of_a_pool_counts_as_available(pools, available_gib):
    asked = {rank: Loaded(reading(pool, 10, 5), 512, held_bytes=30 * GIB) for rank, pool in enumerate(pools)}
    assert as_if_cold(asked) == {rank: Loaded(reading(pool, available_gib, 5), 512) for rank, pool in enumerate(pools)}


def test_after_warm_up_a_cache_that_is_yet_to_be_mapped_counts_as_the_ranks_own():
    confirmed = Confirmation(reading("a", 10, 5), 1, 1, 1, 1, held_bytes=30 * GIB, unmapped_bytes=28 * GIB)
    assert [asked.reading for asked in as_if_cold({0: confirmed, 1: confirmed}).values()] == [reading("a", 14, 33)] * 2


def test_cgroups_get_back_their_own_and_their_host_gets_back_all():
    readings = [dataclasses.replace(reading(f"h/{name}", 10, 5), host_available_bytes=20 * GIB) for name in "ab"]
    first = as_if_cold({rank: Loaded(readings[rank], 512, held_bytes=30 * GIB) for rank in (0, 1)})[0].reading
    assert (first.available_bytes, first.host_available_bytes) == (40 * GIB, 80 * GIB)
