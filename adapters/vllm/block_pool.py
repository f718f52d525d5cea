"""vLLM's blocks as a pool that can be resized. Cached blocks beyond the new size are moved. The ranks keep tables of
the running requests' blocks, so those stay where they are until their requests end."""

import functools
import math
from collections.abc import Mapping
from typing import Any

from tidegate.adapters.protocol.messages import Knobs
from tidegate.adapters.resizing.resizer import HEADWAY_TOKENS, Confined, Resizer
from tidegate.adapters.vllm import builds
from tidegate.adapters.vllm.keeping.entries import Entry


def resizer(core: Any, knobs: Knobs) -> Resizer:
    def on_ranks(method: str, *arguments: object) -> list[Any]:  # the call queues up with the steps
        return list(core.collective_rpc("tidegate_resize", args=(method, *arguments)))

    @functools.lru_cache(8)
    def blocks_for(kv_tokens: int) -> int:
        return int(core.collective_rpc("tidegate_blocks_for", args=(kv_tokens,))[0])

    return Resizer(Blocks(core.scheduler), on_ranks, blocks_for, knobs)


class Blocks:
    """A block that is out of service has a reference that nobody gives up. Block 0 is never handed out."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._pool = scheduler.kv_cache_manager.block_pool
        self.blocks: int = self._pool.num_gpu_blocks
        self._stragglers: list[Any] = []
        self._watermark = getattr(scheduler.kv_cache_manager, "watermark_blocks", 0) / self.blocks

    def needed_blocks(self) -> int:
        if not (running := [*self._scheduler.running, *builds.restoring(self._scheduler)]):
            return 0
        groups = self._scheduler.kv_cache_manager.coordinator.single_type_managers
        blocks: int = self._pool.num_gpu_blocks - self._pool.get_num_free_blocks()
        for request in running:
            output_tokens = min(request.max_tokens, request.num_output_tokens + HEADWAY_TOKENS)
            prompt_tokens = request.num_prompt_tokens - request.num_computed_tokens
            step_tokens = min(max(1, prompt_tokens), self._scheduler.max_num_scheduled_tokens)
            for group in groups:  # a window gives its old blocks up as it goes
                tokens = min(max(0, prompt_tokens + output_tokens), builds.window_tokens(group) + step_tokens)
                blocks += math.ceil(tokens / group.block_size)
        return blocks

    def confine(self, blocks: int) -> Confined:
        pool = self._pool
        if blocks == self.blocks and all(block.ref_cnt for block in self._stragglers):
            return self._confined()
        leaving = pool.blocks[blocks : self.blocks] + self._stragglers
        self.blocks = blocks
        self._stragglers = [block for block in leaving if block.ref_cnt]
        free = self._take_free()
        # A straggler's prefix gets a copy, or new requests would keep it in use for ever.
        cached = [block for block in (*free, *reversed(self._stragglers)) if block.block_hash is not None]
        room = [block for block in free if block.block_id < blocks]
        evicted = max(0, len(cached) - len(room))
        pool.evict_blocks({block.block_id for block in cached[:evicted]})
        holes = [block for block in room if block.block_hash is None]
        moved = {block.block_id: holes.pop() for block in cached[evicted:] if block.block_id >= blocks}
        for source, target in moved.items():
            pool.move_block_hashes(pool.blocks[source], target)
        pool.free_blocks([*holes, *(moved.get(block.block_id, block) for block in cached[evicted:])])
        return self._confined()._replace(sources=list(moved), targets=[block.block_id for block in moved.values()])

    def extend(self, blocks: int) -> Confined:
        pool = self._pool
        first = self._pool.blocks[0]
        for number in range(len(pool.blocks), blocks):
            pool.blocks.append(type(first)(number, ref_cnt=1, **{"pool": first.pool} if hasattr(first, "pool") else {}))
        straggling = {block.block_id for block in self._stragglers}
        new = [block for block in pool.blocks[self.blocks : blocks] if block.block_id not in straggling]
        # The last of the empty ones to be used, since a running request would keep a shrink from having them back.
        pool.free_blocks(sorted([*self._take_free(), *new], key=lambda block: block.block_hash is not None))
        self.blocks, self._stragglers = blocks, [block for block in self._stragglers if block.block_id >= blocks]
        return self._confined()

    def cache(self, entries: Mapping[int, Entry]) -> None:
        """Put blocks that already have their content into the empty prefix cache. They come the coldest first."""
        pool = self._pool
        empty = [block for block in self._take_free() if block.block_id not in entries]
        for block, entry in entries.items():
            pool._insert_block_hash(entry.key, pool.blocks[block], entry.prefix_tokens)
        pool.free_blocks([*empty, *(pool.blocks[block] for block in entries)])

    def _take_free(self) -> list[Any]:
        """Take all free blocks, the coldest first."""
        free: list[Any] = self._pool.free_block_queue.popleft_n(self._pool.get_num_free_blocks())
        for block in free:
            block.ref_cnt = 1
        return free

    def _confined(self) -> Confined:
        self._pool.num_gpu_blocks = self.blocks + len(self._stragglers)  # for its usage, and a reset of the prefixes
        self._scheduler.kv_cache_manager.watermark_blocks = int(self._watermark * self.blocks)
        return Confined(self.blocks, [block.block_id for block in self._stragglers])
