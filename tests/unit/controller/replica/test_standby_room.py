"""The standby's rule together with the tuner and a real resizer. The GPU and the standby are modelled."""

import pytest

from tests.support.resizing_simulation import ResizingSimulation
from tests.support.samples import GIB, MIB
from tests.support.simulation import TOKEN_BYTES
from tidegate.controller.replica import standby_pools, standby_rule
from tidegate.controller.replica.standby_rule import Order, Wishes
from tidegate.controller.state.snapshot import Room, Site
from tidegate.workers.spec import Footprint, Stage, StandbyView, WorkerView

COST_BYTES, BOOT_BYTES = 500 * MIB, 1000 * MIB
FOOTPRINT = Footprint(2 * GIB, 300 * MIB, 200 * MIB)


class Replica:
    def __init__(self):
        self.engine = ResizingSimulation()
        self.engine.board.post(site=Site(("10.0.0.1",), ""))
        self.full_tokens = self.engine.kv_tokens
        self.state, self.stage, self.now = standby_rule.State(), None, 0
        self.neighbour_bytes, self.sizes = 0, []

    def run(self, seconds):
        engine = self.engine
        for _ in range(2 * seconds):
            booted = {Stage.BOOTING: BOOT_BYTES, Stage.BOOTED: BOOT_BYTES, Stage.PARKED: COST_BYTES}
            engine.gpu.outside = self.neighbour_bytes + booted.get(self.stage, 0)
            engine.tick()
            assert not engine.knobs.hold
            self.sizes.append(engine.kv_tokens)
            self._decide()
        return self

    def _decide(self):
        snapshot, self.now = self.engine.board.snapshot, self.now + 0.5
        parts = [StandbyView(self.stage)] if self.stage else []
        host = {"imports_bytes": GIB, "host_available_bytes": 64 * GIB, "footprint": FOOTPRINT}
        pools = standby_pools.pools_of(snapshot, {0: WorkerView({}, snapshot.samples(), (), True, **host)})
        self.state, order = standby_rule.decide(self.state, self.now, Wishes(True), pools, parts)
        self.engine.board.post(room=Room(self.state.room_bytes, is_in_use=bool(parts)))
        if order:
            self.stage = {Order.START: Stage.IMPORTING, Order.BOOT: Stage.BOOTING, Order.PARK: Stage.PARKED}.get(order)
        elif self.stage in (Stage.IMPORTING, Stage.BOOTING):
            self.stage = Stage(self.stage + 1)

    @property
    def given_up_bytes(self):
        return (self.full_tokens - self.engine.kv_tokens) * TOKEN_BYTES


def test_the_cache_ends_up_smaller_by_what_the_standby_holds_and_the_tuner_sees_no_pressure():
    replica = Replica().run(30)
    assert replica.stage is Stage.PARKED and COST_BYTES <= replica.given_up_bytes < COST_BYTES + 16 * MIB
    assert (replica.full_tokens - min(replica.sizes)) * TOKEN_BYTES > BOOT_BYTES
    assert all("set aside for the standby" in event for event in replica.engine.events() if "kv_tokens" in event)
    (budget,) = replica.engine.board.snapshot.shown_budget.ranks
    assert budget.item("standby").bytes == COST_BYTES
    assert sum(item.bytes for item in budget.items) + budget.kv_bytes == budget.total_bytes


def test_a_neighbour_gets_the_standbys_memory_before_any_of_the_caches():
    replica = Replica().run(30)
    parked_tokens, replica.sizes = replica.engine.kv_tokens, []
    replica.neighbour_bytes = COST_BYTES - 150 * MIB
    assert replica.run(30).stage is None and min(replica.sizes) >= parked_tokens
    assert "memory has run short" in replica.state.why_none
    replica.neighbour_bytes = 0
    assert replica.run(60).stage is Stage.PARKED and replica.engine.kv_tokens == parked_tokens


@pytest.mark.parametrize(("share", "is_larger"), [(0, False), (0.05, False), (0.3, True)])
def test_a_restart_sizes_the_cache_anew_once_a_neighbour_of_the_boot_has_left(share, is_larger):
    replica = Replica().run(30)
    replica.neighbour_bytes = -round(share * replica.full_tokens * TOKEN_BYTES)
    assert replica.run(2).stage is Stage.PARKED
    assert standby_pools.would_get_larger_cache(replica.engine.board.snapshot) == is_larger
