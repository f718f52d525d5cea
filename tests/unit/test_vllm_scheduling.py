"""What Tidegate lets into one of vLLM's steps. The engine tests run the same code on the real scheduler."""

import dataclasses
from types import SimpleNamespace

from tests.support.samples import KNOBS
from tidegate.adapters.messages import ChunkLimit
from tidegate.adapters.vllm.scheduling import Scheduling

LIMITS = dataclasses.replace(KNOBS, limits=(ChunkLimit(2048, 50_000), ChunkLimit(512, 100_000)))


def step(knobs, *prompts, not_ready=()):
    """The token budget, and the prompts that a scheduler which admits all it may would take."""
    waiting = [SimpleNamespace(request_id=n, num_tokens=n, is_prefill_chunk=False) for n in prompts]

    def schedule():
        for request in waiting:
            if len(scheduler.running) < scheduler.max_num_active_reqs and scheduler._handle_blocked_waiting_request(
                request
            ):
                scheduler.running.append(request)
        return scheduler.max_num_scheduled_tokens, [request.num_tokens for request in scheduler.running]

    scheduler = SimpleNamespace(
        schedule=schedule,
        running=[],
        waiting=waiting,
        max_num_scheduled_tokens=2048,
        max_num_active_reqs=8,
        _handle_blocked_waiting_request=lambda request: request.num_tokens not in not_ready,
    )
    return Scheduling(scheduler, knobs).schedule()


def test_a_first_chunk_is_sized_as_if_the_whole_prompt_were_cached():
    assert step(LIMITS, 90_000) == (512, [90_000])
    assert step(LIMITS, 20_000, 20_001, 20_002) == (2048, [20_000, 20_001])


def test_a_short_prompt_passes_one_that_is_held():
    assert step(dataclasses.replace(LIMITS, hold=True), 131_000, 20) == (2048, [20])


def test_no_request_slips_in_for_one_that_is_not_ready():
    assert step(LIMITS, 20, 90_000, not_ready=[20]) == (2048, [])
