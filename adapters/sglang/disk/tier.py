"""Open the disk, link it to the prefix cache, and tell it of all that the linker does not see.

It is linked once the engine has booted. SGLang's flag for a linker would make some models' caches larger.
"""

import contextlib
import functools
import hashlib
import time
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from tidegate.adapters.disk import block_file
from tidegate.adapters.disk.copier import Copier, Group
from tidegate.adapters.disk.folder import Folder
from tidegate.adapters.disk.index import Index
from tidegate.adapters.disk.orders import Key, log
from tidegate.adapters.disk.transfers import Transfers
from tidegate.adapters.patching.hooks import AdapterError, Hooks
from tidegate.adapters.patching.sources import Sources
from tidegate.adapters.rank import Rank
from tidegate.adapters.sglang import builds, targets
from tidegate.adapters.sglang.disk.hashes import page_hashes
from tidegate.adapters.sglang.keeping import limits
from tidegate.adapters.sglang.keeping.tree import Tree
from tidegate.adapters.sglang.pages import Pages

if TYPE_CHECKING:
    from tidegate.adapters.sglang.disk.linker import DiskLinker

LEAST_PAGE_TOKENS = 16  # each page is a file
PATIENCE_S = 2  # for the store of a request that has ended, while others could use its blocks
YIELD_S = 0.001  # a scheduler with no step to run would spin, and keep the GIL from the transfers' threads


def require_support(problem: str) -> None:
    if problem:
        raise AdapterError(f"prefix_cache.disk: {problem}; take the key out")


def launch_problem(rank: Rank) -> str:
    if misfit := Sources.of("sglang").first_problem(targets.DISK):
        return f"it needs the external linker of SGLang 1.0.1: {misfit}"
    return limits.launch_problem(rank)


def prepare(rank: Rank, scheduler: Any) -> "DiskTier":
    """Touch no file yet. Raises if the disk cannot be trusted with this engine."""
    assert rank.settings.disk is not None
    require_support(rank.why_fixed and f"the cache cannot be resized: {rank.why_fixed}")
    require_support("" if rank.cache else "the cache cannot be resized")
    assert rank.cache is not None
    backing = rank.cache.backing
    require_support(rank.why_not_reusable or limits.tree_problem(scheduler.tree_cache, backing.side))
    require_support(limits.unproven(scheduler.tp_worker.model_runner, on_disk=True))
    if scheduler.page_size < LEAST_PAGE_TOKENS:
        require_support(f"it needs a --page-size of {LEAST_PAGE_TOKENS} or more, not {scheduler.page_size}")
    groups = [Group(pool.block_rows) for pool in backing.with_side()]
    layout = [[rows.shape[1] for rows in group.pages] for group in groups]
    described = (limits.kernels_of(scheduler.tp_worker.model_runner), layout)
    folder = Folder(rank.settings.disk, rank.number, hashlib.sha256(repr(described).encode()).hexdigest()[:8])
    return DiskTier(scheduler, folder, Copier(groups))


