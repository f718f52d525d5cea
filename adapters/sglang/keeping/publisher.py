"""Write the rows of the index for what SGLang adds to its prefix cache, and for what running requests have decoded.

It may add a chunk while that step still runs. Such pages are a *draft* until every step so far has come back without
NaN. They are then looked up again, since they may have been evicted or moved meanwhile.
"""

import contextlib
import dataclasses
from array import array
from collections.abc import Callable, Iterator
from typing import Any

from tidegate.adapters.keeping.kept_cache import SIDE_ENTRY_WORDS, KeptCache
from tidegate.adapters.patching.hooks import Hooks
from tidegate.adapters.sglang import builds, targets
from tidegate.adapters.sglang.keeping import limits
from tidegate.adapters.sglang.keeping.entries import entries_of
from tidegate.adapters.sglang.keeping.tree import Cached, Tree

DECODE_STEPS = 256  # so rarely do running requests pay for digests and checksums


@dataclasses.dataclass
class _Draft:
    tokens: "array[int]"
    start: int  # the first that is new
    step: int  # the last that may write its pages
    of_side: bool = False
    running: Any = None  # the request that has the pages, if the prefix cache does not
    retractions: int = 0  # of that request


class Publisher:
    def __init__(self, kept: KeptCache, scheduler: Any) -> None:
        self._kept, self._scheduler, self._tree = kept, scheduler, Tree(scheduler)
        self.next_serial = 1
        self._drafts: list[_Draft] = []
        self._has_met_nan = False  # since the last step was scheduled
        self._request: Any = None  # whose tokens are being inserted
        self._decoded_at = -1  # the last step at which running requests had their turn

    def hooks(self) -> Hooks:
        """Set these before those of the check for NaN, whose remedy must come first."""
        return {
            targets.CACHE_REQUEST: self._cache_request,
            **({targets.END_LOAD: self._end_load} if targets.END_LOAD.exists() else {}),
            targets.INSERT: self._insert,
            targets.RESET_TREE: self._reset,
            targets.NEXT_BATCH: self._next_batch,
            targets.DISPATCH: self._dispatch,
        }

    def on_nan(self) -> None:
        """The remedy zeroes the pages in doubt, and their rows with them. It leaves windows and states as they are."""
        if not self._has_met_nan:
            self._kept.withdraw_side()
        self._has_met_nan = True

    def _cache_request(self, original: Callable[..., None], tree: Any, request: Any, **kwargs: Any) -> None:
        with self._inserting_for(request):
            original(tree, request, **kwargs)

    def _end_load(self, original: Callable[..., None], linker: Any, handle: Any, **kwargs: Any) -> None:
        """What has come from the disk is kept too."""
        with self._inserting_for(getattr(linker.prefetches.get(handle), "req", None)):
            original(linker, handle, **kwargs)

    @contextlib.contextmanager
    def _inserting_for(self, request: Any) -> Iterator[None]:
        outer, self._request = self._request, request
        try:
            yield
        finally:
            self._request = outer

    def _insert(self, original: Callable[..., Any], tree: Any, insertion: Any) -> Any:
        key = insertion.key
        if key.extra_key or key.cache_salt:
            return original(tree, insertion)
        insertion.track_adopted_ranges = True
        result = original(tree, insertion)
        is_plain = self._request is not None and limits.is_plain(self._request)
        step, tokens, lookahead = self._scheduler.forward_ct, key.raw_token_ids(), self._tree.lookahead
        taken = list(self._tree.taken_by(insertion, result))
        if taken:
            self._hold_back_drafts(tokens, min(start for _, start, _ in taken), is_plain)
        if is_plain:
            self._drafts += [_Draft(tokens[: end + lookahead], start, step, of_side) for of_side, start, end in taken]
        return result

    def _reset(self, original: Callable[..., None], tree: Any) -> None:
        self._drafts = []
        self._kept.withdraw_all_but([], 0)
        original(tree)

    def _dispatch(self, original: Callable[..., Any], dispatcher: Any, message: Any) -> Any:
        if limits.may_change_weights(kind := type(message).__name__):
            self._kept.give_up(f"a {kind} may have changed the weights")
        return original(dispatcher, message)

    def _next_batch(self, original: Callable[..., Any], scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        if scheduler.forward_ct != self._decoded_at and not self._tree.side:
            self._decoded_at = scheduler.forward_ct
            for request in scheduler.running_batch.reqs[self._decoded_at % DECODE_STEPS :: DECODE_STEPS]:
                self._draft_decoded(request)
        if self._drafts and not self._has_met_nan:
            self._publish_finished()
        plan = original(scheduler, *args, **kwargs)
        if self._has_met_nan:  # only now has SGLang added all of that step's chunks
            self._drafts, self._has_met_nan = [], False
        return plan

    def _draft_decoded(self, request: Any) -> None:
        """Its newest token has no KV yet."""
        if not (request.kv.holds_kv and limits.is_plain(request) and request.beam_group is None):
            return
        size, retractions = self._tree.page_tokens, request.retraction_count
        noted_retractions, noted_end = getattr(request, "tidegate_drafted", (0, 0))
        start = max(request.kv.cache_protected_len, noted_end if noted_retractions == retractions else 0)
        end = min(request.seqlen - 1, request.kv.kv_committed_len) // size * size
        if start < end:
            request.tidegate_drafted = retractions, end
            tokens = array("q", request.origin_input_ids) + array("q", request.output_ids)
            del tokens[end + self._tree.lookahead :]
            self._drafts.append(_Draft(tokens, start, self._scheduler.forward_ct, False, request, retractions))

    def _hold_back_drafts(self, tokens: "array[int]", start: int, is_plain: bool) -> None:
        """A draft's look-up may find these pages in place of its own. It waits for them, or ends before them."""
        end = start + self._tree.page_tokens + self._tree.lookahead
        for draft in self._drafts:
            if draft.tokens[start:end] != tokens[start:end] or draft.tokens[:start] != tokens[:start]:
                continue
            if is_plain:
                draft.step = self._scheduler.forward_ct
            else:
                draft.tokens = draft.tokens[: start + self._tree.lookahead]

    def _publish_finished(self) -> None:
        first_in_flight = builds.first_unfinished_step(self._scheduler)
        finished = [draft for draft in self._drafts if draft.step < first_in_flight]
        self._drafts = [draft for draft in self._drafts if draft.step >= first_in_flight]
        if found := [(draft, cached) for draft in finished if (cached := self._look_up(draft))]:
            self._publish(found)

    def _look_up(self, draft: _Draft) -> Cached | None:
        request, end = draft.running, len(draft.tokens) - self._tree.lookahead
        if end <= draft.start:
            return None
        if request is None:
            return self._tree.look_up(draft.tokens, draft.start, draft.of_side)
        has_pages = request.kv.holds_kv and not request.finished() and request.retraction_count == draft.retractions
        return self._tree.of_request(request, draft.start, end) if has_pages else None

    def _publish(self, found: list[tuple[_Draft, Cached]]) -> None:
        """The count is an upper bound, since the prefix cache does not say whose pages it evicts."""
        import torch

        for of_side in (False, True):
            batch = [cached.blocks for draft, cached in found if draft.of_side == of_side]
            entries = [self._entries(draft, cached) for draft, cached in found if draft.of_side == of_side]
            if batch:
                self._kept.publish(torch.cat(batch), torch.cat(entries), of_side)
        new_tokens = sum(len(cached.blocks) for draft, cached in found if not draft.of_side) * self._tree.page_tokens
        self._kept.count(min(self._tree.used_tokens, self._kept.state.tokens + new_tokens))

    def _entries(self, draft: _Draft, cached: Cached) -> Any:
        size, lookahead = self._tree.page_tokens, self._tree.lookahead
        start, end = cached.first_page * size, (cached.first_page + len(cached.blocks)) * size
        entries = entries_of(draft.tokens[: end + lookahead], start, size, lookahead, self.next_serial)
        self.next_serial += len(entries)
        return entries[:, :SIDE_ENTRY_WORDS] if draft.of_side else entries
