"""In the scheduler's process: tell the ranks which blocks are finished, for their indexes.

vLLM gives a block its hash when it schedules the step that fills it. Such a block is a *draft* until that step's result
has come back without NaN. The next step then carries it to the ranks, unless it has been evicted meanwhile.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

from tidegate.adapters.vllm import reuse, targets
from tidegate.adapters.vllm.keeping.entries import LINK_BYTES, Entry
from tidegate.adapters.vllm.steps import has_prefill

DECODE_STEPS = 16  # decoding finishes few blocks, so only one step in so many pays for their checksums


def on_ranks(core: Any, method: str, *arguments: object) -> list[Any]:
    """Call a method of every rank's `KeptCache`. The call queues up with the steps."""
    return list(core.collective_rpc("tidegate_kept", args=(method, *arguments)))


class Tally:
    """Counts tokens by one group of the cache: that of full attention, if there is one."""

    def __init__(self, scheduler: Any) -> None:
        kinds = reuse.kinds_of_cache(scheduler)
        self._group = kinds.index(reuse.FULL_ATTENTION) if reuse.FULL_ATTENTION in kinds else 0
        self._block_tokens: int = scheduler.kv_cache_manager.coordinator.single_type_managers[self._group].block_size
        self._group_of: Callable[[bytes], int] = targets.GROUP_OF_HASH.load()

    def tokens_of(self, entry: Entry) -> int:
        return self._block_tokens if self._group_of(entry.key) == self._group else 0


@dataclasses.dataclass
class _Draft:
    block: int
    entry: Entry
    request_id: str | None  # if the step that is being scheduled is to fill it


class Publisher:
    def __init__(self, core: Any) -> None:
        self._core, self._scheduler = core, core.scheduler
        self._pool = core.scheduler.kv_cache_manager.block_pool
        self._tally = Tally(core.scheduler)
        self.start_from({})
        self._drafts: dict[int, _Draft] = {}  # by block; one that is not in here is void
        self._new: list[_Draft] = []
        self._in_flight: dict[int, list[_Draft]] = {}  # by the id of their step
        self._finished: list[_Draft] = []
        self._steps = 0
        self._is_scheduling, self._is_on = False, True

    def start_from(self, adopted: Mapping[int, Entry]) -> None:
        self._published = dict(adopted)
        self._tokens = self._told_tokens = sum(map(self._tally.tokens_of, adopted.values()))
        self._serials = itertools.count(1 + max((entry.serial for entry in adopted.values()), default=0))

    def install(self) -> None:
        for owner, name in (
            (self._pool, "cache_full_blocks"),
            (self._pool, "_remove_cached_block_hashes"),
            (self._pool, "move_block_hashes"),
            (self._pool, "reset_prefix_cache"),
            (self._scheduler, "schedule"),
            (self._scheduler, "update_from_output"),
            (self._core, "collective_rpc"),
        ):
            original = getattr(owner, name)
            hook = functools.partial(getattr(self, f"_{name.lstrip('_')}"), original)
            setattr(owner, name, functools.update_wrapper(hook, original))  # vLLM reads a utility's signature

    def _cache_full_blocks(
        self,
        original: Callable[..., None],
        request: Any,
        blocks: list[Any],
        num_cached_blocks: int,
        num_full_blocks: int,
        block_size: int,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        original(request, blocks, num_cached_blocks, num_full_blocks, block_size, *args, **kwargs)
        if not (self._is_on and reuse.may_outlast(request)):
            return
        hashes_per_block = block_size // self._pool.hash_block_size
        for place in range(num_cached_blocks, num_full_blocks):
            block, prefix_tokens = blocks[place], (place + 1) * block_size
            is_new = block.block_id not in self._published and block.block_id not in self._drafts
            if is_new and block.block_hash is not None and block.block_hash_num_tokens == prefix_tokens:
                parent = request.block_hashes[place * hashes_per_block - 1][:LINK_BYTES] if place else b""
                entry = Entry(block.block_hash, prefix_tokens, parent, next(self._serials))
                draft = _Draft(block.block_id, entry, request.request_id if self._is_scheduling else None)
                self._drafts[block.block_id] = draft
                self._new.append(draft)

    def _remove_cached_block_hashes(self, original: Callable[..., Any], block: Any) -> Any:
        self._drafts.pop(block.block_id, None)
        if entry := self._published.pop(block.block_id, None):
            self._tokens -= self._tally.tokens_of(entry)
        return original(block)

    def _move_block_hashes(self, original: Callable[..., None], source: Any, target: Any) -> None:
        """A resize moves a block's row along with it. vLLM's own copies, which it makes in a step, leave the row."""
        draft, entry = self._drafts.get(source.block_id), self._published.get(source.block_id)
        original(source, target)
        if self._is_scheduling:
            return
        if draft:
            draft.block = target.block_id
            self._drafts[target.block_id] = draft
        if entry:
            self._add(target.block_id, entry)

    def _reset_prefix_cache(self, original: Callable[..., bool]) -> bool:
        is_reset = original()
        if is_reset:
            self._published.clear()
            self._tokens = 0
            self._withdraw()
        return is_reset

    def _schedule(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._is_scheduling = True
        try:
            step = original(*args, **kwargs)
        finally:
            self._is_scheduling = False
        if self._new:  # a request may lose its place in the step after it has got its blocks
            scheduled = step.num_scheduled_tokens
            self._in_flight[id(step)] = [d for d in self._new if d.request_id is None or d.request_id in scheduled]
            self._new = []
        self._steps += 1
        if self._finished or self._tokens != self._told_tokens:
            only_decodes = step.total_num_scheduled_tokens and not has_prefill(step)
            if not only_decodes or self._steps % DECODE_STEPS == 0:
                step.tidegate_published = self._publish()
        return step

    def _update_from_output(self, original: Callable[..., Any], step: Any, result: Any) -> Any:
        drafts = self._in_flight.pop(id(step), [])
        if result.num_nans_in_logits and any(result.num_nans_in_logits.values()):
            self._drafts.clear()  # even if its request has been aborted, and gets no remedy
        self._finished += drafts
        return original(step, result)

    def _collective_rpc(self, original: Callable[..., Any], method: Any, *args: Any, **kwargs: Any) -> Any:
        if method == "tidegate_on_nan":  # the blocks in doubt have just been evicted
            self._withdraw()
        elif self._is_on and reuse.may_change_weights(method):
            self._is_on = False
            self._drafts.clear()
            on_ranks(self._core, "give_up", f"the call {method!s:.80} may have changed the weights")
        return original(method, *args, **kwargs)

    def _publish(self) -> tuple[list[int], bytes, int]:
        drafts = [draft for draft in self._finished if self._drafts.get(draft.block) is draft]
        self._finished = []
        for draft in drafts:
            del self._drafts[draft.block]
            self._add(draft.block, draft.entry)
        self._told_tokens = self._tokens
        return [draft.block for draft in drafts], b"".join(draft.entry.pack() for draft in drafts), self._tokens

    def _add(self, block: int, entry: Entry) -> None:
        self._published[block] = entry
        self._tokens += self._tally.tokens_of(entry)

    def _withdraw(self) -> None:
        """Void all drafts, and empty the rows of evicted blocks, whose checksums would hold until they are written."""
        self._drafts.clear()
        self._told_tokens = self._tokens
        on_ranks(self._core, "withdraw_all_but", list(self._published), self._tokens)
