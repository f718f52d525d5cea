"""The tuning loop and the admin API on their real threads, with an engine that is slow or frozen."""

import contextlib
import errno
import os
import threading

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support.samples import GIB
from tests.support.serve import eventually, run_tidegate
from tests.support.simulation import Simulation
from tidegate.controller.admin import admin_pb2 as pb
from tidegate.controller.admin import admin_pb2_grpc
from tidegate.controller.admin.server import MAX_WAITING, admin_server
from tidegate.controller.config.credentials import Credentials
from tidegate.controller.errors import EngineFailure
from tidegate.controller.state.commands import Commands
from tidegate.controller.tuning import loop
from tidegate.controller.tuning.pins import Pins
from tidegate.controller.tuning.service import TuningService
from tidegate.controller.tuning.settings import TuningSettings
from tidegate.workers.node.network import free_port
from tidegate.workers.spec import Address


class SlowEngine(Simulation):
    """Knobs arrive only once `step_ends` is set."""

    def __init__(self):
        self.step_ends, self.deliveries = threading.Event(), 0
        super().__init__(8192)

    def deliver(self, knobs, timeout_s):
        self.deliveries += 1
        assert self.step_ends.wait(60)
        return super().deliver(knobs, timeout_s)


@contextlib.contextmanager
def tuned(folder=None):
    engine, address = SlowEngine(), Address("127.0.0.1", free_port())
    settings = TuningSettings(2 * GIB, has_indexer=False)
    service = TuningService(settings, engine.board, Pins(folder, engine.board.events), engine.profiles)
    service.open(engine, engine.booted)
    service.start()
    with admin_server(address, Credentials(), engine.board, Commands(), service):
        try:
            yield engine, service, str(address)
        finally:
            engine.step_ends.set()
            service.close()


def test_status_and_health_answer_however_many_changes_wait_on_a_frozen_rank():
    with tuned() as (engine, _, address), grpc.insecure_channel(address) as channel:
        admin = admin_pb2_grpc.AdminStub(channel)
        changes = (pb.SetKnobsRequest(pin=pb.Knobs(empty_cache_tokens=n + 1)) for n in range(MAX_WAITING + 6))
        calls = [admin.SetKnobs.future(change) for change in changes]
        eventually(lambda: sum(call.done() for call in calls) == 6)
        assert {call.code() for call in calls if call.done()} == {grpc.StatusCode.RESOURCE_EXHAUSTED}
        assert admin.GetStatus(pb.GetStatusRequest(), timeout=30).state == pb.STATE_READY
        assert health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=30).status == 1
        assert engine.deliveries <= loop.MAX_DELIVERIES
        engine.step_ends.set()
        assert sum(call.exception(30) is None for call in calls) == MAX_WAITING


def test_a_hold_is_renewed_while_it_waits_for_a_long_step(monkeypatch):
    monkeypatch.setattr(loop, "TICK_S", 0.01)
    with tuned() as (engine, _, _):
        engine.gpu.outside = 3 * GIB
        engine.board.record(engine._views())
        eventually(lambda: engine.renewals > 20)
        assert engine.deliveries == 1 and not engine.governor.knobs.hold
        engine.step_ends.set()
        assert eventually(lambda: engine.governor.knobs.hold)


def test_a_change_that_waits_is_told_when_the_engine_is_gone():
    with tuned() as (_, service, _):
        answer = service.submit({"chunk_tokens": 256}, [])
        service.close()
        with pytest.raises(EngineFailure, match="the pins stand, and the next launch takes them"):
            answer.result(30)


def test_on_a_full_disk_a_pin_is_applied_with_a_warning_and_the_stored_ones_stay(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    Pins(tmp_path).update({"empty_cache_tokens": 0}, [])
    monkeypatch.setattr(os, "fsync", full)
    with tuned(tmp_path) as (engine, _, address):
        engine.step_ends.set()
        done = run_tidegate("set", "chunk_tokens=256", "--admin", address)
    assert done.returncode == 0 and "chunk_tokens=256 (pinned)" in done.stdout and "logits" not in done.stdout
    assert "No space left on device), so this change will not outlast a restart" in done.stderr
    assert engine.governor.knobs.chunk_tokens == 256 and Pins(tmp_path).values == {"empty_cache_tokens": 0}
