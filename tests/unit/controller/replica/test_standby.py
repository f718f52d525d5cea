"""The standby's keeper, with the real tuner and resizer. The workers are modelled."""

import threading
from types import SimpleNamespace

import pytest

from tests.support.resizing_simulation import ResizingSimulation
from tests.support.samples import GIB, MIB
from tidegate.controller.errors import EngineFailure
from tidegate.controller.replica import standby
from tidegate.controller.state.snapshot import Site
from tidegate.workers.spec import Footprint, Stage, StandbyView, WorkerView

FOOTPRINT = Footprint(2 * GIB, 300 * MIB, 200 * MIB, shares_weights=True)


class Workers:
    """A standby gets one stage further with each look. Its canary runs until `canary_ends` is set."""

    def __init__(self):
        self.part, self.calls = None, []
        self.canary_runs, self.canary_ends = threading.Event(), threading.Event()
        self.canary_ends.set()

    def look(self):
        if self.part and not self.part.failure and self.part.stage in (Stage.IMPORTING, Stage.BOOTING):
            self.part = StandbyView(Stage(self.part.stage + 1))
        return self.part

    def start_standby(self, shares_weights):
        self.part, self.shares_weights = StandbyView(), shares_weights

    def boot_standby(self, scratch_tokens, loan_bytes):
        self.part = StandbyView(Stage.BOOTING)

    def standby_canary(self):
        self.canary_runs.set()
        assert self.canary_ends.wait(60)
        self.canary_runs.clear()

    def change_in_standbys_files(self):
        if self.part is None:
            raise EngineFailure("this worker has no standby")
        return ""

    def park_standby(self):
        self.part = StandbyView(Stage.PARKED)

    def end_standby(self):
        self.part = None


class Replica:
    def __init__(self, monkeypatch):
        self.engine, self.workers, self.now = ResizingSimulation(), Workers(), 0
        self.board, self.host_available_bytes = self.engine.board, 64 * GIB
        self.board.post(site=Site(("10.0.0.1",), ""))
        monkeypatch.setattr(standby, "time", SimpleNamespace(monotonic=lambda: self.now, sleep=self._await_orders))
        self.keeper = standby.StandbyKeeper(self.board, self.workers, lambda: True)

    def run(self, until, looks=200):
        for _ in range(looks):
            self.now += 0.5
            self.engine.tick()
            host = {"imports_bytes": GIB, "host_available_bytes": self.host_available_bytes, "footprint": FOOTPRINT}
            view = WorkerView({}, self.board.snapshot.samples(), (), True, standby=self.workers.look(), **host)
            self.keeper.tend({0: view})
            self._await_orders()
            if until():
                return
        raise AssertionError(self.board.snapshot.standby)

    def run_to(self, stage):
        self.run(lambda: (self.workers.part and self.workers.part.stage) is stage)

    def _await_orders(self, seconds=0):
        for thread in threading.enumerate():
            while thread.name == "standby" and thread.is_alive():
                if self.workers.canary_runs.is_set() and not self.workers.canary_ends.is_set():
                    break
                thread.join(0.01)


@pytest.fixture
def replica(monkeypatch):
    return Replica(monkeypatch)


def test_one_that_pressure_ends_during_its_canary_comes_back(replica):
    workers = replica.workers
    workers.canary_ends.clear()
    replica.run(workers.canary_runs.is_set)
    replica.host_available_bytes = 0
    replica.run_to(None)
    workers.canary_ends.set()
    replica.host_available_bytes = 64 * GIB
    replica.run_to(Stage.PARKED)
