import dataclasses

import pytest

from tests.support.samples import KNOBS
from tidegate.adapters.protocol.activity import TokenCounts
from tidegate.adapters.protocol.messages import Activity, Counts, Sample
from tidegate.controller.replica import progress

CONTEXT_TOKENS, TIMEOUT_S = 100_000, 120


def stalled_after_s(requests=300, steps=lambda now: now // 5, output=lambda _: 0, prefill=lambda _: 0, **excuses):
    """Each function gives a total at that second. Return None if two hours pass."""
    watch, knobs = progress.Watch(), dataclasses.replace(KNOBS, hold=excuses.get("hold", False))
    for now in range(7200):
        activity = Activity(0, queued_requests=requests, totals=TokenCounts(output_tokens=output(now)))
        sample = Sample(None, 0, 0, 0, 0, knobs, 0, Counts(prefill_tokens=prefill(now)), steps=steps(now))
        idle_group = dataclasses.replace(sample, counts=Counts(prefill_tokens=10**9), steps=10**9)
        watch = progress.judge(
            watch, now, [activity], [sample, idle_group], CONTEXT_TOKENS, TIMEOUT_S, "compiling" in excuses
        )
        if isinstance(watch, str):
            assert f"none of its {requests} requests" in watch
            return now
    return None


def test_hundreds_wait_and_a_step_ends_every_five_seconds_but_no_request_advances():
    assert TIMEOUT_S < stalled_after_s() < TIMEOUT_S + 15


def test_a_prefill_that_is_preempted_and_begun_again_for_ever_is_a_stall_once_it_has_cost_two_contexts():
    assert stalled_after_s(prefill=lambda now: 200 * now) == pytest.approx(1000 + TIMEOUT_S, abs=15)


@pytest.mark.parametrize(
    "case",
    [
        {"output": lambda now: now // 100},
        {"requests": 0},
        {"hold": True},
        {"compiling": True},
        {"steps": lambda now: min(now, 3) + (now > 3600)},
        {"prefill": lambda now: 100 * now, "output": lambda now: now // 1000},
    ],
    ids=["slow", "idle", "held", "compiling", "paused for an hour", "a whole context is computed again"],
)
def test_what_is_no_stall(case):
    assert stalled_after_s(**case) is None
