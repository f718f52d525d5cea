"""A rank's side of the kept KV cache, from the boot's first steps to the blocks that it publishes.

A boot that is to adopt leaves the kept memory alone until its end. Meanwhile its cache has only filler behind it.
A full standby also runs on a small scratch, which is on no shelf, and adopts only when it takes over.
"""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any

from tidegate.adapters.keeping import slab_test
from tidegate.adapters.keeping.checksums import has_whole_words
from tidegate.adapters.keeping.index import Index, Listing
from tidegate.adapters.memory.meter import Meter
from tidegate.adapters.memory.settling import settled
from tidegate.adapters.protocol.holding import Shelf
from tidegate.adapters.protocol.keeping import Adoption, CacheLabel, KeptState, StandbyPlan, cache_shelf
from tidegate.adapters.protocol.settings import Settings
from tidegate.adapters.protocol.wire import restore
from tidegate.adapters.resizing.backing import Backing, Side
from tidegate.adapters.resizing.rank_cache import RankCache

SIDE_ENTRY_WORDS = 2
MOST_SIDE_GROWTH = 2  # the size of a side follows from the budget, so the next boot's may be larger


class KeptCache:
    """A boot calls `open`, `test_node`, `choose_addresses`, `choose_layout`, `new_backing` and `new_cache`, in that
    order. The scheduler then calls `find` and `adopt`. Any of them may end in `start_cold` or `give_up`."""

    def __init__(self, settings: Settings, rank: int, meter: Callable[[], Meter], on_news: Callable[[], None]) -> None:
        self._settings, self._rank, self._meter, self._on_news = settings, rank, meter, on_news
        self._shelf: Shelf | None = None
        self._index: Index | None = None
        self.side: Side | None = None
        self._side_index: Index | None = None
        self._cache: RankCache | None = None
        self._waiting: CacheLabel | None = None  # of the memory that is yet to be adopted
        self._label = CacheLabel(settings.keep.fingerprint, "", 0)
        self._is_labelled = self._is_tested = False
        self._why_cold, self._tokens = "", 0
        self._adoption: Adoption | None = None
        self._stands_by = False
        self._mapping_s = self._checking_s = 0.0

    @property
    def label(self) -> CacheLabel:
        return self._label

    @property
    def why_not(self) -> str:
        return self._shelf.problem if self._shelf else self._settings.keep.why_not

    @property
    def state(self) -> KeptState:
        return KeptState(0 if self.why_not else self._tokens, self.why_not, self._adoption)

    @property
    def held_bytes(self) -> int:
        """Return the memory that the agent holds for this rank, and that the rank has not mapped yet."""
        return self._shelf.size_bytes() if self._shelf and self._waiting else 0

    def stand_by(self, plan: StandbyPlan) -> None:
        """Call this before `open`. The cache gets the serving generation's addresses, and none of its memory."""
        self._stands_by = self._is_tested = True
        self._label = plan.label

    def take_over(self) -> None:
        """Map the kept memory, or give it back. The last generation may still write to it, so nothing is read."""
        self._stands_by, self._adoption = False, None
        if self._shelf is None or self.why_not:
            return
        self._shelf.connect()
        label = restore(CacheLabel, self._shelf.label())
        if label == self._label:
            self._waiting, self._is_labelled = label, True
            self._map()
            return
        self._why_cold = "the engine has laid its cache out in another way" if label else "the agent holds no prefixes"
        self._is_tested = False
        self._shelf.clear()

    def open(self, find_problem: Callable[[], str]) -> None:
        """`find_problem` says why this engine's cache cannot be kept. Its memory then goes back before the load."""
        if self.why_not:
            return
        self._shelf = Shelf(self._settings.holder_path, cache_shelf(self._rank), connects=not self._stands_by)
        if problem := find_problem():
            self._shelf.abandon(problem)
        elif self._settings.keep.adopts and (label := self._shelf.label()):
            self._label = self._waiting = restore(CacheLabel, label)
            self._is_labelled = self._is_tested = True

    def test_node(self) -> None:
        if self._shelf is None or self.why_not or self._is_tested:
            return
        self._is_tested = True
        if problem := slab_test.node_problem(self._settings.device, self._shelf, self._meter()):
            self.give_up(f"the self-test of rank {self._rank} has failed: {problem}")

    def choose_addresses(self, wanted_blocks: int, least_blocks: int) -> int:
        """Return the blocks to reserve addresses for. Kept memory fits only into as many as it had."""
        if self._stands_by:
            return self._label.most_blocks
        if self._waiting and self._waiting.most_blocks < least_blocks:
            self.start_cold("the new cache is larger than the kept one could grow")
        most_blocks = self._waiting.most_blocks if self._waiting else wanted_blocks
        self._label = dataclasses.replace(self._label, most_blocks=most_blocks)
        return most_blocks

    def add_side(self, backing: Backing, name: str, blocks: int) -> None:
        """Give a pool beside the cache memory that is kept too, and later an index of its own."""
        if self._label.most_side_blocks < blocks:
            self.start_cold("the new pool of windows or states is larger than the kept one could grow")
        if not (self._waiting or self._stands_by):
            self._label = dataclasses.replace(self._label, most_side_blocks=MOST_SIDE_GROWTH * blocks)
        backing.add_side(name, blocks, self._label.most_side_blocks)

    def choose_layout(self, digest: str) -> None:
        if self._waiting and self._waiting.layout != digest:
            self.start_cold("the engine has laid its cache out in another way")
        self._label = dataclasses.replace(self._label, layout=digest)

    def measured_blocks(self, its_blocks: int) -> int:
        """Correct an engine's own measurement of what fits, which takes the held memory for another process's."""
        if not (self._waiting or self._stands_by):
            self._label = dataclasses.replace(self._label, measured_blocks=its_blocks)
        return self._label.measured_blocks

    def new_backing(self, most_blocks: int) -> Backing:
        return Backing(most_blocks, self._settings.device, None if self.why_not else self._shelf)

    def new_cache(self, backing: Backing, blocks: int, tokens_in: Callable[[int], int], entry_words: int) -> RankCache:
        if not self.why_not and not all(map(has_whole_words, backing.with_side())):
            self.give_up("this cache's blocks are not made of whole words")
        if not self.why_not:
            self._index = Index(backing, entry_words)
        if not self.why_not and backing.side:
            self.side, self._side_index = backing.side, Index(backing.side.backing, SIDE_ENTRY_WORDS)
        adopts = bool(self._waiting) or self._stands_by
        self._cache = RankCache(self._rank, self._meter(), backing, blocks, tokens_in, adopts)
        for index in filter(None, (self._index, self._side_index)):
            index.warm_up()
        return self._cache

    def start_cold(self, reason: str) -> None:
        """Give the kept memory back. This generation's is still kept for the next."""
        if self._shelf and self._waiting:
            self._waiting, self._is_labelled, self._why_cold = None, False, reason
            self._shelf.clear()
            settled(self._meter().read)

    def give_up(self, reason: str) -> None:
        """Keep nothing of this generation."""
        if self.why_not:
            return
        self.start_cold(reason)
        if self._index:
            self._index.withdraw_all_but([])
        if self._shelf:
            self._shelf.abandon(reason)
        self._on_news()

    def find(self) -> Listing | None:
        """Map the kept memory, if this rank has any, and return its blocks."""
        if not (self._waiting and self._index):
            return None
        self._map()
        started = time.monotonic()
        listing = self._index.read()
        self._checking_s = time.monotonic() - started
        return listing

    def find_side(self) -> Listing:
        """Call this after `find`."""
        assert self._side_index is not None
        return self._side_index.read()

    def adopt_side(self, blocks: Sequence[int]) -> None:
        """Call this before `adopt`. All blocks of the side but those become zeros."""
        if self.side and self.side.backing.spans and self._cache and self._cache.unmapped_bytes:
            self.side.backing.zero_all_but(blocks, self.side.blocks)

    def adopt(self, blocks: Sequence[int], sources: Sequence[int], targets: Sequence[int], outcome: Adoption) -> None:
        """Keep the content of those blocks, once the sources are moved to their targets. All others become zeros."""
        if self._cache and self._cache.unmapped_bytes:
            self._cache.adopt(blocks, sources, targets)
        self._waiting = None
        self._adoption = dataclasses.replace(
            outcome, why_cold=self._why_cold, mapping_s=self._mapping_s, checking_s=self._checking_s
        )
        self._tokens = outcome.tokens
        self._on_news()

    def require_memory(self) -> None:
        if self._cache and self._cache.unmapped_bytes:
            raise RuntimeError("the engine is about to serve, and has not mapped the memory of its KV cache")

    def publish(self, blocks: Any, entries: Any, of_side: bool = False) -> None:
        """Add blocks that earlier steps have finished, as `Index.publish` does."""
        import torch

        index = self._side_index if of_side else self._index
        if self._shelf is None or index is None or self.why_not or self._stands_by:
            return
        with contextlib.suppress(torch.OutOfMemoryError):  # they are then computed again after a restart
            index.publish(blocks, entries)
        if not self._is_labelled:
            self._is_labelled = True
            self._shelf.set_label(dataclasses.asdict(self._label))

    def count(self, tokens: int) -> None:
        """Note what a restart would keep."""
        self._tokens = tokens

    def withdraw_all_but(self, blocks: Sequence[int], tokens: int) -> None:
        if self._index:
            self._index.withdraw_all_but(blocks)
        self.withdraw_side()
        self.count(tokens)
        self._on_news()

    def withdraw_side(self) -> None:
        if self._side_index:
            self._side_index.withdraw_all_but([])

    def _map(self) -> None:
        assert self._cache is not None
        started = time.monotonic()
        self._cache.restore()
        self._mapping_s += time.monotonic() - started
