"""One boot's budget, with what earlier launches have left."""

import dataclasses

import pytest

from tests.support.samples import GIB, MIB, board, own_gpus, probed, reading
from tidegate.adapters.domain.steps import Measurement, ProbeShape
from tidegate.controller.boot.settings import Carryover
from tidegate.controller.boot.sizing import Sizing
from tidegate.controller.budget import plans, reports
from tidegate.controller.budget.fitting import BudgetRequest
from tidegate.controller.budget.precautions import Precautions
from tidegate.controller.config.resolved import examine
from tidegate.controller.config.source import Source
from tidegate.controller.config.values import KvPin
from tidegate.controller.errors import Refusal
from tidegate.controller.processes.wiring import boot_settings


class Booting:
    def __init__(self, model_folder):
        self.settings, self.board = boot_settings(examine(Source(str(model_folder))), "cuda"), board()

    def sizing(self, request, carryover=None):
        report = reports.Report(reports.now(), "chat", "sglang", "1", "m", 0, "", request, ())
        return Sizing(self.settings, carryover or Carryover(), self.board, request, report)

    def warnings(self):
        return [event.message for event in self.board.events.all() if event.kind == "warning"]


@pytest.fixture
def boot(model_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    return Booting(model_folder)


@pytest.mark.parametrize(("pinned_gib", "kept_gib"), [(1, 2), (8, 8), (50, 2)])
def test_a_launch_sizes_the_kv_cache_for_a_pinned_floor_if_it_can(boot, pinned_gib, kept_gib):
    (sizing := boot.sizing(BudgetRequest(2 * GIB), Carryover(pins={"floor_bytes": pinned_gib * GIB}))).agree(
        own_gpus(20)
    )
    assert boot.board.snapshot.budget.ranks[0].kv_bytes == (20 - kept_gib) * GIB
    assert sizing.request.floor_bytes == kept_gib * GIB and bool(boot.warnings()) == (pinned_gib == 50)


def test_a_boot_that_dies_after_the_agreement_leaves_one_report_to_plan_from(boot):
    sizing = boot.sizing(BudgetRequest(2 * GIB))
    sizing.agree(own_gpus(20, provisional=True))
    agreed = sizing.agree(own_gpus(19))
    (path,) = boot.settings.state_folder.iterdir()
    report = reports.load(path)
    assert report.outcome is None and plans.plan(report, report.request).kv_tokens == agreed.kv_tokens


@pytest.mark.parametrize(("probe_room_gib", "is_extrapolated"), [(0.7, True), (100, False)])
def test_a_stated_context_that_does_not_fit_is_refused_whether_or_not_the_probe_got_that_far(
    boot, probe_room_gib, is_extrapolated
):
    steep = probed(lambda chunk, prefix: 256 * chunk * (chunk + prefix), 65536, reading(probe_room_gib))
    sizing, offers = boot.sizing(BudgetRequest(0, None, 65536)), own_gpus(6, context_tokens=65536, probed=steep)
    with pytest.raises(Refusal, match="max_context_tokens needs") as refusal:
        sizing.agree(offers)
    assert ("is extrapolated" in str(refusal.value)) == is_extrapolated


@pytest.mark.parametrize("added_bytes", [0, 2 * GIB])
def test_a_pin_that_is_too_small_for_a_stated_context_is_refused_as_the_cause_in_a_boot_and_a_plan(boot, added_bytes):
    steep = probed(lambda chunk, prefix: 256 * chunk * (chunk + prefix), 65536, reading(0.7))
    request, cause = BudgetRequest(0, KvPin(bytes=3 * GIB), 65536), "memory.kv holds only 49,152 tokens"
    with pytest.raises(Refusal, match=cause):
        boot.sizing(request, Carryover(precautions=Precautions(added_margin_bytes=added_bytes))).agree(
            own_gpus(6, context_tokens=65536, probed=steep)
        )
    with pytest.raises(Refusal, match=cause):
        plans.plan(reports.load(boot.settings.state_folder), request)


def test_what_the_last_launch_has_learned_refuses_no_boot(boot):
    huge = Measurement(ProbeShape(256, 0), 9 * GIB, 9 * GIB, 0)
    offers = own_gpus(6, probed=dataclasses.replace(probed(lambda chunk, prefix: MIB * chunk, 32768), served=(huge,)))
    assert boot.sizing(BudgetRequest(0, None, 32768)).agree(offers).chunk_tokens == 2048
    assert "what they took in the last launch" in boot.warnings()[-1]


@pytest.mark.parametrize(("added_gib", "chunk_tokens"), [(1, 2048), (3, 1024), (48, 1024)])
def test_an_added_margin_comes_out_of_the_cache_then_the_chunk_and_refuses_no_boot(boot, added_gib, chunk_tokens):
    carryover = Carryover(precautions=Precautions(added_margin_bytes=added_gib * GIB))
    offers = own_gpus(6, probed=probed(lambda chunk, prefix: MIB * chunk, 32768))
    boot.sizing(BudgetRequest(0, None, 32768), carryover).agree(offers)
    assert (boot.board.snapshot.budget.chunk_tokens, boot.board.snapshot.budget.context_tokens) == (chunk_tokens, 32768)
