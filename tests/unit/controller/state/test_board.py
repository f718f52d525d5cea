"""What readers of the board get to see."""

import dataclasses

from tests.support.simulation import Simulation
from tidegate.controller.admin import views
from tidegate.workers.spec import WorkerView


def test_reports_of_an_old_generation_are_ignored_and_a_snapshot_never_changes():
    sim = Simulation(8192)
    before, stale = sim.board.snapshot, dataclasses.replace(sim.sample, headroom_bytes=-1)
    sim.board.record([WorkerView({}, {0: (stale, 0)}, (), True, sim.generation - 1)])
    assert sim.board.snapshot.samples()[0][0] == sim.sample
    sim.board.withdraw("restarting", "a rank has ended")
    sim.tick()
    assert (sim.board.snapshot.samples(), sim.board.snapshot.tuning) == ({}, None)
    assert before.state == "ready" and before.tuning and before.samples()


def test_status_says_compiling_until_it_is_over():
    board = Simulation(8192).board
    for ranks, is_shown in (((0,), True), ((), False)):
        board.record([WorkerView({}, {}, (), True, 1, {0: ()}, compiling=ranks)])
        assert ("compiling kernels on rank 0" in views.status(board.snapshot).detail) == is_shown
