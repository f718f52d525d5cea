"""The chunk for each prefix, on inputs that operators have reported."""

from hypothesis import given
from hypothesis import strategies as st

from tests.support.samples import GIB, MIB, probed
from tidegate.adapters.memory.admission import step_tokens
from tidegate.adapters.memory.profile import Profile
from tidegate.controller.budget.chunks import chunk_sizes, fine_sizes
from tidegate.controller.tuning.chunk_schedule import ChunkSchedule
from tidegate.controller.tuning.rule import Allowed


def knobs_for(cost, usable_bytes, largest_chunk, context_tokens):
    profile = Profile(probed(cost, context_tokens, chunk_tokens=largest_chunk, is_tight=True))
    sizes = tuple(chunk_sizes(largest_chunk, 1, 1, profile.live.sizes))
    return ChunkSchedule(profile, usable_bytes, sizes, 256, context_tokens, 2 * GIB).knobs(Allowed(), None)


def test_chunks_shrink_as_the_prefix_grows_and_the_first_on_a_cached_prefix_too():
    knobs = knobs_for(lambda chunk, prefix: chunk * prefix, 1280 * MIB, 4096, 1 << 20)
    assert step_tokens(knobs, None, 100_000) == 4096
    assert step_tokens(knobs, None, 800_000) == step_tokens(knobs, None, 800_000, new_prompt_tokens=810_000) == 1536


def test_an_empty_cache_is_no_sign_that_a_large_chunk_is_safe():
    knobs = knobs_for(lambda chunk, prefix: 40 * 1024 * chunk, 288 * MIB, 16384, 65536)
    assert step_tokens(knobs, None, 0, new_prompt_tokens=20_000) == 6144


def test_the_prefixes_in_one_batch_add_up():
    knobs = knobs_for(lambda chunk, prefix: 4 * chunk * prefix, 512 * MIB, 2048, 131072)
    assert step_tokens(knobs, None, 30_000) == 2048
    assert step_tokens(knobs, 90_000, 30_000) == step_tokens(knobs, None, 120_000) == 1024
    assert step_tokens(knobs, 300_000, 30_000) == 0


def test_whatever_the_reserve_every_chunk_is_one_that_the_probe_has_run():
    profile = Profile(probed(lambda chunk, prefix: 4 * chunk * prefix, 131072, chunk_tokens=8192, is_tight=True))
    sizes = tuple(chunk_sizes(8192, 1, 1, profile.live.sizes))
    schedule, seen = ChunkSchedule(profile, 4 * GIB, sizes, 8192, 131072, GIB), set()
    for reserve_bytes in range(0, 4 * GIB, 100 * MIB):
        knobs = schedule.knobs(Allowed(reserve_bytes=reserve_bytes), None)
        seen |= {knobs.chunk_tokens, *(limit.chunk_tokens for limit in knobs.limits)}
    assert seen == set(profile.live.sizes) == {8192, 7168, 6144, 4096, 3072, 2048, 1024, 512, 256}


@given(st.sampled_from([1, 16, 256, 4352]), st.integers(1, 64), st.integers(1, 64))
def test_every_listed_size_is_a_legal_chunk(page_tokens, pages, least_pages):
    launch_tokens, least_tokens = pages * page_tokens, min(least_pages, pages) * page_tokens
    sizes = chunk_sizes(launch_tokens, page_tokens, least_tokens, fine_sizes(launch_tokens, page_tokens))
    assert sizes[0] == launch_tokens and sizes[-1] >= least_tokens and not any(size % page_tokens for size in sizes)
