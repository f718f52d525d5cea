"""The real watcher on a clock of its own, with the workers' views as test data."""

import dataclasses
from types import SimpleNamespace

from tests.support.samples import KNOBS, board, hello
from tidegate.adapters.protocol.messages import Counts, Sample
from tidegate.controller.cluster.group import Poll
from tidegate.controller.replica import watch
from tidegate.controller.state.checkpoint import History
from tidegate.controller.state.snapshot import Engine, Site
from tidegate.workers.spec import Layout, WorkerView

NODES = ("192.0.2.1", "192.0.2.2")


def view(rank, reading, headroom_bytes=0, knobs=KNOBS, cache=None, **more):
    """Of a worker with that one rank."""
    sample = Sample(reading, 0, 0, headroom_bytes, 0, knobs, 0, Counts(), cache=cache)
    return WorkerView({}, {rank: (sample, 0)}, (), True, steps={rank: ()}, **more)


class Watched:
    def __init__(self, monkeypatch):
        self.now, self._views, layout = 0, [], Layout(tp=2, nodes=2)
        monkeypatch.setattr(watch, "time", SimpleNamespace(monotonic=lambda: self.now))
        self.board = board(layout)
        engine = Engine({rank: hello(rank) for rank in (0, 1)})
        self.board.post(history=History("cuda", 1), site=Site(NODES, ""), engine=engine)
        group = SimpleNamespace(layout=layout, check=self._check, describe_silent=lambda *_: {})
        self._watcher = watch.Watcher(
            self.board, group, lambda: watch.Timeouts(120, 3600), lambda: True, lambda views: None
        )

    def look(self, views):
        """Let a second pass, in which every rank runs a step."""
        self.now += 1
        self._views = [self._after_a_step(view) for view in views]
        return self._watcher.look()

    def _after_a_step(self, view):
        samples = {rank: (dataclasses.replace(sample, pulse=self.now), 0) for rank, (sample, _) in view.samples.items()}
        return dataclasses.replace(view, samples=samples)

    def _check(self, record, wait_s):
        record(self._views)
        return Poll(dict(enumerate(self._views)), {})
