"""A rank's backend: it turns the linker's loads and offloads into transfers.

Every rank has an index of its own folder. SGLang has them agree on each hit, and on when each transfer has ended.
"""

import collections
import contextlib
import dataclasses
import itertools
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch
from sglang.srt.mem_cache.unified_cache.unified_cache_linker import UnifiedCacheLinker

from tidegate.adapters.disk.index import Index, Prefill
from tidegate.adapters.disk.orders import Key, Ticket, log
from tidegate.adapters.disk.transfers import Run, Transfers
from tidegate.adapters.sglang.keeping.tree import STATES, WINDOWS, Tree

PAGES, SIDE = 0, 1  # the copier's groups, and the last byte of a key
# What stores may hold of the windows or states, and loads too. Running requests count on up to four fifths of the
# states, and SGLang ends the rank if one of those is missing.
MOST_LOCKED_SHARE = {WINDOWS: 1 / 4, STATES: 1 / 10}


@dataclasses.dataclass(eq=False)
class Store:
    """SGLang keeps its blocks locked until it has a result on every rank."""

    request: Any
    step: int  # the last that may write its blocks
    keys: list[list[Key]]  # by group
    blocks: list[Any]  # by group, on their way to the host
    copied: Any  # an event, or None on a CPU
    locked_of_side: int
    ticket: Ticket | None = None
    result: bool | None = None
    ordered_at: float = dataclasses.field(default_factory=time.monotonic)


class _Load(NamedTuple):
    future: Future[bool]
    prefill: Prefill
    size_bytes: int
    started_at: float


