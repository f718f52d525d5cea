"""What the budget does for hybrids and images, and with figures that are only estimates."""

import dataclasses

import pytest

from tests.support.samples import GIB, MIB, confirmation, own_gpus, probed, reading
from tidegate.adapters.messages import EngineFigures, Hello, Measurement, Rung, StateCost
from tidegate.controller.budget.agreement import agree, state_blocks
from tidegate.controller.budget.fitting import Wishes
from tidegate.controller.budget.offers import with_probe
from tidegate.controller.budget.refit import late_bytes, refit
from tidegate.controller.config import KvPin
from tidegate.controller.deployment import Deployment
from tidegate.controller.errors import Refusal
from tidegate.controller.events import EventLog
from tidegate.controller.preflight import examine
from tidegate.controller.recovery.precautions import Precautions
from tidegate.controller.sizing import Sizing

FLAT = probed(lambda chunk, prefix: MIB * chunk, 65536, chunk_tokens=16384)
STATES = StateCost(slot_bytes=40 * MIB, slots_per_request=3, request_bytes=0, requests=32, kv_ratio=0.9)


def with_kv(offers, **changes):
    return {rank: dataclasses.replace(o, kv=dataclasses.replace(o.kv, **changes)) for rank, o in offers.items()}


def test_21_the_step_for_an_image_that_cannot_be_split_is_in_the_budget():
    (rank,) = agree(own_gpus(20, probed=FLAT, engine=EngineFigures(whole_tokens=2496)), Wishes(0, None, 65536)).ranks
    assert rank.item("transient").bytes >= 2496 * MIB and "an image of 2,496 tokens" in rank.transient_cause


def test_23_the_chunk_goes_below_a_block_that_the_engine_can_split():
    offers, wishes = own_gpus(4.7, page_tokens=8320, probed=FLAT), Wishes(0, None, 41600, 16384)
    assert agree(with_kv(offers, splits_pages=True), wishes).chunk_tokens == 2048
    with pytest.raises(Refusal, match="short"):
        agree(offers, wishes)


def test_24_the_state_blocks_of_a_budget_are_counted():
    offers = with_kv(own_gpus(231 / 16, page_tokens=1024), block_bytes=64 * MIB, fixed_blocks=4)
    assert state_blocks(offers, agree(offers, Wishes(0)).kv_tokens) == 235
    assert state_blocks(own_gpus(20), 4096) is None


def test_a_hybrids_states_share_what_the_context_leaves_and_are_cut_before_it_is_refused():
    def agreed(spare_gib, **wishes):
        return agree(with_kv(own_gpus(spare_gib), states=STATES), Wishes(0, context_tokens=32768, **wishes))

    roomy, tight = agreed(38), agreed(3)
    assert roomy.ranks[0].item("state_cache").bytes / roomy.ranks[0].kv_bytes == pytest.approx(0.9, abs=0.01)
    assert (tight.state_slots, tight.context_tokens) == (24, 32768) and not roomy.warnings
    assert tight.warnings == ("the state cache has room for 8 running requests, not 32",)
    assert agreed(38, kv=KvPin(bytes=10 * GIB)).state_slots == 9 * GIB // STATES.slot_bytes


@pytest.mark.parametrize("figures", [{"peak_bytes": 5 * GIB}, {"graphs_bytes": 40 * GIB}])
def test_an_engines_estimate_alone_refuses_no_boot(figures):
    budget = agree(own_gpus(5, probed=FLAT, engine=EngineFigures(**figures)), Wishes(0, None, 32768))
    assert budget.context_tokens == 32768 and "of the estimates" in budget.warnings[0]


def test_graphs_that_take_less_than_their_estimate_give_the_chunk_back():
    offers, wishes = own_gpus(6, probed=FLAT, engine=EngineFigures(graphs_bytes=3 * GIB)), Wishes(0, None, 32768)
    agreed = agree(offers, wishes)
    late = late_bytes(offers, {0: confirmation(offers[0], agreed.kv_tokens, GIB)}, on_cpu=False)
    final = refit(offers, wishes, agreed, late)
    assert (agreed.chunk_tokens, final.chunk_tokens, final.kv_tokens) == (768, 2048, agreed.kv_tokens)
    assert sum(item.bytes for item in final.ranks[0].items) + final.ranks[0].kv_bytes == final.ranks[0].total_bytes


@pytest.mark.parametrize(("probe_room_gib", "refused"), [(0.7, False), (100, True)])
def test_a_context_that_fails_only_by_extrapolation_is_shortened_and_that_is_said(
    model_folder, tmp_path, monkeypatch, probe_room_gib, refused
):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    blueprint = examine(str(model_folder))
    deployment = Deployment(blueprint.config, EventLog(print), hellos={0: Hello(0, 1, "1", ())})
    steep = probed(lambda chunk, prefix: 256 * chunk * (chunk + prefix), 65536, reading(probe_room_gib))
    sizing = Sizing(deployment, blueprint, Wishes(0, None, 65536), "", Precautions())
    offers = own_gpus(6, context_tokens=65536, probed=steep)
    if refused:
        with pytest.raises(Refusal, match="max_context_tokens needs"):
            sizing.agree(offers)
        return
    assert sizing.agree(offers).kv_tokens == 65536 and 28_000 < sizing.agreed.context_tokens < 32768
    assert "tokens, not 65,536: the probe could not run a longer one" in deployment.events.all()[-1].message


def test_a_wide_batch_that_is_only_extrapolated_from_a_rehearsal_refuses_nothing():
    offers, wishes = own_gpus(6, probed=dataclasses.replace(FLAT, max_requests=256)), Wishes(0, None, 32768)
    agreed = agree(offers, wishes)
    rehearsed = with_probe(offers, served=(Measurement(Rung(0, 32000, decodes=2), 321 * MIB, 321 * MIB, 0),))
    (rank,) = (final := refit(rehearsed, wishes, agreed, {0: 0})).ranks
    assert final.shape == agreed.shape and rank.item("transient").origin == "extrapolated"


def test_what_the_last_launch_has_learned_refuses_no_boot(model_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    blueprint = examine(str(model_folder))
    deployment = Deployment(blueprint.config, EventLog(print), hellos={0: Hello(0, 1, "1", ())})
    deployment.lessons.keep_steps("same-0", [Measurement(Rung(256, 0), 9 * GIB, 9 * GIB, 0)])
    sizing = Sizing(deployment, blueprint, Wishes(0, None, 32768), "same", Precautions())
    assert sizing.agree(own_gpus(6, probed=FLAT)).chunk_tokens == 2048
    assert "what they took in the last launch" in deployment.events.all()[-1].message
