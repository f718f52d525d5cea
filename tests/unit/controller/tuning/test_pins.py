import shutil
from pathlib import Path

import pytest

from tests.support.samples import SAMPLES
from tests.support.simulation import Simulation
from tidegate.controller.errors import Refusal
from tidegate.controller.tuning.knobs import SCHEDULING_RANGES, parse_assignments, repin
from tidegate.controller.tuning.pins import Pins, load

STORED = SAMPLES / "pins-v1.json"


def test_pins_of_version_1_open_whole():
    assert load(STORED) == {"chunk_tokens": 1024, "empty_cache_tokens": 0, "floor_bytes": 3 << 30}
    assert load(SAMPLES / "pins-v1-release-0.2.json") == {"kv_tokens": 131072, "logits_budget_bytes": 256 << 20}


def test_the_scheduling_knobs_take_fractions_and_keep_them_for_the_next_launch(tmp_path):
    first = Simulation(pins=Pins(tmp_path))
    first.pin(*parse_assignments(["max_pause_s=0.25", "prefill_share=1"]))
    assert "max_pause_s auto -> 0.25" in first.events()[-1]
    second = Simulation(pins=Pins(tmp_path))
    assert (second.governor.knobs.max_pause_s, second.governor.knobs.prefill_share) == (0.25, 1)
    second.pin(*parse_assignments(["max_pause_s=auto"]))
    assert second.governor.knobs.max_pause_s == 0


@pytest.mark.parametrize("pin", [{"max_pause_s": 0}, {"prefill_share": 1.5}, {"prefill_share": float("nan")}])
def test_a_scheduling_knob_outside_its_range_is_refused(pin):
    with pytest.raises(Refusal, match="is refused; allowed"):
        repin({}, pin, [], SCHEDULING_RANGES)


def test_pins_reach_the_next_launch_until_they_are_set_to_auto(tmp_path):
    Simulation(pins=Pins(tmp_path)).pin({"chunk_tokens": 512, "empty_cache_tokens": 0}, [])
    second = Simulation(pins=Pins(tmp_path))
    assert second.governor.knobs.chunk_tokens == 512
    assert second.events() == ["still pinned: chunk_tokens=512, empty_cache_tokens=0"]
    second.pin({}, ["chunk_tokens"])
    assert Pins(tmp_path).values == {"empty_cache_tokens": 0}


def test_a_pin_that_a_launch_does_not_allow_is_kept_and_not_applied(tmp_path):
    Pins(tmp_path).update({"chunk_tokens": 4096}, [])
    sim = Simulation(pins=Pins(tmp_path))
    assert sim.governor.knobs.chunk_tokens == 2048 and "chunk_tokens=4096 is kept" in sim.control.notes()[0]
    sim.pin({"empty_cache_tokens": 1}, [])
    assert Pins(tmp_path).values == {"chunk_tokens": 4096, "empty_cache_tokens": 1}


def test_a_refused_change_is_not_stored(tmp_path):
    with pytest.raises(Refusal):
        Simulation(pins=Pins(tmp_path)).pin({"chunk_tokens": 7, "empty_cache_tokens": 1}, [])
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "version 1, not 2"),
        ("1024", '"1k"', "to numbers"),
        ("}\n}", "", "move it away"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_and_left_alone(tmp_path, old, new, message):
    path = Path(shutil.copy(STORED, tmp_path / "pins.json"))
    path.write_text(damaged := path.read_text().replace(old, new))
    with pytest.raises(Refusal, match=message):
        Pins(tmp_path)
    assert path.read_text() == damaged