class DiskTier:
    """All that changes the prefix cache here goes by state that every rank has alike.

    It does nothing until it is open. A standby's files are the serving generation's until it takes over.
    """

    _index: Index
    _linker: "DiskLinker"

    def __init__(self, scheduler: Any, folder: Folder, copier: Copier) -> None:
        self._scheduler, self._cache = scheduler, scheduler.tree_cache
        self._tree, self._pages = Tree(scheduler), Pages(scheduler, lambda: None)
        self._transfers = Transfers(folder, copier)
        self._file_bytes = dict(enumerate(map(block_file.size_bytes, copier.block_bytes)))
        self._is_open, self._is_on, self._has_met_nan = False, True, False
        self._without_room: list[Any] = []  # waiting requests that have not been looked up yet
        self.paused = self._transfers.paused

    def install(self) -> None:
        """Call this before the check for NaN is set, whose remedy must come first."""
        hooks: Hooks = {
            targets.PAGE_HASHES: page_hashes,
            targets.START_LOAD: self._start_load,
            targets.CACHE_REQUEST: self._cache_request,
            targets.RESET_TREE: self._reset,
            targets.NEXT_BATCH: self._next_batch,
            targets.DISPATCH: self._dispatch,
        }
        for target, around in hooks.items():
            target.wrap(functools.partial(self._if_open, around))

    def open(self) -> None:
        """Call this on every rank, with no request running. It stays closed if a rank cannot use its drive."""
        from tidegate.adapters.sglang.disk.linker import DiskLinker  # it imports SGLang

        listing = self._transfers.open()
        if problem := next(filter(None, builds.on_all_ranks(self._scheduler, listing.problem)), ""):
            log(f"it is off until the next restart: {problem}")
            return
        self._index = Index([listing], self._size_of, log)
        log(f"{len(self._index):,} blocks are there, in {self._index.used_bytes >> 20:,} MiB")
        self._linker = DiskLinker(self._scheduler, self._transfers, self._index, self._size_of)
        self._is_open = True
        builds.set_argument(self._scheduler.server_args, unified_cache_external_linker_config={})
        self._cache.tree_core.backfill_missing_hash_values()
        self._cache.init_cache_linker(self._linker)
        self._cache.linker_attachment = SimpleNamespace(update=lambda attach: (False, "It is prefix_cache.disk."))
        self._scheduler.enable_unified_cache_external_linker = True

    def on_nan(self, requests: Sequence[Any]) -> None:
        """End all transfers, whose locks would keep the remedy from evicting the pages in doubt."""
        if not self._is_open:
            return
        self._has_met_nan = True
        self._index.void_drafts()
        for request in requests:
            self._index.distrust(self._linker.prefill_of(request))
        self._cache.linker.reset()

    def let_go_of_stores(self) -> None:
        """Unlock their pages, for a shrink or a flush."""
        if self._is_open and self._linker.stores:
            self._linker.let_go(self._linker.stores)
            self._cache.check_hicache_events()

    def _if_open(self, around: Callable[..., Any], original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs) if self._is_open else original(*args, **kwargs)

    def _size_of(self, key: Key) -> int:
        return self._file_bytes.get(key[-1], 0)

    def _may_use_disk(self, request: Any) -> bool:
        return self._is_on and not self._has_met_nan and limits.is_plain(request)

    @contextlib.contextmanager
    def _calling_for(self, request: Any) -> Iterator[None]:
        outer, self._linker.request = self._linker.request, request if self._may_use_disk(request) else None
        try:
            yield
        finally:
            self._linker.request = outer

    def _cache_request(self, original: Callable[..., None], tree: Any, request: Any, **kwargs: Any) -> None:
        with self._calling_for(request):
            original(tree, request, **kwargs)

    def _start_load(self, original: Callable[..., None], wrapper: Any, request: Any) -> None:
        """A load takes its blocks at once, and SGLang would let it take those that the running requests count on."""
        if not self._may_use_disk(request):
            return
        if not self._has_room_for(request):
            self._without_room.append(request)
            return
        with self._calling_for(request):
            original(wrapper, request)

    def _has_room_for(self, request: Any) -> bool:
        size = self._tree.page_tokens
        locked_pages = (self._tree.used_tokens - self._cache.full_evictable_size()) // size
        taken_pages = max(locked_pages, self._pages.needed_blocks())
        has_pages = taken_pages + builds.prompt_tokens(request) // size < self._tree.pages
        return has_pages and self._linker.may_start_load()

    def _reset(self, original: Callable[..., None], tree: Any) -> None:
        original(tree)
        self._clear()

    def _dispatch(self, original: Callable[..., Any], dispatcher: Any, message: Any) -> Any:
        kind = type(message).__name__
        if self._is_on and limits.may_change_weights(kind):
            self._is_on = False
            self._cache.linker.reset()
            self._clear()
            log(f"it is emptied, and off until the next restart: a {kind} may change the weights")
        elif kind.startswith("FlushCache"):
            self.let_go_of_stores()
        return original(dispatcher, message)

    def _clear(self) -> None:
        self._index.clear()
        if problem := self._transfers.clear():
            log(f"the flush has not reached the files yet, though they are no longer read: {problem}")

    def _next_batch(self, original: Callable[..., Any], scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        linker = self._linker
        linker.start_stores(builds.first_unfinished_step(scheduler))
        linker.take_outcomes()
        late_at = time.monotonic() - PATIENCE_S
        late = [store for store in linker.stores if store.request.finished() and store.ordered_at < late_at]
        if late and (scheduler.waiting_queue or self._pages.needed_blocks() > self._tree.pages):
            linker.let_go(late)
        if self._without_room:
            self._start_waiting_loads()
        plan = original(scheduler, *args, **kwargs)
        self._has_met_nan = False
        is_idle = plan.batch_to_run is None and not scheduler.inflight_steps
        if is_idle and (linker.stores or self._cache.linker.prefetches):
            time.sleep(YIELD_S)
        return plan

    def _start_waiting_loads(self) -> None:
        waiting = set(self._scheduler.waiting_queue)
        self._without_room = [request for request in self._without_room if request in waiting]
        while self._without_room and self._has_room_for(self._without_room[0]):
            self._cache.linker.prefetch(self._without_room.pop(0))
