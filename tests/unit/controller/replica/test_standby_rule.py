import dataclasses

import pytest

from tidegate.controller.config.units import GIB
from tidegate.controller.replica.standby_rule import Order, Pool, State, Wishes, decide, loan_bytes
from tidegate.workers.spec import Stage, StandbyView

AUTO = Wishes(None)
HOST = Pool("10.0.0.1", spare_bytes=50 * GIB, imports_bytes=2 * GIB, full_bytes=4 * GIB)
GPU = Pool("a GPU", GIB, 0, 3 * GIB, 4 * GIB, GIB, caches=1, cache_bytes=100 * GIB, can_give_bytes=80 * GIB)
UNIFIED = dataclasses.replace(GPU, imports_bytes=2 * GIB, full_bytes=5 * GIB)


class Node:
    """Its cache gives up what is set aside, and its standby does as it is told, each within a second."""

    def __init__(self, *pools, wishes=AUTO):
        self.pools, self.wishes = list(pools), wishes
        self.state, self.now, self.orders = State(), 0, []
        self.stage, self.failure, self.pressure_bytes, self.shrinks = None, "", 0, True
        self.ran_out = False

    def change(self, **changes):
        self.pools[0] = dataclasses.replace(self.pools[0], **changes)

    def run(self, seconds=60, until=None):
        for _ in range(seconds):
            parts = [StandbyView(self.stage, self.failure, out_of_memory=self.ran_out)] * 2 if self.stage else []
            self.state, order = decide(self.state, self.now, self.wishes, list(map(self._seen, self.pools)), parts)
            self.now += 1
            self.orders += [order] * (order is not None)
            stages = {Order.START: Stage.IMPORTING, Order.BOOT: Stage.BOOTING, Order.PARK: Stage.PARKED}
            if order:
                self.stage, self.failure = stages.get(order), ""
            elif self.stage in (Stage.IMPORTING, Stage.BOOTING):
                self.stage = Stage(self.stage + 1)
            if until and order is until:
                break
        return self

    def _seen(self, pool):
        taken_bytes = {None: 0, Stage.PARKED: pool.full_bytes}.get(self.stage, pool.imports_bytes)
        if self.stage in (Stage.BOOTING, Stage.BOOTED):
            taken_bytes = pool.full_bytes + pool.boot_bytes
        returned_bytes = min(pool.can_give_bytes, self.state.room_bytes * pool.caches) * self.shrinks
        return dataclasses.replace(
            pool,
            spare_bytes=pool.spare_bytes + returned_bytes - taken_bytes - self.pressure_bytes,
            returned_bytes=returned_bytes,
            can_give_bytes=pool.can_give_bytes - returned_bytes,
        )


def test_the_cache_makes_room_for_its_boot_and_then_gets_back_all_that_it_does_not_hold():
    node = Node(GPU, HOST).run(until=Order.START)
    assert node.now == 6 and node.state.room_bytes == 8 * GIB and not node.state.is_ready
    assert node.run().orders == [Order.START, Order.BOOT, Order.PARK]
    assert node.state.is_ready and node.state.room_bytes == 3 * GIB and not node.state.why_not_full


def test_it_does_not_boot_until_running_requests_have_let_the_cache_shrink():
    node = Node(GPU, HOST)
    node.shrinks = False
    assert node.run().orders == [Order.START] and not node.state.is_ready
    node.shrinks = True
    assert node.run().state.stage is Stage.PARKED


@pytest.mark.parametrize(
    ("pool", "changes", "wanted", "stage", "reason"),
    [
        (GPU, {"full_bytes": 4 * GIB}, None, Stage.PARKED, ""),
        (GPU, {"full_bytes": 4 * GIB + 1}, None, Stage.IMPORTED, "over 4% of the KV cache"),
        (GPU, {"full_bytes": 20 * GIB}, True, Stage.PARKED, ""),
        (GPU, {"boot_bytes": 22 * GIB}, None, Stage.IMPORTED, "its boot would need 26.00 GiB"),
        (GPU, {"can_give_bytes": 6 * GIB}, True, Stage.IMPORTED, "need 8.00 GiB on a GPU, which has less to spare"),
        (GPU, {"full_bytes": None}, True, Stage.IMPORTED, "is not known"),
        (HOST, {"spare_bytes": 3 * GIB}, None, Stage.IMPORTED, "has less to spare"),
        (HOST, {"spare_bytes": GIB}, True, None, "has less to spare"),
        (UNIFIED, {}, None, Stage.IMPORTED, "over 4% of the KV cache"),
        (UNIFIED, {}, True, Stage.PARKED, ""),
        (UNIFIED, {"cache_bytes": 49 * GIB}, None, None, "over 4% of the KV cache"),
    ],
)
def test_it_boots_as_far_as_every_pool_allows(pool, changes, wanted, stage, reason):
    state = Node(dataclasses.replace(pool, **changes), HOST, wishes=Wishes(wanted)).run().state
    assert state.stage is stage and state.is_ready == (stage is not None)
    assert reason in (state.why_not_full if stage else state.why_none) and bool(state.why_not_full) == bool(reason)


