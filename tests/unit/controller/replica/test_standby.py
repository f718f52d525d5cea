"""The standby's keeper, with the real tuner and resizer. The workers are modelled."""

import dataclasses
import threading
from types import SimpleNamespace

import pytest

from tests.support.resizing_simulation import ResizingSimulation
from tests.support.samples import GIB, MIB
from tidegate.adapters.protocol.weights import REFUSAL
from tidegate.controller.errors import EngineFailure, Interrupted, Refusal
from tidegate.controller.replica import standby
from tidegate.controller.state.checkpoint import WeightFailures
from tidegate.controller.state.snapshot import Site
from tidegate.workers.spec import Footprint, Stage, StandbyView, WorkerView

FOOTPRINT = Footprint(2 * GIB, 300 * MIB, 200 * MIB, shares_weights=True)


class Workers:
    """A standby gets one stage further with each look. Its canary runs until `canary_ends` is set."""

    def __init__(self):
        self.part, self.calls, self.change = None, [], ""
        self.is_frozen = False
        self.canary_runs, self.canary_ends = threading.Event(), threading.Event()
        self.canary_ends.set()

    @property
    def standby_stage(self):
        return self.part.stage if self.part and not self.part.failure else None

    def look(self):
        if not self.is_frozen and self.standby_stage in (Stage.IMPORTING, Stage.BOOTING):
            self.part = dataclasses.replace(self.part, stage=Stage(self.part.stage + 1))
        return self.part

    def start_standby(self, shares_weights):
        self.part, self.shares_weights = StandbyView(), shares_weights

    def replace_standby(self, specs):
        self.part = StandbyView(has_new_config=True)
        return "".join(specs)  # the workers' objection

    def boot_standby(self, scratch_tokens, loan_bytes):
        self.part = StandbyView(Stage.BOOTING)

    def standby_canary(self):
        self.canary_runs.set()
        assert self.canary_ends.wait(60)
        self.canary_runs.clear()

    def change_in_standbys_files(self):
        if self.part is None:
            raise EngineFailure("this worker has no standby")
        return self.change

    def park_standby(self):
        self.calls.append("park_standby")
        self.part = StandbyView(Stage.PARKED)

    def standby_views(self):
        return [self.look()]

    def end_engine(self):
        self.calls.append("end_engine")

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


def booting(replica):
    """Run until the keeper has seen it boot, and keep it there."""
    replica.run_to(Stage.BOOTING)
    replica.workers.is_frozen = True
    replica.run(lambda: replica.keeper.is_full)
    replica.workers.is_frozen = False


def test_after_a_crash_one_that_still_boots_is_seen_through_its_checks(replica):
    booting(replica)
    replica.keeper.await_parked(lambda: None)
    assert replica.workers.calls == ["end_engine", "park_standby"]


def test_one_that_has_parked_is_not_waited_for(replica):
    replica.run_to(Stage.PARKED)
    replica.keeper.await_parked(lambda: None)
    assert replica.workers.calls == ["park_standby"]


def test_the_wait_ends_if_it_fails_its_checks(replica):
    booting(replica)
    replica.workers.change = "the model has changed"
    with pytest.raises(EngineFailure, match="the model has changed"):
        replica.keeper.await_parked(lambda: None)


def test_the_operator_can_end_the_wait(replica):
    def stop():
        raise Interrupted

    booting(replica)
    replica.workers.is_frozen = True
    with pytest.raises(Interrupted):
        replica.keeper.await_parked(stop)


@pytest.mark.parametrize("out_of_memory", [False, True])
def test_its_refusal_of_the_weights_is_told_once_unless_its_loan_was_too_small(replica, out_of_memory):
    booting(replica)
    replica.workers.part = StandbyView(Stage.BOOTING, f"{REFUSAL}: a was 1", out_of_memory=out_of_memory)
    replica.run_to(None)
    assert bool(replica.keeper.take_refusal()) != out_of_memory and not replica.keeper.take_refusal()


def test_with_the_weights_in_doubt_it_does_the_imports_of_a_launch_that_loads_them(replica):
    history = dataclasses.replace(replica.board.snapshot.history, weights=WeightFailures(doubt="a rank has refused"))
    replica.board.post(history=history)
    replica.run(lambda: replica.board.snapshot.standby.is_ready)
    assert replica.workers.part.stage is Stage.IMPORTED and not replica.workers.shares_weights


def replaced(replica, preflight=list, why_not_full=""):
    """Return the stage of a new config's processes, once the keeper waits for them no more."""
    replica.run(lambda: replica.board.snapshot.standby.is_ready)
    replica.keeper.replace(preflight, why_not_full)
    assert replica.keeper.is_replacing and not replica.keeper.is_full
    replica.run(lambda: not replica.keeper.is_replacing)
    return replica.workers.part and replica.workers.part.stage


def test_a_new_config_with_the_same_ranks_boots_and_passes_its_own_checks(replica):
    assert replaced(replica) is Stage.PARKED and replica.keeper.is_full
    assert replica.workers.calls == ["park_standby"] * 2


@pytest.mark.parametrize("objection", [{"why_not_full": "another budget"}, {"preflight": lambda: ["other flags"]}])
def test_a_new_config_with_other_ranks_only_does_its_imports(replica, objection):
    assert replaced(replica, **objection) is Stage.IMPORTED and not replica.keeper.is_full


def test_the_old_configs_standby_never_stands_in_for_a_new_config_that_does_not_start(replica):
    def refuse():
        raise Refusal("a node is not fit")

    assert replaced(replica, refuse) is None and not replica.keeper.is_full


def test_no_other_standby_follows_a_new_config_that_has_failed_its_checks(replica):
    replica.run_to(Stage.PARKED)
    replica.workers.change = "the model has changed"
    assert replaced(replica) is None and not replica.keeper.is_full
    with pytest.raises(AssertionError):
        replica.run(lambda: replica.workers.part, looks=100)


def test_a_new_controller_ends_the_standby_of_an_apply_that_it_knows_nothing_of(replica):
    replica.workers.part = StandbyView(Stage.PARKED, has_new_config=True)
    replica.run(lambda: True)
    assert replica.workers.part is None and not replica.keeper.is_full
    replica.run_to(Stage.PARKED)
