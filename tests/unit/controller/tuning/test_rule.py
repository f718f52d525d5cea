"""The rule under pressure, for a cache of one size. `test_resizing` has one that gives way."""

import itertools

import pytest

from tests.support.samples import GIB, MIB
from tidegate.controller.tuning.chunk_schedule import ChunkSchedule
from tidegate.controller.tuning.rule import Allowed, Cache, Needs, RankMemory, Readings, decide

NEEDS, FULL = Needs(GIB, 128 * MIB), None
ROOMY, HALF, SHORT = (RankMemory(headroom, 2 * GIB + headroom, 0) for headroom in (2 * GIB, 664 * MIB, -GIB))
LOWERED = 536 * MIB  # what `HALF` allows


def states(timeline, reserve_bytes=FULL, scraped=(), **options):
    """Return what is allowed after each second."""
    allowed, result = Allowed(reserve_bytes=reserve_bytes), []
    for now, memory in enumerate(timeline):
        readings = Readings(dict(enumerate(memory)), dict(enumerate(scraped)), **options)
        result.append(allowed := decide(allowed, now, readings, NEEDS, None)[0])
    return result


def reserves(*arguments, **options):
    return [allowed.reserve_bytes for allowed in states(*arguments, **options)]


def runs(values):
    return [(value, len(list(run))) for value, run in itertools.groupby(values)]


def test_the_worst_rank_lowers_every_knob_at_once_and_is_named():
    allowed, reason = decide(Allowed(), 0, Readings({0: ROOMY, 1: HALF}), NEEDS, None)
    assert reason == "rank 1 has 2.65 GiB available; a step has 664 MiB above the floor and wants 1.00 GiB"
    schedule = ChunkSchedule(None, GIB, (2048, 1024, 512, 256), 2048, 8192, GIB)
    full, lowered = schedule.knobs(Allowed(), None), schedule.knobs(allowed, None)
    assert (full.chunk_tokens, full.empty_cache_tokens, full.logits_budget_bytes) == (2048, 8192, GIB)
    assert (lowered.chunk_tokens, lowered.empty_cache_tokens, lowered.logits_budget_bytes) == (1024, 256, 512 * MIB)


def test_it_goes_down_at_once_and_comes_back_after_the_backoff_but_a_hold_ends_at_once():
    seen = states([(ROOMY, SHORT)] * 10 + [(ROOMY, ROOMY)] * 30)
    assert runs((allowed.reserve_bytes, allowed.hold) for allowed in seen) == [
        ((0, True), 10),
        ((0, False), 5),
        ((FULL, False), 25),
    ]


def test_it_takes_back_no_more_than_has_been_free_for_the_whole_wait():
    assert reserves([(SHORT,), (HALF,), *[(ROOMY,)] * 5])[-1] == LOWERED


def test_a_stale_or_missing_sample_never_allows_growth():
    assert set(reserves([()] * 60, 0)) == set(reserves([(ROOMY, ROOMY)] * 60, 0, may_rise=False)) == {0}


def test_one_old_scrape_does_not_pass_for_a_calm_spell():
    assert set(reserves([(RankMemory(2 * GIB, 4 * GIB, age),) * 2 for age in range(60)], 0)) == {0}


def test_lowering_goes_by_the_worse_of_prometheus_and_the_ranks():
    assert reserves([(HALF,)], scraped=(ROOMY,)) == reserves([(ROOMY,)], scraped=(HALF,)) == [LOWERED]
    assert decide(Allowed(), 0, Readings({0: ROOMY}, {0: HALF}), NEEDS, None)[1].endswith("(from Prometheus)")


def test_memory_that_hovers_at_the_reserve_moves_the_knobs_ever_more_rarely():
    hovering = [(ROOMY, RankMemory(GIB + offset * MIB, 3 * GIB, 0)) for offset in [0] * 20 + [-20]] * 20
    assert len(runs(seen := reserves(hovering))) <= 8 and len(set(seen[100:])) == 1


def test_a_shortfall_of_a_few_mib_costs_no_chunk():
    """As when warm-up has spent the margin, and the engine's first request keeps a few MiB more."""
    for short_mib, is_lowered in ((1, False), (15, False), (17, True)):
        assert (reserves([(ROOMY, RankMemory(GIB - short_mib * MIB, 3 * GIB, 0))]) != [FULL]) == is_lowered


def test_pressure_that_keeps_coming_back_is_not_chased():
    seen = reserves(([(ROOMY, HALF)] * 2 + [(ROOMY, ROOMY)] * 12) * 40)
    assert len(runs(seen)) <= 5 and set(seen[100:]) == {LOWERED}


def test_pressure_that_comes_back_after_a_long_calm_has_the_shortest_wait_again():
    relapses = ([(HALF,)] + [(ROOMY,)] * 30) * 3
    assert runs(reserves([*relapses, *[(ROOMY,)] * 200, (HALF,), *[(ROOMY,)] * 10]))[-2] == (LOWERED, 6)


@pytest.mark.parametrize(
    ("taken_mib", "cache_gib", "reserve_mib", "hold"),
    [(300, 40, None, False), (10 << 10, 30, None, False), (33 << 10, 8, 1088, False), (35 << 10, 8, 0, True)],
)
def test_the_manuals_example_of_pressure(taken_mib, cache_gib, reserve_mib, hold):
    tokens_in_gib, margin_bytes = 1024, 320 * MIB
    full_tokens = 40 * tokens_in_gib
    cache = Cache(full_tokens, 8 * tokens_in_gib, 1, MIB, 0, margin_bytes, full_tokens, full_tokens)
    memory = RankMemory(2 * GIB + margin_bytes - taken_mib * MIB, 0, 0)
    allowed, _ = decide(Allowed(full_tokens), 0, Readings({0: memory}), Needs(2 * GIB, 128 * MIB), cache)
    assert (allowed.kv_tokens, allowed.hold) == (cache_gib * tokens_in_gib, hold)
    assert allowed.reserve_bytes == (reserve_mib and reserve_mib * MIB)
