"""Write the rows of the index for what SGLang adds to its prefix cache.

It may add a chunk while that step still runs. Such pages are a *draft* until every step so far has come back without
NaN. They are then looked up again, since they may have been evicted or moved meanwhile.
"""

from array import array
from collections.abc import Callable
from typing import Any, NamedTuple

from tidegate.adapters.keeping.kept_cache import KeptCache
from tidegate.adapters.patching.hooks import Hooks
from tidegate.adapters.sglang import targets
from tidegate.adapters.sglang.keeping import limits, runs
from tidegate.adapters.sglang.weights import MAY_CHANGE_WEIGHTS


class _Draft(NamedTuple):
    tokens: "array[int]"
    start: int  # the first that was new
    step: int  # the last that had been launched


class Publisher:
    def __init__(self, kept: KeptCache, scheduler: Any) -> None:
        self._kept, self._scheduler, self._tree = kept, scheduler, scheduler.tree_cache
        self._page_tokens: int = scheduler.token_to_kv_pool_allocator.page_size
        self.next_id = 1
        self._drafts: list[_Draft] = []
        self._has_met_nan = False  # since the last step was scheduled
        self._request: Any = None  # whose tokens are being inserted

    def hooks(self) -> Hooks:
        """Set these before those of the check for NaN, whose remedy must come first."""
        return {
            targets.CACHE_REQUEST: self._cache_request,
            targets.INSERT: self._insert,
            targets.RESET_TREE: self._reset,
            targets.NEXT_BATCH: self._next_batch,
            targets.DISPATCH: self._dispatch,
        }

    def on_nan(self) -> None:
        """The remedy zeroes the pages in doubt, and their rows with them."""
        self._has_met_nan = True

    def _cache_request(self, original: Callable[..., None], tree: Any, request: Any, **kwargs: Any) -> None:
        self._request = request
        try:
            original(tree, request, **kwargs)
        finally:
            self._request = None

    def _insert(self, original: Callable[..., Any], tree: Any, insertion: Any) -> Any:
        result, key = original(tree, insertion), insertion.key
        if result.prefix_len < len(key):
            if not (key.extra_key or key.cache_salt):
                self._end_drafts_at(key.raw_token_ids(), result.prefix_len)
            if self._request is not None and limits.is_plain(self._request, key):
                self._drafts.append(_Draft(key.raw_token_ids()[:], result.prefix_len, self._scheduler.forward_ct))
        return result

    def _reset(self, original: Callable[..., None], tree: Any) -> None:
        self._drafts = []
        self._kept.withdraw_all_but([], 0)
        original(tree)

    def _dispatch(self, original: Callable[..., Any], dispatcher: Any, message: Any) -> Any:
        if MAY_CHANGE_WEIGHTS.match(kind := type(message).__name__):
            self._kept.give_up(f"a {kind} may have changed the weights")
        return original(dispatcher, message)

    def _next_batch(self, original: Callable[..., Any], scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        if self._drafts and not self._has_met_nan:
            self._publish_finished()
        plan = original(scheduler, *args, **kwargs)
        if self._has_met_nan:  # only now has SGLang added all of that step's chunks
            self._drafts, self._has_met_nan = [], False
        return plan

    def _publish_finished(self) -> None:
        in_flight = [step.batch.forward_iter for step in self._scheduler.inflight_steps]
        unfinished = [draft for draft in self._drafts if in_flight and draft.step >= min(in_flight)]
        finished, self._drafts = self._drafts[: len(self._drafts) - len(unfinished)], unfinished
        if found := list(filter(None, map(self._look_up, finished))):
            self._publish(found)

    def _end_drafts_at(self, tokens: "array[int]", start: int) -> None:
        """If a draft's pages were evicted and these have taken their place, its look-up must not find them."""
        end = start + self._page_tokens
        for number, draft in enumerate(self._drafts):
            if draft.tokens[start:end] == tokens[start:end] and draft.tokens[:start] == tokens[:start]:
                self._drafts[number] = draft._replace(tokens=draft.tokens[:start])

    def _look_up(self, draft: _Draft) -> tuple[Any, Any, Any] | None:
        """Return the pages that the prefix cache still has of it, their entries, and their parents."""
        import torch

        if len(draft.tokens) <= draft.start:
            return None
        size = self._page_tokens
        match = self._tree.match_prefix(targets.LOOK_UP.load()(targets.TREE_KEY.load()(draft.tokens)))
        if (end := match.device_prefix_len) <= draft.start:
            return None
        slots = self._tree.path_device_indices(match.last_device_node)[:end]
        chain = slots[draft.start - size :: size] if draft.start else torch.cat([slots.new_zeros(1), slots[::size]])
        chain = chain // size
        entries = runs.entries_of(draft.tokens[:end], draft.start, size, self.next_id)
        self.next_id += len(entries)
        return chain[1:], entries, chain[:-1]

    def _publish(self, found: list[tuple[Any, Any, Any]]) -> None:
        """The count is an upper bound, since the prefix cache does not say whose pages it evicts."""
        import torch

        pages, entries, parents = map(torch.cat, zip(*found, strict=True))
        cached_tokens = self._tree.full_evictable_size() + self._tree.full_protected_size()
        self._kept.publish(pages, entries, parents)
        self._kept.count(min(cached_tokens, self._kept.state.tokens + len(entries) * self._page_tokens))
