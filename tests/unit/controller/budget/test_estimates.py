"""What the budget does for hybrids and images, and with figures that are only estimates."""

import dataclasses

import pytest

from tests.support.samples import GIB, MIB, own_gpus, probed
from tidegate.adapters.domain.cache import EngineFigures, StateCost
from tidegate.controller.budget.agreement import agree, state_blocks
from tidegate.controller.budget.fitting import BudgetRequest
from tidegate.controller.config.values import KvPin
from tidegate.controller.errors import Refusal

FLAT = probed(lambda chunk, prefix: MIB * chunk, 65536, chunk_tokens=16384)
STATES = StateCost(slot_bytes=40 * MIB, slots_per_request=3, request_bytes=0, requests=32, kv_ratio=0.9)


def with_kv(offers, **changes):
    return {rank: dataclasses.replace(o, kv=dataclasses.replace(o.kv, **changes)) for rank, o in offers.items()}


def test_the_step_for_an_image_that_cannot_be_split_is_in_the_budget():
    (rank,) = agree(
        own_gpus(20, probed=FLAT, engine=EngineFigures(whole_tokens=2496)), BudgetRequest(0, None, 65536)
    ).ranks
    assert rank.item("transient").bytes >= 2496 * MIB and "an image of 2,496 tokens" in rank.transient_cause


def test_the_chunk_goes_below_a_block_that_the_engine_can_split():
    offers, request = own_gpus(4.7, page_tokens=8320, probed=FLAT), BudgetRequest(0, None, 41600, 16384)
    assert agree(with_kv(offers, splits_pages=True), request).chunk_tokens == 2048
    with pytest.raises(Refusal, match="short"):
        agree(offers, request)


def test_the_state_blocks_of_a_budget_are_counted():
    offers = with_kv(own_gpus(231 / 16, page_tokens=1024), block_bytes=64 * MIB, fixed_blocks=4)
    assert state_blocks(offers, agree(offers, BudgetRequest(0)).kv_tokens) == 235
    assert state_blocks(own_gpus(20), 4096) is None


def test_a_hybrids_states_share_what_the_context_leaves_and_are_cut_before_it_is_refused():
    def agreed(spare_gib, **request):
        return agree(with_kv(own_gpus(spare_gib), states=STATES), BudgetRequest(0, context_tokens=32768, **request))

    roomy, tight = agreed(38), agreed(3)
    assert roomy.ranks[0].item("state_cache").bytes / roomy.ranks[0].kv_bytes == pytest.approx(0.9, abs=0.01)
    assert (tight.state_slots, tight.context_tokens) == (24, 32768) and not roomy.warnings
    assert tight.warnings == ("the state cache is enough for 8 running requests, not 32",)
    assert agreed(38, kv=KvPin(bytes=10 * GIB)).state_slots == 9 * GIB // STATES.slot_bytes


@pytest.mark.parametrize("figures", [{"peak_bytes": 5 * GIB}, {"graphs_bytes": 40 * GIB}])
def test_an_engines_estimate_alone_refuses_no_boot(figures):
    budget = agree(own_gpus(5, probed=FLAT, engine=EngineFigures(**figures)), BudgetRequest(0, None, 32768))
    assert budget.context_tokens == 32768 and "of the estimates" in budget.warnings[0]
