from hypothesis import given
from hypothesis import strategies as st

from tests.support.samples import GIB, MIB
from tidegate.controller.knobs import knob_ranges
from tidegate.controller.tuner import RankMemory, Scale, TunerState, tune

FLOOR = 2 * GIB
SCALE = Scale(knob_ranges(2048, None, 64, 80 * GIB)["chunk_tokens"], 256, ranks=2, idle_available_bytes=8 * GIB)
ROOMY, SHORT = RankMemory(8 * GIB, 0), RankMemory(GIB, 0)


def levels(timeline, level=0, scale=SCALE):
    """The level after each second."""
    state, result = TunerState(level), []
    for now, memory in enumerate(timeline):
        state, _ = tune(state, now, dict(enumerate(memory)), FLOOR, scale)
        result.append(state.level)
    return result


def test_the_worst_rank_tightens_both_knobs_and_is_named():
    state, reason = tune(TunerState(), 0, {0: ROOMY, 1: SHORT}, FLOOR, SCALE)
    assert reason == "rank 1 has 1.00 GiB available, under the floor of 2.00 GiB"
    assert SCALE.knobs(0) == {"chunk_tokens": 2048, "empty_cache_tokens": 8192}
    assert SCALE.knobs(state.level) == {"chunk_tokens": 1024, "empty_cache_tokens": 4096}


def test_it_goes_down_fast_and_comes_back_slowly():
    seen = levels([(ROOMY, SHORT)] * 10 + [(ROOMY, ROOMY)] * 30)
    assert (seen.index(3), max(seen), seen.index(0) - 10) == (4, 3, 24)


def test_a_stale_or_missing_sample_never_allows_growth():
    assert set(levels([(ROOMY, RankMemory(8 * GIB, 60))] * 60, level=2)) == {2}
    assert set(levels([(ROOMY,)] * 60, level=2)) == {2}
    assert set(levels([()] * 60, level=2)) == {2}


def test_memory_that_hovers_just_above_the_floor_moves_nothing():
    assert set(levels([(ROOMY, RankMemory(FLOOR + 10 * MIB, 0))] * 60, level=1)) == {1}


def test_a_rank_whose_budget_left_little_room_still_comes_back():
    idle = RankMemory(FLOOR + 40 * MIB, 0)
    assert levels([(idle, idle)] * 20, 1, Scale(SCALE.chunks, 256, 2, idle.available_bytes))[-1] == 0


@given(st.sampled_from([1, 16, 256, 4352]), st.integers(1, 64), st.none() | st.integers(1, 64))
def test_every_level_is_a_legal_chunk_size(alignment, pages, least_pages):
    least = least_pages and min(least_pages, pages) * alignment
    chunks = knob_ranges(pages * alignment, least, alignment, GIB)["chunk_tokens"]
    scale = Scale(chunks, least or 256, 1, GIB)
    sizes = [scale.knobs(level)["chunk_tokens"] for level in range(scale.top_level + 1)]
    assert all(size in chunks for size in sizes) and sizes == sorted(sizes, reverse=True) and sizes[0] == chunks.high
