"""The policy on an emulated engine. Its seconds are those of a formula, so no test here reads a clock."""

import dataclasses
import itertools
import random

import pytest

from tests.support.simulated_scheduler import (
    FAST,
    SIZES,
    SLOW_ATTENTION,
    SMALL_BOX,
    Engine,
    Hardware,
    Request,
    with_knobs,
)
from tidegate.adapters.protocol.levers import SCHEDULING, Lever
from tidegate.adapters.scheduling import policy

LONG_TOKENS = 100_000


def alone_s(hardware, tokens=LONG_TOKENS):
    Engine(hardware).serve([request := Request(0, tokens)])
    return request.wait_s


def beside_a_long_prompt(engine, short_every_s=None):
    """Return a stream's longest gap and its part of its own speed, the long prompt's part, and the longest wait."""
    stream, long = Request(0, 20, outputs=1 << 30), Request(1, LONG_TOKENS)
    short = [Request(1.1 + short_every_s * number, 300) for number in range(300)] if short_every_s else []
    engine.serve([stream, long, *short], until=long)
    times = [at for at in stream.token_times if at > long.at]
    gap_s = max(later - earlier for earlier, later in itertools.pairwise(times))
    wait_s = max((request.wait_s for request in short if request.token_times), default=0)
    return gap_s, len(times) * engine.hardware.decode_s / long.wait_s, alone_s(engine.hardware) / long.wait_s, wait_s


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize(
    ("hardware", "mixes", "most_gap_s"), [(FAST, True, 0.25), (SLOW_ATTENTION, False, 0.5), (SMALL_BOX, True, 1.2)]
)
def test_with_nothing_set_a_stream_and_a_long_prompt_each_keep_their_part(hardware, mixes, most_gap_s, overlaps):
    engine = Engine(hardware, mixes=mixes, overlaps=overlaps)
    gap_s, stream_part, long_part, wait_s = beside_a_long_prompt(engine, short_every_s=100 * hardware.decode_s)
    assert gap_s <= most_gap_s and wait_s <= 2 * most_gap_s and min(stream_part, long_part) >= 0.4


@pytest.mark.parametrize(("pair_s", "least_part"), [(1.4e-8, 0.4), (4e-8, 0.4), (2e-7, 0.3)])
def test_the_automatic_pause_grows_where_a_step_costs_more_for_its_prefix_than_for_its_chunk(pair_s, least_part):
    """In the last case, even the smallest chunk is far beyond the usual bound on the pause."""
    engine = Engine(Hardware(0.004, 0.005, 3e-5, pair_s, pads=True), with_knobs(chunk_tokens=2048))
    engine.serve([lone := Request(0, 15_000)])
    long, short = Request(engine.now + 1, 15_000), [Request(engine.now + 1.1 + n / 2, 300) for n in range(100)]
    engine.serve([Request(engine.now, 20, outputs=1 << 30), long, *short], until=long)
    assert lone.wait_s / long.wait_s >= least_part


@pytest.mark.parametrize("max_pause_s", [0.15, 0.4])
def test_a_stated_pause_holds_at_every_prefix(max_pause_s):
    gap_s, *_ = beside_a_long_prompt(engine := Engine(FAST, with_knobs(max_pause_s=max_pause_s)))
    assert max_pause_s / 2 < gap_s < 1.2 * max_pause_s
    assert len({chunks[0][1] for chunks, _ in engine.steps if chunks} & set(SIZES)) > 2


@pytest.mark.parametrize("share", [0.2, 0.5, 0.8])
def test_decoding_gets_what_the_share_leaves(share):
    _, stream_part, *_ = beside_a_long_prompt(Engine(FAST, with_knobs(prefill_share=share)))
    assert stream_part == pytest.approx(1 - share, abs=0.03)


@pytest.mark.parametrize("settings", [{"knobs": with_knobs(prefill_share=1)}, {"levers": (Lever.PAUSES,)}])
def test_without_sharing_no_decode_step_comes_between_chunks(settings):
    (engine := Engine(FAST, **settings)).serve([Request(0, 20, outputs=500), Request(1, LONG_TOKENS)])
    assert [is_prefill for is_prefill, _ in itertools.groupby(bool(chunks) for chunks, _ in engine.steps)].count(1) == 2


