"""The reporter, before a stand-in for a scheduler."""

import time
from types import SimpleNamespace

import pytest

from tidegate.adapters.activity.reporter import Progress, Reporter, Stage
from tidegate.adapters.activity.symptoms import HEAD_KEPT_S, Tokens
from tidegate.adapters.protocol.activity import RECENT_S, Prefill, Symptoms, TokenCounts
from tidegate.adapters.protocol.messages import decode, encode


class Scheduler:
    def __init__(self):
        self.live = []
        self.reporter = Reporter(self, rank=0)
        self._started_at = time.monotonic()

    def add(self, stage, *progress):
        self.live.append(request := SimpleNamespace(stage=stage, progress=Progress(*progress)))
        return request

    def look(self, after_s):
        return self.reporter.look(self._started_at + after_s)

    def requests(self):
        return [(request, request.stage) for request in self.live]

    def progress_of(self, request):
        return request.progress

    def tokens_of(self, request):
        return getattr(request, "tokens", Tokens((), (), None, False))

    def cache_usage(self):
        return 0.5


def test_the_queue_and_the_prefills_show_with_their_ages_and_rates():
    scheduler = Scheduler()
    long = scheduler.add(Stage.PREFILLING, 1000, 300, 200, 0)
    scheduler.add(Stage.QUEUED, 70, 0, 0, 0)
    scheduler.look(1)
    scheduler.add(Stage.QUEUED, 30, 0, 0, 0)
    long.progress = Progress(1000, 700, 200, 0)
    activity = scheduler.look(5)
    assert (activity.queued_requests, activity.queued_tokens, activity.longest_queued_s) == (2, 100, pytest.approx(4))
    assert activity.prefills == (Prefill(1000, 700, 200, pytest.approx(4)),) and activity.prefill_left_tokens == 300
    assert activity.prefill_tokens_per_s == pytest.approx(100, rel=0.1) and decode(encode(activity)) == activity
    assert (activity.recent_prompt_tokens, activity.recent_cached_tokens) == (1000, 200)
    later = scheduler.look(6 + RECENT_S)
    assert (later.prefill_tokens_per_s, later.recent_prompt_tokens, later.totals) == (0, 0, activity.totals)


def test_each_token_counts_once_though_a_request_is_brief_or_resumed_or_preempted():
    scheduler = Scheduler()
    scheduler.reporter.note_arrival(SimpleNamespace(progress=Progress(10, 10, 8, 3)), output_tokens=0)
    resumed = scheduler.add(Stage.DECODING, 100, 100, 0, 55)
    scheduler.reporter.note_arrival(resumed, output_tokens=50)
    assert scheduler.look(1).totals == TokenCounts(110, 8, 102, 8)
    resumed.stage, resumed.progress = Stage.QUEUED, Progress(100, 0, 0, 55)
    scheduler.look(2)
    scheduler.reporter.note_arrival(resumed, output_tokens=55)
    resumed.progress = Progress(100, 100, 90, 60)
    scheduler.live.clear()
    activity = scheduler.look(3)
    assert (activity.totals, activity.cache_usage) == (TokenCounts(110, 8, 102, 13), 0)


def test_a_long_run_and_an_empty_answer_count_once_and_a_short_run_or_a_cut_answer_does_not():
    scheduler = Scheduler()
    for output_ids, has_stopped in (([5] + [0] * 128, False), ([0] * 127, True), ([1], True), ([9], False)):
        scheduler.add(Stage.DECODING, 4, 4, 0, len(output_ids)).tokens = Tokens((), output_ids, None, has_stopped)
        scheduler.reporter.note_arrival(scheduler.live[-1], output_tokens=0)
    assert scheduler.look(1).symptoms == Symptoms(repeating_answers=1)
    scheduler.live[0].progress = Progress(4, 4, 0, 500)
    scheduler.live.clear()
    assert scheduler.look(2).symptoms == scheduler.look(3).symptoms == Symptoms(1, empty_answers=1)


def test_a_prompt_is_expected_to_hit_only_soon_after_one_with_its_beginning_and_its_salt():
    scheduler, head = Scheduler(), list(range(1024))
    for after_s, ids, salt, cached_tokens, expected in (
        (1, [*head, 1], None, 0, (0, 0)),
        (2, [*head, 2], None, 1024, (1, 1)),
        (3, [*head, 3], None, 0, (2, 1)),
        (4, [*head, 3], "another", 0, (2, 1)),
        (5, [7, *head], None, 0, (2, 1)),
        (5 + HEAD_KEPT_S, [*head, 4], None, 0, (2, 1)),
    ):
        scheduler.add(Stage.PREFILLING, len(ids), len(ids), cached_tokens, 0).tokens = Tokens(ids, (), salt, False)
        assert scheduler.look(after_s).symptoms == Symptoms(0, 0, *expected)
