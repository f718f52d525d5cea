"""Real ranks, in threads, on a real worker's hub."""

import dataclasses
import tempfile
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.samples import KNOBS
from tests.support.serve import eventually
from tidegate.adapters.messages import Proceed, Reach, Rung
from tidegate.adapters.rank import Rank
from tidegate.adapters.settings import Settings
from tidegate.adapters.stack import LAUNCHER_VARIABLE, Stack
from tidegate.workers.hub import Hub
from tidegate.workers.lease import HoldLease


class Pool:
    pass


@pytest.mark.parametrize(
    ("fault", "during"), [("set-up", "the probe's set-up"), ("run", "the probe of a chunk of 256")]
)
def test_5_a_probe_that_raises_is_reported_with_its_rank_and_leaves_nothing_allocated(fault, during, monkeypatch):
    monkeypatch.setenv(LAUNCHER_VARIABLE, "1")
    held, alive = [], weakref.WeakSet()

    def set_up():
        held.append(Pool())
        alive.add(held[0])
        if fault == "set-up":
            raise MemoryError("no room")
        return lambda rung: 1 / 0

    def boot():
        rank = Rank(Stack(Settings("sglang", "cpu", f"{folder}/link", (), None, 10)), 3, print)
        rank.hello((), {})
        rank.probe(set_up, held.clear, Reach(1024, 1, 1), 1)

    with tempfile.TemporaryDirectory(dir="/tmp") as folder, ThreadPoolExecutor() as pool:
        hub, booting = Hub(Path(folder, "link"), range(3, 4)), pool.submit(boot)
        for answer in [Proceed()] if fault == "set-up" else [Proceed(), Proceed(), Rung(256, 0)]:
            hub.await_questions(10)
            hub.answer(answer)
        assert isinstance(booting.exception(10), MemoryError | ZeroDivisionError)
        failure = eventually(lambda: hub.view(False).troubles)[0].failure
        hub.close()
    assert failure.rank == 3 and failure.cause.startswith(during) and "Error" in failure.cause
    assert not alive


def test_a_hold_ends_by_itself_unless_the_controller_renews_or_replaces_it():
    delivered, held = [], dataclasses.replace(KNOBS, hold=True)
    replaced, forgotten = (HoldLease(delivered.append, lease_s=0.2) for _ in range(2))
    replaced.note(dataclasses.replace(held, version=10))
    replaced.note(dataclasses.replace(KNOBS, version=12))
    forgotten.note(held)
    assert eventually(lambda: delivered) == [dataclasses.replace(KNOBS, version=KNOBS.version + 1)]