def test_a_draft_models_part_of_a_prefill_does_not_count_as_decoding():
    engine = Engine(dataclasses.replace(FAST, draft_share=0.25), mixes=True)
    _, stream_part, long_part, _ = beside_a_long_prompt(engine)
    assert stream_part >= 0.5 and long_part >= 0.4


def test_a_turn_of_less_than_a_full_chunk_is_cut_into_pauses_but_owes_decoding_nothing():
    stream, turn = Request(0, 20, outputs=1000), Request(2, 56_000, done=50_000)
    Engine(FAST, mixes=True).serve([stream, Request(0.5, 10_000), turn])
    assert turn.wait_s < 1.25 * FAST.seconds([(50_000, 6000)], 0)
    assert max(later - earlier for earlier, later in itertools.pairwise(stream.token_times)) < 0.1


def test_a_turn_does_not_wait_for_a_long_prompt_to_pay_its_debt():
    cold, turn = policy.Prompt("cold", 50_000, 7000, is_started=True), policy.Prompt("turn", 60_000, 4000)
    state = policy.State(owed_s=0.1, debtors=frozenset({"cold"}))
    assert policy.next_turn(policy.Rules(SIZES, share=0.5), state, [cold, turn], others_decode=True).prompts == (turn,)


def test_turns_that_take_as_long_as_larger_ones_do_not_stretch_the_pause():
    rng, stream = random.Random(0), Request(0, 20, outputs=1 << 30)
    turns = [Request(number, 40_000 + rng.randrange(260, 1700), done=40_000) for number in range(1, 90)]
    Engine(SLOW_ATTENTION).serve([stream, *turns, cold := Request(30, LONG_TOKENS)], until=cold)
    assert max(later - earlier for earlier, later in itertools.pairwise(stream.token_times)) < 0.4


def test_a_prompt_that_is_alone_keeps_the_full_chunk():
    (engine := Engine(FAST)).serve([Request(0, 3 * SIZES[0])])
    assert [chunks[0][1] for chunks, _ in engine.steps if chunks] == [SIZES[0]] * 3


def test_a_prompt_that_has_had_company_is_alone_again_only_after_a_while():
    visitors = [Request(1, 100), Request(6, 100)]
    (engine := Engine(SLOW_ATTENTION)).serve([Request(0, LONG_TOKENS), *visitors])
    assert visitors[1].wait_s < 0.4 < visitors[0].wait_s
    assert SIZES[0] in [chunks[0][1] for chunks, _ in engine.steps if chunks][-3:]


def test_a_cached_turn_of_several_chunks_passes_a_cold_prompt():
    cold, turn = Request(0, LONG_TOKENS), Request(3, 64_000, done=60_000)
    Engine(SLOW_ATTENTION).serve([Request(0, 20, outputs=2000), cold, turn])
    assert turn.wait_s < cold.wait_s / 8


def test_cold_prompts_of_a_like_length_keep_their_order():
    first, second = Request(0, LONG_TOKENS), Request(1, 80_000)
    Engine(FAST).serve([first, second])
    assert first.wait_s < 1.2 * alone_s(FAST) < second.wait_s


def test_a_higher_priority_goes_first_however_long_it_is():
    urgent, short = Request(0, 30_000, priority=-1), Request(0.01, 100)
    Engine(FAST).serve([urgent, short])
    assert urgent.token_times[0] <= short.token_times[0]


def test_without_ordering_prompts_keep_the_engines_order():
    long, short = Request(0, 30_000), Request(0.01, 100)
    Engine(FAST, levers=(Lever.PAUSES, Lever.SHARING)).serve([long, short])
    assert long.token_times[0] <= short.token_times[0]


@pytest.mark.parametrize("mixes", [False, True])
@pytest.mark.parametrize("prompt_tokens", [300, 1000, 8000])
def test_a_saturated_batch_keeps_its_throughput(prompt_tokens, mixes):
    def seconds(levers):
        (engine := Engine(FAST, levers=levers, mixes=mixes)).serve([Request(0, prompt_tokens, 256) for _ in range(128)])
        return engine.now

    assert seconds(()) / seconds(SCHEDULING) >= 0.9


