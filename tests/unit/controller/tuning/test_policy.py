import itertools

from hypothesis import given
from hypothesis import strategies as st

from tests.support.samples import GIB, MIB
from tidegate.controller.budget.rooms import FULL, Need
from tidegate.controller.tuning.chunk_schedule import ChunkSchedule
from tidegate.controller.tuning.knobs import knob_ranges
from tidegate.controller.tuning.policy import RankMemory, Readings, TunerState, tune

NEEDS = dict.fromkeys((0, 1), Need(GIB, 32 * MIB))
ROOMY, HALF, SHORT = (RankMemory(headroom, 2 * GIB + headroom, 0) for headroom in (2 * GIB, 600 * MIB, -GIB))


def rooms(timeline, eighths=FULL, **options):
    """The eighths after each second."""
    state, result = TunerState(eighths), []
    for now, memory in enumerate(timeline):
        state, _ = tune(state, now, Readings(dict(enumerate(memory)), **options), NEEDS)
        result.append(state.eighths)
    return result


def test_the_worst_rank_lowers_every_knob_at_once_and_is_named():
    state, reason = tune(TunerState(), 0, Readings({0: ROOMY, 1: HALF}), NEEDS)
    assert reason == "rank 1 has 2.59 GiB available; a step has 600 MiB above the floor and wants 1.00 GiB"
    pace = ChunkSchedule(NEEDS, {}, knob_ranges(2048, None, 64, GIB, GIB)["chunk_tokens"], 2048, 8192, GIB)
    assert list(pace.knobs(FULL).values()) == [2048, 8192, 512 * MIB, GIB]
    assert list(pace.knobs(state.eighths).values()) == [1024, 4096, 256 * MIB, 512 * MIB]


def test_it_goes_down_at_once_and_comes_back_in_steps():
    seen = rooms([(ROOMY, SHORT)] * 10 + [(ROOMY, ROOMY)] * 30)
    assert [(eighths, len(list(run))) for eighths, run in itertools.groupby(seen)] == [(0, 15), (2, 6), (4, 6), (8, 13)]


def test_a_stale_or_missing_sample_never_allows_growth():
    assert set(rooms([(ROOMY, RankMemory(2 * GIB, 4 * GIB, 60))] * 60, 2)) == {2}
    assert set(rooms([(ROOMY,)] * 60, 2)) == set(rooms([()] * 60, 2)) == {2}
    assert set(rooms([(ROOMY, ROOMY)] * 60, 2, may_rise=False)) == {2}


def test_one_old_scrape_does_not_pass_for_a_calm_spell():
    assert set(rooms([(RankMemory(2 * GIB, 4 * GIB, age),) * 2 for age in range(60)], 2, stale_s=75)) == {2}


def test_memory_that_hovers_at_a_step_moves_the_knobs_once():
    hovering = [(ROOMY, RankMemory(GIB + offset * MIB, 3 * GIB, 0)) for offset in [0] * 20 + [-20]] * 10
    assert [eighths for eighths, _ in itertools.groupby(rooms(hovering))] == [8, 7]


def test_a_shortfall_within_the_safety_margin_costs_no_chunk():
    """As when warm-up has spent the cushion, and the engine's first request keeps a few MiB more."""
    for short_mib, eighths in ((1, 8), (15, 8), (17, 7)):
        assert rooms([(ROOMY, RankMemory(GIB - short_mib * MIB, 3 * GIB, 0))]) == [eighths]


def test_pressure_that_keeps_coming_back_is_not_chased():
    seen = rooms(([(ROOMY, HALF)] * 2 + [(ROOMY, ROOMY)] * 12) * 40)
    assert len(list(itertools.groupby(seen))) <= 5 and set(seen[100:]) == {4}


@given(st.sampled_from([1, 16, 256, 4352]), st.integers(1, 64), st.none() | st.integers(1, 64))
def test_every_room_gives_a_legal_chunk_size(alignment, pages, least_pages):
    least = least_pages and min(least_pages, pages) * alignment
    chunks = knob_ranges(pages * alignment, least, alignment, GIB, None)["chunk_tokens"]
    pace = ChunkSchedule(NEEDS, {}, chunks, chunks.high, 8192, GIB)
    sizes = [pace.knobs(eighths)["chunk_tokens"] for eighths in range(FULL + 1)]
    assert all(size in chunks for size in sizes) and sizes == sorted(sizes) and sizes[-1] == chunks.high
