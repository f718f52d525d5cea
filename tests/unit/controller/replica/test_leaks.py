"""An engine that leaks until prefills are held, on two modelled hosts with unified memory."""

import dataclasses

import pytest

from tests.support.samples import GIB, KNOBS, MIB
from tests.support.watching import Watched, view
from tests.unit.controller.replica.test_supervisor import OK, SERVING, play
from tidegate.adapters.domain.cache import CacheState
from tidegate.adapters.domain.readings import Reading
from tidegate.controller.replica.actions import Leaking
from tidegate.workers.spec import GpuReading

SPARE_BYTES, RETURNABLE_BYTES = 2 * GIB, 4 * GIB
ENOUGH_BYTES = SPARE_BYTES + RETURNABLE_BYTES + 64 * MIB  # for a hold


def host(rank, heap=0, tensors=0, driver=0, neighbour=0, floor=0, limited=False, is_held=False, **more):
    """Return a worker's view after those have each taken so much. The KV cache shrinks before prefills are held."""
    taken_bytes = tensors + floor + (0 if limited else heap + driver + neighbour)
    returned_bytes = min(RETURNABLE_BYTES, max(0, taken_bytes - SPARE_BYTES))
    headroom_bytes = SPARE_BYTES + returned_bytes - taken_bytes
    allocated_bytes = 100 * GIB + tensors - returned_bytes
    available_bytes = KNOBS.floor_bytes + SPARE_BYTES + returned_bytes - heap - tensors - driver - neighbour
    limit_bytes = 100 * GIB + SPARE_BYTES + KNOBS.floor_bytes if limited else None
    available_bytes += 20 * GIB if limited else 0
    held = (allocated_bytes, allocated_bytes)
    reading = Reading("host", f"host:{rank}", 128 * GIB, available_bytes, *held, limit_bytes, free_bytes=0)
    knobs = dataclasses.replace(KNOBS, floor_bytes=KNOBS.floor_bytes + floor, hold=is_held or headroom_bytes < 0)
    gpus = {rank: GpuReading(2400, 3003, 90, process_bytes=allocated_bytes + GIB + driver)}
    cache = CacheState(1, 1, returned_bytes=returned_bytes)
    return view(rank, reading, headroom_bytes, knobs, cache, **{"host_bytes": 5 * GIB + heap, "gpus": gpus} | more)


def restart_after(monkeypatch, second_host, first_host=lambda taken_bytes: {}):
    """After a quiet minute, 64 MiB are taken each second until prefills are held. Return the restart, if any."""
    watched = Watched(monkeypatch)
    for second in range(900):
        taken_bytes = min(ENOUGH_BYTES, max(0, second - 60) * 64 * MIB)
        outcome = watched.look([host(0, **first_host(taken_bytes)), host(1, **second_host(taken_bytes))])
        if isinstance(outcome, Leaking):
            return second - 60 - ENOUGH_BYTES // (64 * MIB), outcome.description
    assert any(sample.knobs.hold for sample, _ in watched.board.snapshot.samples().values())
    return None


@pytest.mark.parametrize("place", ["heap", "tensors", "driver"])
def test_a_leak_that_holds_prefills_for_a_minute_is_named_with_its_node(monkeypatch, place):
    held_s, description = restart_after(monkeypatch, lambda taken: {place: taken})
    assert held_s == 60 and "leaked 6.06 GiB beside rank 1 (192.0.2.2)" in description


def test_a_leak_is_found_beside_the_drift_of_other_processes_and_under_a_limit_whatever_they_take(monkeypatch):
    assert restart_after(monkeypatch, lambda taken: {"heap": taken, "neighbour": taken // 2})
    assert restart_after(monkeypatch, lambda taken: {"tensors": taken, "neighbour": taken, "limited": True})


@pytest.mark.parametrize(
    "second_host",
    [
        lambda taken: {"neighbour": taken},
        lambda taken: {"neighbour": taken, "heap": taken // 4},
        lambda taken: {"floor": taken, "heap": taken // 4},
        lambda taken: {"floor": taken, "tensors": taken // 4, "limited": True},
        lambda taken: {"heap": taken, "compiling": (1,)},
        lambda taken: {"heap": taken, "host_bytes": None},
        lambda taken: {"heap": taken // 8, "is_held": True},
    ],
    ids=["a neighbour", "mostly a neighbour", "the floor", "the floor of a limit", "a compiler", "unknown", "a pin"],
)
def test_no_other_hold_causes_a_restart(monkeypatch, second_host):
    assert restart_after(monkeypatch, second_host) is None


def test_growth_on_a_host_that_has_room_is_not_blamed_for_a_neighbour_on_another(monkeypatch):
    assert restart_after(monkeypatch, lambda taken: {"neighbour": taken}, lambda taken: {"heap": taken // 2}) is None


def test_a_leaking_engine_is_drained_and_launched_again_with_no_failure_for_a_request_to_be_blamed_for():
    actions, state = play(OK, OK, Leaking("it has leaked"), OK, OK, history=SERVING)
    assert actions == "Announce Watch Drain Prepare Launch"
    assert (state.history.restarts["leak"], state.history.incidents) == (1, ())
