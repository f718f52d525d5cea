"""What is kept of earlier boots and real steps."""

import json
import time

import pytest

from tests.support.samples import GIB, SAMPLES
from tidegate.adapters.domain.steps import Measurement, ProbeShape
from tidegate.controller.budget.precautions import Precautions
from tidegate.controller.state.events import EventLog
from tidegate.controller.state.lessons import QUIET_S, Lessons

STORED = SAMPLES / "lessons-v1.json"


def test_stored_lessons_of_version_1_open_whole_and_count_only_for_their_settings(tmp_path):
    (tmp_path / "lessons.json").write_bytes(STORED.read_bytes())
    lessons, too_large = Lessons(tmp_path), Measurement(ProbeShape(2048, 262144), 3 * GIB, 3 * GIB, 0)
    assert lessons.precautions("b") == Precautions(2048, 220, (too_large,), GIB // 2, 5 * GIB)
    assert lessons.precautions("a") == Precautions()
    lessons.keep("a", Precautions(512))
    saved = json.loads((tmp_path / "lessons.json").read_text())
    assert saved.items() >= (json.loads(STORED.read_text()) | {"version": 2}).items()
    assert [Lessons(tmp_path).precautions(key).max_chunk_tokens for key in "ab"] == [512, 2048]


@pytest.mark.parametrize(
    ("text", "problem"), [("cut {", "Expecting value"), ('{"version": 3}', "version: Input should be 1 or 2")]
)
def test_lessons_that_cannot_be_read_or_saved_stop_nothing(tmp_path, text, problem):
    (tmp_path / "lessons.json").write_text(text)
    (tmp_path / "lessons.json.part").mkdir()
    lessons = Lessons(tmp_path, events := EventLog(print))
    for tokens in (1024, 512):
        lessons.keep("a", Precautions(tokens))
    unread, unsaved = (event.message for event in events.all())
    assert problem in unread and "is not saved" in unsaved and lessons.precautions("a").max_chunk_tokens == 512


class Calendar:
    days = 1000.0

    def __call__(self):
        return self.days * QUIET_S


def test_smaller_sizes_end_after_a_day_and_last_longer_each_time_that_they_are_needed_again(tmp_path):
    calendar, smaller = Calendar(), Precautions(2048, 64)

    def after(days):
        calendar.days += days
        return Lessons(tmp_path, clock=calendar).precautions("a")

    Lessons(tmp_path, clock=calendar).keep("a", smaller)
    assert [after(0.9), after(9.1)] == [smaller, Precautions()]
    Lessons(tmp_path, clock=calendar).keep("a", smaller)
    assert [after(19), after(2)] == [smaller, Precautions()]

    Lessons(tmp_path, clock=calendar).keep("a", Precautions())  # a boot has served without them
    Lessons(tmp_path, clock=calendar).keep("a", smaller)
    assert after(1.1) == Precautions()


def test_an_added_margin_halves_with_each_day_on_which_the_deployment_was_stopped(tmp_path):
    calendar, margins = Calendar(), []
    Lessons(tmp_path, clock=calendar).keep("a", Precautions(added_margin_bytes=GIB))
    for days in (0.5, 1, 1, 30):
        calendar.days += days
        margins.append(Lessons(tmp_path, clock=calendar).precautions("a").added_margin_bytes)
    assert margins == [GIB, GIB // 2, GIB // 4, 0]


def test_lessons_of_version_1_end_by_the_age_of_their_file(tmp_path):
    (tmp_path / "lessons.json").write_bytes(STORED.read_bytes())
    assert Lessons(tmp_path, clock=lambda: time.time() + 30 * QUIET_S).precautions("b") == Precautions()


def test_stored_lessons_of_version_2_open_whole(tmp_path):
    (tmp_path / "lessons.json").write_bytes((SAMPLES / "lessons-v2.json").read_bytes())
    too_large = Measurement(ProbeShape(2048, 262144), 3 * GIB, 3 * GIB, 0)
    lessons = Lessons(tmp_path, clock=lambda: 1_798_850_000)
    assert lessons.precautions("a") == Precautions(2048, 64, (too_large,), GIB // 2, 5 * GIB)
