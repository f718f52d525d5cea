import dataclasses

import pytest

from tidegate.controller.config.units import GIB
from tidegate.controller.replica.standby_rule import Host, Order, State, decide
from tidegate.workers.spec import StandbyView

ROOMY = Host("10.0.0.1", cost_bytes=2 * GIB, spare_bytes=50 * GIB)
READY, STARTING, DEAD = StandbyView(is_ready=True), StandbyView(), StandbyView(failure="the engine was killed")


def started_at(state, since, hosts=(ROOMY,), wanted=None, objection=""):
    """Return the state and the second in which it orders a start, or None if it does not within ten minutes."""
    for now in range(since, since + 600):
        state, order = decide(state, now, wanted, objection, hosts, [])
        if order is Order.START:
            return state, now
        assert order is None
    return state, None


def test_it_starts_after_a_calm_spell_and_is_ready_once_all_its_parts_are():
    state, at = started_at(State(), 0)
    assert at == 5
    assert not decide(state, 6, None, "", [ROOMY], [READY, STARTING])[0].is_ready
    assert decide(state, 6, None, "", [ROOMY], [READY, READY]) == (dataclasses.replace(state, is_ready=True), None)


@pytest.mark.parametrize(
    ("host", "wanted", "reason"),
    [
        ({"cache_bytes": 50 * GIB}, None, ""),
        ({"cache_bytes": 49 * GIB}, None, "over 4% of the KV cache"),
        ({"cache_bytes": GIB}, True, ""),
        ({"spare_bytes": GIB}, True, "has less to spare"),
        ({"cost_bytes": None}, True, "is not known"),
    ],
)
def test_every_host_must_have_the_memory_for_it(host, wanted, reason):
    state, at = started_at(State(), 0, [ROOMY, dataclasses.replace(ROOMY, **host)], wanted)
    assert (at is None) == bool(reason) and reason in state.why_none


def test_under_pressure_it_goes_at_once_and_each_return_takes_twice_as_long():
    state, now, waits = State(), 0, []
    for _ in range(3):
        state, at = started_at(state, now)
        waits.append(at - now)
        assert decide(state, at + 1, None, "", [dataclasses.replace(ROOMY, spare_bytes=0)], [READY])[1] is None
        now = at + 2
        state, order = decide(state, now, None, "", [dataclasses.replace(ROOMY, spare_bytes=-1)], [READY])
        assert order is Order.END and "memory has run short on 10.0.0.1" in state.why_none
    assert waits == [5, 10, 20]


@pytest.mark.parametrize("last_seen", [READY, STARTING])
def test_one_that_dies_is_replaced_only_if_it_had_got_ready(last_seen):
    state, _ = decide(started_at(State(), 0)[0], 6, None, "", [ROOMY], [last_seen])
    state, order = decide(state, 7, None, "", [ROOMY], [DEAD])
    assert order is Order.END and DEAD.failure in state.why_none
    assert (started_at(state, 8)[1] is not None) == last_seen.is_ready


def test_an_objection_ends_it_and_starts_none():
    assert decide(State(), 0, False, "it is off", [ROOMY], [READY])[1] is Order.END
    state, at = started_at(State(), 0, objection="it is off")
    assert (at, state.why_none) == (None, "it is off")
