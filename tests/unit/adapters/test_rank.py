"""Real ranks, in threads, on a real worker's server."""

import tempfile
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.serve import eventually
from tidegate.adapters.domain.steps import ProbeShape, Reach
from tidegate.adapters.patching.stack import LAUNCHER_VARIABLE, Stack
from tidegate.adapters.protocol.messages import Capabilities, NextStep, Proceed
from tidegate.adapters.protocol.settings import Settings
from tidegate.adapters.rank import Rank
from tidegate.workers.runtimes.rank_server import RankServer


class Pool:
    pass


@pytest.mark.parametrize(
    ("fault", "during"), [("set-up", "the probe's set-up"), ("run", "the probe of a chunk of 256")]
)
def test_a_probe_that_raises_is_reported_with_its_rank_and_leaves_nothing_allocated(fault, during, monkeypatch):
    monkeypatch.setenv(LAUNCHER_VARIABLE, "1")
    held, alive = [], weakref.WeakSet()

    def set_up():
        held.append(Pool())
        alive.add(held[0])
        if fault == "set-up":
            raise MemoryError("no room")
        return lambda shape: 1 / 0

    def boot():
        rank = Rank(Stack(Settings("sglang", "cpu", f"{folder}/link", (), None, 10)), 3, print)
        rank.hello((), {}, {})
        rank.probe(set_up, held.clear, Reach(1024, 1, 1), 1)

    with tempfile.TemporaryDirectory(dir="/tmp") as folder, ThreadPoolExecutor() as pool:
        server, booting = RankServer(Path(folder, "link"), range(3, 4)), pool.submit(boot)
        for answer in (
            [Capabilities()] if fault == "set-up" else [Capabilities(), Proceed(), NextStep(ProbeShape(256, 0))]
        ):
            server.await_questions(10)
            server.answer(answer)
        assert isinstance(booting.exception(10), MemoryError | ZeroDivisionError)
        failure = eventually(lambda: server.view(False).troubles)[0].failure
        server.close()
    assert failure.rank == 3 and failure.cause.startswith(during) and "Error" in failure.cause
    assert not alive
