"""Stored profiles, and the check with which a launch takes one."""

import dataclasses
import json
from types import SimpleNamespace

import pytest

from tests.support.samples import GIB, MIB, SAMPLES, board, launch_spec, probed, reading, write_files
from tidegate.adapters.domain.steps import Measurement, ProbeShape, Reach
from tidegate.adapters.protocol.messages import Hello, Loaded
from tidegate.controller.boot.fingerprint import fingerprint
from tidegate.controller.boot.profiling import Profiling
from tidegate.controller.budget.probe_plan import Bounds
from tidegate.controller.state.profiles import KeptProfile, Profiles
from tidegate.workers.spec import VARIABLES_PART, Origin

STORED = KeptProfile(probed(lambda chunk, prefix: chunk * MIB // 4, 8192), None, 8 * GIB)
CHECKED = [ProbeShape(256, 0), ProbeShape(2048, 0), ProbeShape(256, 7920)]
PARTS = {"the image": "a", "the engine's build": "b", "a file of /model": "c", VARIABLES_PART: "d"}


def name_of(parts=PARTS, doubts=(), device="H200", config="one"):
    settings = SimpleNamespace(fingerprint=lambda version: config + version, stated_logits=None)
    spec = launch_spec(origin=Origin(parts, doubts))
    return fingerprint(settings, [spec], Hello(0, 1, "1", ()), {0: Loaded(reading(60), 2048, device=device)})


def test_a_profile_is_for_one_image_build_model_gpu_and_config():
    changed = [name_of(PARTS | {part: "other"}) for part in PARTS if part != VARIABLES_PART]
    assert len({name_of(), *changed, name_of(device="GB10"), name_of(config="two")}) == 6
    assert name_of(PARTS | {VARIABLES_PART: "another shell"}) == name_of()


def test_a_launch_that_cannot_be_known_again_stores_nothing(tmp_path):
    Profiles(tmp_path).keep(name_of(doubts=("the files cannot be compared",)), STORED)
    assert not any(tmp_path.iterdir())


def test_one_launchs_profile_leaves_anothers_alone_and_real_steps_only_raise_it(tmp_path):
    profiles, step = Profiles(tmp_path), Measurement(ProbeShape(2048, 0), GIB, GIB, 0)
    for name in ("first", "second"):
        profiles.keep(name, STORED)
    profiles.raise_by("first", [step])
    profiles.raise_by("first", [dataclasses.replace(step, live_bytes=MIB, reserved_bytes=MIB)])
    assert Profiles(tmp_path).get("first").probed.served == (step,) and Profiles(tmp_path).get("second") == STORED


def test_a_damaged_profile_counts_as_none(tmp_path):
    Profiles(tmp_path).keep("first", STORED)
    (tmp_path / "profiles/first.json").write_text("{")
    assert Profiles(tmp_path, board().events).get("first") is None


@pytest.mark.parametrize(("times_as_much", "is_kept"), [(1, True), (2, False)])
def test_a_stored_profile_is_checked_on_two_shapes_and_measured_anew_if_one_takes_more(times_as_much, is_kept):
    history = []

    def run(choose, unless):
        while shape := choose(history, Reach(8192, 16, 1), 8 * GIB):
            size_bytes = times_as_much * shape.chunk_tokens * MIB // 4
            history.append(Measurement(shape, size_bytes, size_bytes, 0.01))
        return tuple(history)

    profiling = Profiling(SimpleNamespace(run=run), board().events, Bounds(2048, 120), STORED.probed)
    profiling.probe()
    assert (profiling.stored is not None) == is_kept
    assert ([step.shape for step in history] == CHECKED) == is_kept


def test_a_stored_profile_of_version_1_opens_whole(tmp_path):
    """It is as a first boot of vLLM wrote it on a CPU."""
    stored = (SAMPLES / "profile-v1.json").read_text()
    write_files(tmp_path, {"profiles/first.json": stored})
    Profiles(tmp_path).keep("second", Profiles(tmp_path).get("first"))
    assert json.loads((tmp_path / "profiles/second.json").read_text()) == json.loads(stored)
