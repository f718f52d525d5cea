"""What is kept of earlier boots and real steps."""

import dataclasses
import json

import pytest

from tests.support.samples import GIB, SAMPLES
from tidegate.adapters.protocol.messages import Measurement, ProbeShape
from tidegate.controller.budget.precautions import Precautions
from tidegate.controller.state.events import EventLog
from tidegate.controller.state.lessons import Lessons

STORED = SAMPLES / "lessons-v1.json"


def test_stored_lessons_of_version_1_open_whole_and_count_only_for_their_settings(tmp_path):
    (tmp_path / "lessons.json").write_bytes(STORED.read_bytes())
    lessons = Lessons(tmp_path)
    assert lessons.steps("a")[0] == Measurement(ProbeShape(2048, 65536), GIB, GIB, 0)
    assert (lessons.precautions("b").max_requests, lessons.precautions("a")) == (220, Precautions())
    assert lessons.steps("b") == ()
    lessons.keep_precautions("b", dataclasses.replace(lessons.precautions("b")))
    assert json.loads((tmp_path / "lessons.json").read_text()) == json.loads(STORED.read_text())


@pytest.mark.parametrize(
    ("text", "said"), [("cut {", "Expecting value"), ('{"version": 2}', "version: Input should be 1")]
)
def test_lessons_that_cannot_be_read_or_saved_stop_nothing(tmp_path, text, said):
    (tmp_path / "lessons.json").write_text(text)
    (tmp_path / "lessons.json.part").mkdir()
    lessons = Lessons(tmp_path, events := EventLog(print))
    for _ in range(2):
        lessons.keep_precautions("a", Precautions(512))
    unread, unsaved = (event.message for event in events.all())
    assert said in unread and "is not saved" in unsaved and lessons.precautions("a").max_chunk_tokens == 512
