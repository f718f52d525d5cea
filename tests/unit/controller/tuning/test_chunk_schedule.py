"""The chunk for each prefix, on inputs that operators have reported."""

import dataclasses

from tests.support.samples import GIB, KNOBS, MIB, probed
from tidegate.adapters.cost.model import Costs
from tidegate.adapters.memory.admission import step_tokens
from tidegate.controller.budget.rooms import FULL, Need
from tidegate.controller.tuning.chunk_schedule import ChunkSchedule
from tidegate.controller.tuning.knobs import Range


def knobs_for(cost, usable_bytes, largest_chunk, context_tokens):
    costs = {0: Costs(probed(cost, context_tokens, chunk_tokens=largest_chunk))}
    pace = ChunkSchedule({0: Need(usable_bytes)}, costs, Range(256, largest_chunk, 256), 256, context_tokens, 2 * GIB)
    return dataclasses.replace(KNOBS, chunk_tokens=largest_chunk, limits=pace.limits(FULL, None, 2 * GIB)[0])


def test_chunks_shrink_as_the_prefix_grows_and_the_first_on_a_cached_prefix_too():
    knobs = knobs_for(lambda chunk, prefix: chunk * prefix, 1280 * MIB, 4096, 1 << 20)
    assert step_tokens(knobs, None, 100_000) == 4096
    assert step_tokens(knobs, None, 800_000) == step_tokens(knobs, None, 800_000, new_prompt_tokens=810_000) == 1536


def test_an_empty_cache_is_no_sign_that_a_large_chunk_is_safe():
    knobs = knobs_for(lambda chunk, prefix: 40 * 1024 * chunk, 288 * MIB, 16384, 65536)
    assert 6144 < step_tokens(knobs, None, 0, new_prompt_tokens=20_000) <= 7168


def test_the_prefixes_in_one_batch_add_up():
    knobs = knobs_for(lambda chunk, prefix: 4 * chunk * prefix, 512 * MIB, 2048, 131072)
    assert step_tokens(knobs, None, 30_000) == 2048
    assert step_tokens(knobs, 90_000, 30_000) == step_tokens(knobs, None, 120_000) == 1024
    assert step_tokens(knobs, 300_000, 30_000) == 0
