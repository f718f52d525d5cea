"""A worker whose ranks are threads, for more ranks than any machine here has. Its rank server and links are real."""

import socket
import threading
import time
from pathlib import Path
from types import SimpleNamespace

from tidegate.adapters.protocol.link import Link
from tidegate.adapters.protocol.messages import Counts, Hello, Sample, decode, encode
from tidegate.adapters.rank import SAMPLE_INTERVAL_S
from tidegate.workers.agent.worker import Worker
from tidegate.workers.runtimes.lease import HoldLease
from tidegate.workers.runtimes.rank_server import RankServer


class SimulatedWorker(Worker):
    def call(self, method, *arguments):
        """It is its own actor."""
        return getattr(self, method)(*arguments)

    def simulate(self, folder, index, workers, offers):
        """Each rank says hello and offers, over and over. From the first knobs on it sends samples too."""
        server, self._offers = (
            RankServer(path := Path(folder, f"server-{index}"), range(min(offers), max(offers) + 1)),
            offers,
        )
        self._links, self._knobs = {rank: Link(str(path), 600) for rank in offers}, None
        self._broadcast = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)  # in place of the engine's own
        self._broadcast.bind(f"{folder}/knobs-{index}")

        def deliver(knobs, timeout_s):
            for other in range(workers):
                self._broadcast.sendto(encode(knobs), f"{folder}/knobs-{other}")

        self._launch = SimpleNamespace(
            spec=SimpleNamespace(generation=1),
            rank_server=server,
            lease=HoldLease(deliver),
            deliver=deliver,
            view=lambda: server.view(False),
        )
        for target, arguments in [(self._take_knobs, ()), (self._sample, ()), *((self._boot, (r,)) for r in offers)]:
            threading.Thread(target=target, args=arguments, daemon=True).start()

    def _boot(self, rank):
        while True:
            self._links[rank].ask(Hello(rank, 0, "simulated", ()))
            self._links[rank].ask(self._offers[rank])

    def _take_knobs(self):
        while True:
            self._knobs = decode(self._broadcast.recv(1 << 16))
            self._report()

    def _sample(self):
        while True:
            time.sleep(SAMPLE_INTERVAL_S)
            self._report()

    def _report(self):
        for rank, link in self._links.items() if self._knobs else ():
            reading = self._offers[rank].reading
            headroom_bytes = reading.available_bytes - self._knobs.floor_bytes  # with none, the tuner would hold
            link.send(Sample(reading, 0, 0, headroom_bytes, 0, self._knobs, 0, Counts()))
