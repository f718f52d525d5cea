"""The scheduler's backend: it answers the connector from the index, and keeps each request's prefill."""

import dataclasses
from collections.abc import Callable, Collection, Iterable
from typing import Any

from vllm.v1.kv_offload.base import (
    LoadStoreSpec,
    LookupResult,
    OffloadingManager,
    OffloadPolicy,
    PrepareStoreOutput,
    RequestOffloadingContext,
    make_offload_key,
)
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from tidegate.adapters.disk.index import Index, Prefill
from tidegate.adapters.disk.orders import Key, Orders, Outcome, Ticket
from tidegate.adapters.vllm import reuse


@dataclasses.dataclass
class TicketSpec(LoadStoreSpec):  # type: ignore[misc]
    ticket: Ticket
    request_id: str


class Manager(OffloadingManager):  # type: ignore[misc]
    """Until `start`, it finds nothing and stores nothing."""

    _index: Index
    _clear_ranks: Callable[[], None]

    def __init__(self, offloading_config: Any) -> None:
        self._config = offloading_config
        self._has_started = self._is_on = False
        self._prefills: dict[str, Prefill] = {}  # of the requests that may use the disk

    def start(self, index: Index, clear_ranks: Callable[[], None]) -> None:
        self._index = index
        self._clear_ranks = clear_ranks
        self._has_started = self._is_on = True

    def turn_off(self) -> None:
        """Discard all files, and use the disk no more."""
        self.flush()
        self._is_on = False

    def flush(self) -> None:
        if self._is_on:
            self.stop_storing()
            self._index.clear()
            self._clear_ranks()

    def stop_storing(self) -> None:
        """Take no more blocks from the prefills so far, since vLLM may still offer blocks that they have given up."""
        for prefill in self._prefills.values():
            prefill.may_store = False

    def begin_prefill(self, request: Any) -> None:
        """vLLM looks a request up each time that it tries to admit it from the start."""
        if not (self._is_on and reuse.may_outlast(request)):
            return
        earlier = self._prefills.get(request.request_id)
        if earlier is not None:
            self._index.end(earlier)
        self._prefills[request.request_id] = Prefill(request.num_tokens, may_load=earlier is None or earlier.may_load)

    def on_token(self, request_id: str) -> None:
        prefill = self._prefills.get(request_id)
        if prefill is not None and not prefill.is_sound:
            self._index.vouch(prefill)

    def on_nan(self, request_ids: Iterable[str]) -> None:
        """The remedy zeroes free blocks, and other requests may have read the NaN. So no draft is published."""
        if self._has_started:
            self.stop_storing()
            self._index.void_drafts()
            for prefill in filter(None, map(self._prefills.get, request_ids)):
                self._index.distrust(prefill)

    def record(self, outcomes: Iterable[Outcome]) -> None:
        for outcome in outcomes:
            self._index.record(outcome)

    def take_orders(self) -> Orders | None:
        return self._index.take_orders() if self.has_pending_work() else None

    def likely_hit_tokens(self, request: Any, group_id: int, cached_tokens: int) -> int:
        """Return where the request's hit would end, by one group of full attention. Another group may have less."""
        prefill = self._prefills.get(request.request_id, Prefill())
        if not (self._is_on and prefill.may_load and reuse.may_outlast(request)):
            return cached_tokens
        block_tokens = next(group.tokens_per_block for group in self._config.groups if group.group_id == group_id)
        hashes_per_block = block_tokens // self._config.cache.tokens_per_hash
        blocks = cached_tokens // block_tokens
        for block_hash in request.block_hashes[(blocks + 1) * hashes_per_block - 1 :: hashes_per_block]:
            if not self._index.has(make_offload_key(block_hash, group_id)):
                break
            blocks += 1
        return max(cached_tokens, int(blocks * block_tokens))

    # What vLLM calls.

    def on_new_request(self, req_context: Any) -> Any:
        """Have it offer a prompt's cached blocks too, which keeps them fresh and fills the gaps."""
        return RequestOffloadingContext(policy=OffloadPolicy.REQUEST_LEVEL)

    def lookup(self, key: Key, req_context: Any) -> Any:
        """A block that is still being written is a miss, so that no request waits for a write."""
        prefill = self._prefills.get(req_context.req_id)
        if prefill is None or not (prefill.may_load and self._index.has(key)):
            return LookupResult.MISS
        # As in an ordinary hit, the block with the last token is computed, since that token gives the logits.
        has_last_token = (req_context.get_offload_key_position(key) or 0) >= prefill.tokens
        return LookupResult.MISS if has_last_token else LookupResult.HIT

    def get_load_source(self, key: Key, req_context: Any) -> Any:
        return CacheHitSource.DISK

    def prepare_load(self, keys: Collection[Key], req_context: Any) -> TicketSpec:
        return TicketSpec(self._index.load(self._prefills[req_context.req_id], list(keys)), req_context.req_id)

    def prepare_store(self, keys: Collection[Key], req_context: Any, **_: Any) -> Any:
        prefill = self._prefills.get(req_context.req_id)
        ticket = self._index.store(prefill, list(keys)) if prefill is not None and self._is_on else None
        if ticket is None:
            return PrepareStoreOutput([], LoadStoreSpec(), [])
        return PrepareStoreOutput(list(ticket.keys), TicketSpec(ticket, req_context.req_id), [])

    def on_request_finished(self, req_context: Any) -> None:
        if (prefill := self._prefills.pop(req_context.req_id, None)) is not None:
            self._index.end(prefill)

    def has_pending_work(self) -> bool:
        return self._has_started and self._index.has_orders
