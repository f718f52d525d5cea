"""What the property scripts of the kept cache share: the agent's real holder, and the report of a run."""

import itertools
import json
import random
import tempfile
import traceback

from tidegate.adapters.protocol.keeping import Keep, cache_shelf
from tidegate.adapters.protocol.settings import Settings
from tidegate.workers.agent.holder import Holder


class SeededRun:
    """A subclass has `generation()`, and the `events` that must come up in a run."""

    def __init__(self, seed):
        self.random, self.holder, self.names = random.Random(seed), Holder(), map(str, itertools.count())
        self.weights, self._seen = 0, set()

    def count(self, event, happened=True):
        if happened:
            self._seen.add(event)

    def next_settings(self, engine, ranks=2):
        """Decide as the controller does whether the next generation adopts, and have the holder listen for it."""
        adopts = all(self.holder.label(cache_shelf(rank)) for rank in range(ranks))
        if not adopts:
            self.holder.clear()
        path = f"{self.folder}/{next(self.names)}"
        settings = Settings(engine, "cpu", path, (), None, 10, keep=Keep("", "fingerprint", adopts))
        self.holder.listen(settings.holder_path)
        return settings

    def report(self, case, generations):
        """Run so many generations, and print a JSON line with the problems."""
        with tempfile.TemporaryDirectory() as self.folder:
            try:
                for _ in range(generations):
                    self.generation()
                problems = [f"no {event} came up" for event in self.events - self._seen]
            except Exception:
                problems = [traceback.format_exc(limit=-4)]
            self.holder.clear()
        print(json.dumps({"case": case, "problems": problems}), flush=True)