@pytest.mark.parametrize("cache_tokens", [1 << 30, 21_000])
def test_a_flood_of_short_prompts_starves_no_long_one(cache_tokens):
    """They come faster than they can be served. With the small cache, the long one needs nearly all of it."""
    long, flood = Request(0.5, 20_000), [Request(number / 100, 1000, outputs=5) for number in range(1500)]
    Engine(FAST, cache_tokens=cache_tokens).serve([long, *flood], until=long)
    assert long.wait_s < 8


@pytest.mark.parametrize("seed", range(40))
def test_no_request_starves_and_no_ranks_diverge(seed):
    """The engine checks at each step that ranks with clocks of their own make the same plans and broadcasts."""
    rng = random.Random(seed)
    knobs = with_knobs(max_pause_s=rng.choice([0, 0.02, 0.3, 100]), prefill_share=rng.choice([0.3, 0.5, 0.9, 1]))
    levers = tuple(lever for lever in SCHEDULING if rng.random() < 0.8)
    hardware, (mixes, overlaps) = rng.choice([FAST, SLOW_ATTENTION, SMALL_BOX]), rng.choices([False, True], k=2)
    engine = Engine(hardware, knobs, levers, mixes, overlaps, 3, rng.choice([30_000, 1 << 30]), seed)
    requests, at = [], 0
    for _ in range(60):
        tokens, at = int(30_000 ** rng.uniform(0.3, 1)), at + rng.expovariate(1) * 10 * hardware.decode_s
        requests.append(Request(at, tokens, rng.randint(1, 30), done=rng.choice([0, rng.randrange(tokens)])))
    work = [(request, request.tokens - request.done) for request in requests]
    engine.serve(requests)

    assert all(len(request.token_times) == request.outputs for request in requests)
    assert all(pacer.state == engine.pacers[0].state for pacer in engine.pacers)
    ends = {request.tokens for request in requests}
    for chunks, _ in engine.steps:  # a step that cuts a prompt has a size whose kernels are compiled
        assert sum(new for _, new in chunks) in SIZES or all(done + new in ends for done, new in chunks)
    for index, (request, _) in enumerate(work):  # later ones get three steps for each that it or an earlier one needs
        own_steps = sum(-(-left_tokens // SIZES[-1]) for _, left_tokens in work[: index + 1])
        passed_in = {
            later.token_times[0] for later in requests[index:] if later.token_times[0] < request.token_times[0]
        }
        assert len(passed_in) <= 4 * own_steps


@pytest.mark.parametrize("mixes", [False, True])
@pytest.mark.parametrize("prompt_tokens", [700, 3000, 5000])
def test_a_batch_on_a_host_that_sets_the_pace_takes_hardly_more_steps_than_its_tokens_need(prompt_tokens, mixes):
    engine = Engine(Hardware(0.002, 0.025, 1e-7, 1e-12), mixes=mixes)
    engine.serve([Request(0, prompt_tokens) for _ in range(64)])  # it learns the times
    first = len(engine.steps)
    engine.serve([Request(engine.now, prompt_tokens, 32) for _ in range(32)])
    is_prefill = [bool(chunks) for chunks, decodes in engine.steps[first:] if chunks or decodes]
    least_steps = -(-32 * prompt_tokens // SIZES[0])
    assert sum(is_prefill) <= least_steps + 1 and len(is_prefill) <= 1.3 * least_steps + 32


def test_a_few_prompts_that_come_together_fill_whole_chunks():
    (engine := Engine(FAST)).serve([Request(0, 20_000), *(Request(5, 3000) for _ in range(11))])
    assert [sum(new for _, new in chunks) for chunks, _ in engine.steps if chunks][3:6] == [SIZES[0]] * 3


def test_a_stream_waits_for_one_pause_however_many_short_prompts_come():
    stream = Request(0, 20, outputs=400)
    Engine(FAST, with_knobs(max_pause_s=0.15)).serve([stream, *(Request(0.1 + n / 200, 400) for n in range(400))])
    assert 0.1 < max(later - earlier for earlier, later in itertools.pairwise(stream.token_times)) < 0.18