def test_on_unified_memory_the_processes_that_have_done_their_imports_come_out_of_the_cache():
    assert Node(UNIFIED).run().state.room_bytes == UNIFIED.imports_bytes


def test_one_that_is_measured_to_cost_more_than_was_thought_gives_way_to_one_that_does_its_imports():
    node = Node(GPU, HOST).run(until=Order.PARK)
    node.change(full_bytes=5 * GIB)
    node.run(until=Order.END).change(full_bytes=3 * GIB)
    assert node.run().orders[3:] == [Order.END, Order.START]
    assert node.state.is_ready and "over 4%" in node.state.why_not_full and node.state.room_bytes == 0


def test_under_pressure_it_goes_at_once_and_each_return_takes_twice_as_long():
    node, waits = Node(GPU, HOST), []
    for _ in range(3):
        since = node.now
        waits.append(node.run(until=Order.START).now - since - 1)
        node.run().pressure_bytes = GIB
        assert node.run(10).state.is_ready
        node.pressure_bytes += 1
        assert node.run(1).orders[-1] is Order.END and "memory has run short on a GPU" in node.state.why_none
        assert node.state.room_bytes > 0, "the cache must not grow into memory that is not back yet"
        assert node.run(10).state.room_bytes == 0 and node.stage is None
        node.pressure_bytes = 0
    assert waits == [5, 10, 20]


def test_a_boot_that_runs_the_memory_short_gets_more_room_the_next_time():
    node = Node(GPU, HOST).run(until=Order.BOOT)
    node.pressure_bytes = 3 * GIB
    node.run(until=Order.END).pressure_bytes = 0
    assert node.run(until=Order.BOOT).state.room_bytes == 13 * GIB


def test_a_boot_that_needs_more_than_its_loan_gets_more_until_that_is_too_much():
    node, rooms = Node(GPU, HOST), []
    node.ran_out = True
    for _ in range(3):
        rooms.append(node.run(until=Order.BOOT).state.room_bytes)
        node.failure = "CUDA out of memory"
    assert rooms == [8 * GIB, 13 * GIB, 23 * GIB]
    assert node.run(100).state.stage is Stage.IMPORTED and "its boot would need 43.00 GiB" in node.state.why_not_full


def test_its_boot_may_also_take_what_the_budget_leaves_free_beside_the_steps():
    roomy, tight = (dataclasses.replace(GPU, spare_bytes=size * GIB) for size in (12, 7))
    state = State(room_bytes=8 * GIB)
    assert loan_bytes(state, [roomy, HOST]) == 12 * GIB
    assert loan_bytes(state, [roomy, tight, HOST]) == 8 * GIB
    assert loan_bytes(state, [dataclasses.replace(roomy, spare_bytes=20 * GIB, caches=2)]) == 10 * GIB


@pytest.mark.parametrize(
    ("last_order", "stage"), [(Order.START, None), (Order.BOOT, Stage.IMPORTED), (Order.PARK, Stage.PARKED)]
)
def test_one_that_dies_is_replaced_by_one_that_boots_only_as_far_as_has_worked(last_order, stage):
    node = Node(GPU, HOST).run(until=last_order)
    node.failure = "the engine was killed"
    assert node.run(1).orders[-1] is Order.END and "the engine was killed" in node.state.why_none
    assert node.run().stage is stage


def test_an_objection_ends_it_and_starts_none():
    node = Node(GPU, HOST).run()
    node.wishes = Wishes(False, "it is off")
    assert node.run().orders[3:] == [Order.END] and (node.state.why_none, node.state.room_bytes) == ("it is off", 0)


def test_an_objection_to_a_full_one_leaves_one_that_does_its_imports():
    state = Node(GPU, HOST, wishes=Wishes(None, objection_to_full="it is fixed")).run().state
    assert (state.stage, state.why_not_full, state.room_bytes) == (Stage.IMPORTED, "it is fixed", 0)