class DiskLinker(UnifiedCacheLinker):  # type: ignore[misc]
    load_mode, prefetch_policy, layer_done_counter = "prefetch", "wait_complete", None

    def __init__(self, scheduler: Any, transfers: Transfers, index: Index, size_of: Callable[[Key], int]) -> None:
        self._scheduler, self._cache, self._tree = scheduler, scheduler.tree_cache, Tree(scheduler)
        self._transfers, self._index, self._size_of = transfers, index, size_of
        self._loads: dict[int, _Load] = {}  # by the ticket's number
        self.stores = collections.deque[Store]()
        self.request: Any = None  # for which SGLang is calling, if that may use the disk
        self.pools = {self._cache.components[slot].pool_name: None for slot in self._cache.window_slots()}
        self._tail_blocks = -(-(self._cache.sliding_window_size or 1) // self._tree.page_tokens)
        self._stored_tail_blocks = self._tail_blocks * (2 if self._cache.window_reprefill_tail_tokens() else 1)

    def prefill_of(self, request: Any) -> Prefill:
        """Its hit counts as used too, or the start of a conversation would be the first to leave the disk."""
        if not hasattr(request, "tidegate_prefill"):
            request.tidegate_prefill = Prefill(is_sound=True)  # no store starts before its steps have come back
            core, node = self._cache.tree_core, request.last_node
            hashes = [] if node is None else [*core.get_prefix_hash_values(node), *core.get_hash_values(node)]
            self._index.use(request.tidegate_prefill, _keys(hashes, PAGES))
        prefill: Prefill = request.tidegate_prefill
        return prefill

    def start_stores(self, first_unfinished_step: float) -> None:
        for store in self.stores:
            is_waiting = store.ticket is None and store.result is None
            if is_waiting and store.step < first_unfinished_step and (store.copied is None or store.copied.query()):
                self._start(store)

    def take_outcomes(self) -> None:
        for outcome in self._transfers.take_outcomes():
            self._index.record(outcome)
            if load := self._loads.pop(outcome.number, None):
                self._index.end(load.prefill)
                load.future.set_result(outcome.fault is None)
                if outcome.fault is None:
                    log(f"loaded {load.size_bytes} bytes in {time.monotonic() - load.started_at:.4f} s")
            for store in self.stores:
                if store.ticket and store.ticket.number == outcome.number:
                    store.result = outcome.fault is None
        self._give_orders()

    def may_start_load(self) -> bool:
        """Every rank must give the same answer, so it goes by the loads that SGLang has not ended yet."""
        return self._may_lock(self._tail_blocks, len(self._cache.linker.prefetches) * self._tail_blocks)

    def let_go(self, stores: Sequence[Store]) -> None:
        """Need their blocks no more. SGLang offers them again with the next prefix that has them."""
        pending = [store for store in stores if store.result is None]
        self._transfers.let_go([store.ticket.number for store in pending if store.ticket])
        for store in pending:
            store.result = False

    def _may_lock(self, side_blocks: int, others: int) -> bool:
        if not (self._tree.side and side_blocks and others):
            return True
        return others + side_blocks <= self._tree.side_blocks * MOST_LOCKED_SHARE[self._tree.side]

    def _give_orders(self) -> None:
        if self._index.has_orders:
            self._transfers.obey(self._index.take_orders())

    def _start(self, store: Store) -> None:
        keys = list(itertools.chain(*store.keys))
        store.ticket = self._index.store(self.prefill_of(store.request), keys)
        if store.ticket is None:
            store.result = all(map(self._index.has, keys))
            return
        wanted, runs = set(store.ticket.keys), []
        for group, (of_group, blocks) in enumerate(zip(store.keys, store.blocks, strict=True)):
            new = {key: block for key, block in zip(of_group, blocks.tolist(), strict=True) if key in wanted}
            runs.append(Run(group, list(new), list(new.values())))
        self._give_orders()  # first, or the removal of an evicted block could delete its new file
        self._transfers.store(store.ticket.number, runs)

    def _blocks(self, group: int, transfer: Any) -> Any:
        size = 1 if group == SIDE and self._tree.side == STATES else self._tree.page_tokens
        return transfer.device_indices[::size] // size

    # What SGLang calls. Its transfers come in the order of the groups.

    def lookup(self, rid: str, transfers: Sequence[Any]) -> list[int]:
        """Return the numbers of pages at which a hit could end."""
        if not self.prefill_of(self.request).may_load:
            return []
        # Some models compute a hit's last window again. SGLang's match knows that, and its load does not.
        most_tokens = self.request.seqlen - self._cache.window_reprefill_tail_tokens(self.request)
        most_pages = max(0, most_tokens - self._tree.lookahead - self.request.prefix_len) // self._tree.page_tokens
        wanted = transfers[PAGES].keys[:most_pages]
        hashes = list(itertools.takewhile(lambda name: self._index.has(_key(name, PAGES)), wanted))
        ends = range(1, len(hashes) + 1)
        if not self._tree.side:
            return list(ends)
        has_side = list(map(self._index.has, _keys(hashes, SIDE)))
        return [end for end in ends if all(has_side[max(0, end - self._tail_blocks) : end])]

    def prefetch(self, transfers: Sequence[Any]) -> Future[bool]:
        runs = [
            Run(group, _keys(transfer.keys, group), self._blocks(group, transfer).tolist())
            for group, transfer in enumerate(transfers)
        ]
        prefill, future = self.prefill_of(self.request), Future[bool]()
        future.set_running_or_notify_cancel()  # SGLang frees the blocks once it is done, which a cancel would make it
        ticket = self._index.load(prefill, [key for run in runs for key in run.keys])
        self._loads[ticket.number] = _Load(future, prefill, sum(map(self._size_of, ticket.keys)), time.monotonic())
        on_gpu = transfers[PAGES].device_indices.is_cuda  # a step in flight may still use blocks that were just freed
        with torch.cuda.stream(self._scheduler.forward_stream) if on_gpu else contextlib.nullcontext():
            self._transfers.load(ticket.number, runs)
        return future

    def offload(self, transfers: Sequence[Any], session_id: str | None = None) -> bool:
        """Every rank must give the same answer. Of a window, only the end of a node is of use to a hit."""
        if self.request is None:
            return False
        locked_of_side = sum(len(transfer.keys) for transfer in transfers[SIDE:])
        if not self._may_lock(locked_of_side, sum(store.locked_of_side for store in self.stores)):
            return False
        keys, blocks, copied = [], [], None
        for group, transfer in enumerate(transfers):
            first = -self._stored_tail_blocks if group == SIDE else 0
            keys.append(_keys(transfer.keys[first:], group))
            blocks.append(self._blocks(group, transfer)[first:].to("cpu", non_blocking=True))
        if transfers[PAGES].device_indices.is_cuda:
            copied = torch.cuda.Event()
            copied.record()
        self.prefill_of(self.request)
        self.stores.append(Store(self.request, self._scheduler.forward_ct, keys, blocks, copied, locked_of_side))
        return True

    def num_completed_offloads(self) -> int:
        return len(list(itertools.takewhile(lambda store: store.result is not None, self.stores)))

    def pop_completed_offload(self) -> bool:
        return bool(self.stores.popleft().result)

    def reset(self) -> None:
        self.let_go(self.stores)
        self.stores.clear()
        self._transfers.let_go(list(self._loads))
        self.take_outcomes()

    def close(self) -> None:
        self.reset()

    # SGLang's other way to load is layer by layer inside a step, where a fault would fail the request.

    def load(self, rid: str, transfers: Sequence[Any]) -> bool:
        return False

    def start_layer_wise_loading(self) -> int:
        return -1

    def finish_layer_wise_loading(self, counter_index: int) -> bool:
        return False

    def cancel_queued_load(self, rid: str) -> bool:
        return False


def _key(page_hash: str, group: int) -> Key:
    return bytes.fromhex(f"{page_hash}{group:08x}")


def _keys(hashes: Sequence[str], group: int) -> list[Key]:
    return [_key(page_hash, group) for page_hash in hashes]
