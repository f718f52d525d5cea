import shutil
from pathlib import Path

import pytest

from tests.support.samples import GIB, own_gpus
from tests.support.simulation import Simulation
from tidegate.adapters.messages import Hello
from tidegate.controller.budget.fitting import Wishes
from tidegate.controller.deployment import Deployment
from tidegate.controller.errors import Refusal
from tidegate.controller.events import EventLog
from tidegate.controller.pins import Pins, load
from tidegate.controller.preflight import examine
from tidegate.controller.recovery.precautions import Precautions
from tidegate.controller.sizing import Sizing

STORED = Path(__file__).parent / "stored/pins-v1.json"


def test_pins_of_version_1_open_whole():
    assert load(STORED) == {"chunk_tokens": 1024, "empty_cache_tokens": 0, "floor_bytes": 3 << 30}


def test_pins_reach_the_next_launch_until_they_are_set_to_auto(tmp_path):
    Simulation(pins=Pins(tmp_path)).steering.pin({"chunk_tokens": 512, "empty_cache_tokens": 0}, [])
    second = Simulation(pins=Pins(tmp_path))
    assert second.governor.knobs.chunk_tokens == 512
    assert second.events() == ["still pinned: chunk_tokens=512, empty_cache_tokens=0"]
    second.steering.pin({}, ["chunk_tokens"])
    assert Pins(tmp_path).values == {"empty_cache_tokens": 0}


def test_a_pin_that_a_launch_does_not_allow_is_kept_and_not_applied(tmp_path):
    Pins(tmp_path).update({"chunk_tokens": 4096}, [])
    sim = Simulation(pins=Pins(tmp_path))
    assert sim.governor.knobs.chunk_tokens == 2048 and "chunk_tokens=4096 is kept" in sim.steering.notes()[0]
    sim.steering.pin({"empty_cache_tokens": 1}, [])
    assert Pins(tmp_path).values == {"chunk_tokens": 4096, "empty_cache_tokens": 1}


def test_a_refused_change_is_not_stored(tmp_path):
    with pytest.raises(Refusal):
        Simulation(pins=Pins(tmp_path)).steering.pin({"chunk_tokens": 7, "empty_cache_tokens": 1}, [])
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "version 1, not 2"),
        ("1024", '"1k"', "whole numbers"),
        ("}\n}", "", "move it away"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_and_left_alone(tmp_path, old, new, message):
    path = Path(shutil.copy(STORED, tmp_path / "pins.json"))
    path.write_text(damaged := path.read_text().replace(old, new))
    with pytest.raises(Refusal, match=message):
        Pins(tmp_path)
    assert path.read_text() == damaged


@pytest.mark.parametrize(("pinned_gib", "kept_gib"), [(1, 2), (8, 8), (50, 2)])
def test_a_launch_sizes_the_kv_cache_for_a_pinned_floor_if_it_can(
    model_folder, tmp_path, monkeypatch, pinned_gib, kept_gib
):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    blueprint = examine(str(model_folder))
    deployment = Deployment(blueprint.config, EventLog(print), hellos={0: Hello(0, 1, "1", ())})
    deployment.pins.update({"floor_bytes": pinned_gib * GIB}, [])
    (sizing := Sizing(deployment, blueprint, Wishes(2 * GIB), "", Precautions())).agree(own_gpus(20))
    assert deployment.budget.ranks[0].kv_bytes == (20 - kept_gib) * GIB
    assert sizing.floor_bytes(deployment.budget) == kept_gib * GIB
    assert any(event.kind == "warning" for event in deployment.events.all()) == (pinned_gib == 50)
