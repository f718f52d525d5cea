"""The knobs of an engine that has sized its own cache."""

import pytest

from tests.support.samples import GIB, board
from tidegate.adapters.domain.readings import Reading
from tidegate.adapters.protocol.levers import GUARDING
from tidegate.adapters.protocol.messages import Capabilities, Confirmation
from tidegate.controller.config.hand_tuning import HandTuning
from tidegate.controller.errors import NotReady, Refusal
from tidegate.controller.state.checkpoint import Booted
from tidegate.controller.state.profiles import Profiles
from tidegate.controller.tuning.pins import Pins
from tidegate.controller.tuning.rule import RankMemory, Readings
from tidegate.controller.tuning.service import TuningService
from tidegate.controller.tuning.settings import TuningSettings


def control(without=(), expandable=False, **settings):
    capabilities = Capabilities(
        "guard", tuple(lever for lever in GUARDING if lever not in without), False, floor_bytes=2 * GIB
    )
    confirmed = {
        0: Confirmation(Reading("cuda", "gpu", 80 * GIB, 10 * GIB, GIB, GIB), 100_000, 65536, 8192, 16, expandable)
    }
    booted = Booted({}, {}, confirmed, None, None, 65536, None, "", capabilities=capabilities)
    return TuningService(TuningSettings(GIB, **settings), board(), Pins(), Profiles()).open(Idle, booted).control


class Idle:
    generation = 1


def under(control, headroom_bytes):
    control.tick(Readings({0: RankMemory(headroom_bytes, headroom_bytes + 2 * GIB, 0)}), 0, 0)
    return control.knobs


def test_it_runs_at_the_engines_own_chunk_and_releases_after_long_ones():
    knobs = under(control(), 2 * GIB)
    assert (knobs.chunk_tokens, knobs.empty_cache_tokens, knobs.empty_cache_slack_bytes) == (8192, 8192, 4 * GIB)


def test_expandable_segments_need_no_release():
    knobs = control(expandable=True).knobs
    assert (knobs.empty_cache_tokens, knobs.empty_cache_slack_bytes) == (0, 0)


@pytest.mark.parametrize(
    ("without", "chunk_tokens", "held"), [((), 256, True), (["holds"], 256, False), (["holds", "chunks"], 8192, False)]
)
def test_under_the_floor_it_uses_the_levers_that_it_has(without, chunk_tokens, held):
    knobs = under(control(without), -1)
    assert (knobs.chunk_tokens, knobs.hold, knobs.empty_cache_tokens) == (chunk_tokens, held, 256)


def test_a_knob_without_its_lever_is_refused():
    with pytest.raises(Refusal, match="fixed at launch"):
        control(["holds", "chunks"]).pin({"chunk_tokens": 512}, [])
    with pytest.raises(NotReady, match="no hook"):
        control(["holds", "chunks", "knobs"]).pin({"empty_cache_tokens": 512}, [])


def test_hand_tuning_keeps_the_pins_that_have_a_hook_and_does_not_stop_the_boot():
    pins = {"empty_cache_tokens": 100, "logits_budget_bytes": GIB}
    knobs = control(hand_tuning=HandTuning(pins, dict.fromkeys(pins, "VARIABLE")))
    assert knobs.pins == {"empty_cache_tokens": 100} and "logits_budget_bytes" in knobs.notes()[-1]
