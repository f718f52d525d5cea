"""The simulation, with a KV cache that the real resizer changes. Its memory and its scheduler are modelled."""

import dataclasses

from tests.support.allocator import round_up
from tests.support.simulation import TOKEN_BYTES, Simulation
from tidegate.adapters.resizing.rank_cache import RankCache
from tidegate.adapters.resizing.resizer import Confined, Resizer
from tidegate.controller.budget import claims

PAGE_TOKENS = 16
STRAGGLER_BYTES = 256 << 20  # a granule in each layer


class ModelBacking:
    block_bytes = PAGE_TOKENS * TOKEN_BYTES

    def __init__(self, gpu, most_blocks, step_bytes):
        self.gpu, self.most_blocks, self.size_bytes, self.fails = gpu, most_blocks, 0, False
        self._step_bytes = step_bytes
        self.is_pooled = False  # then the driver keeps what a shrink gives up, for the next growth
        self._pool_bytes = 0

    def bytes_for(self, blocks):
        return round_up(blocks * self.block_bytes, self._step_bytes)

    def move(self, sources, targets):
        pass

    def keep(self, spans):
        size_bytes = self.bytes_for(len(spans[0])) + len(spans[1:]) * STRAGGLER_BYTES
        if self.fails and size_bytes > self.size_bytes:
            raise MemoryError("no pages")
        grown_bytes = size_bytes - (self.size_bytes or size_bytes)
        self.gpu.grown += grown_bytes
        if self.is_pooled:
            pool_bytes = max(0, self._pool_bytes - grown_bytes)
            self.gpu.outside += pool_bytes - self._pool_bytes
            self._pool_bytes = pool_bytes
        self.size_bytes = size_bytes


class ModelPool:
    def __init__(self, blocks):
        self.blocks, self.running_tokens = blocks, 0
        self.unmovable = []

    def needed_blocks(self):
        return self.running_tokens // PAGE_TOKENS

    def confine(self, blocks):
        self.blocks = blocks
        return Confined(blocks, [block for block in self.unmovable if block >= blocks])

    extend = confine


class ResizingSimulation(Simulation):
    resizer, lost_deliveries = None, 0

    def __init__(self, *args, step_bytes=1, **options):
        """The cache's memory comes in steps of `step_bytes`: a granule in each layer."""
        self._step_bytes = step_bytes
        super().__init__(*args, **options)

    def confirmation(self, offers):
        most_tokens = claims.address_tokens(self.budget, offers)
        self.backing = ModelBacking(self.gpu, most_tokens // PAGE_TOKENS, self._step_bytes)
        self.pool = ModelPool(self.budget.kv_tokens // PAGE_TOKENS)
        self.cache = RankCache(0, self.gpu, self.backing, self.pool.blocks, lambda blocks: blocks * PAGE_TOKENS)
        return dataclasses.replace(super().confirmation(offers), addresses=self.cache.addresses)

    def serve(self):
        def on_ranks(method, *arguments):
            return [getattr(self.cache, method)(*arguments)]

        self.cache.serve(self.governor, lambda: None, self.budget.kv_tokens)
        self.resizer = Resizer(self.pool, on_ranks, lambda tokens: tokens // PAGE_TOKENS, self.governor.knobs)
        self.resizer.step()

    @property
    def kv_tokens(self):
        return self.governor.cache.kv_tokens

    def deliver(self, knobs, timeout_s):
        if self.lost_deliveries:
            self.lost_deliveries -= 1
            return self._views()
        self.resizer.apply(knobs)
        return super().deliver(knobs, timeout_s)

    def step(self, prefix_tokens, prompt_tokens, *args, **options):
        self.resizer.step()
        return super().step(prefix_tokens, prompt_tokens, *args, **options)
