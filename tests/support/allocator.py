"""A model of PyTorch's CUDA caching allocator, for machines with no GPU. A GPU test checks it."""

import random
from dataclasses import dataclass

from tidegate.adapters.domain.readings import Reading
from tidegate.adapters.memory.meter import Meter

MIB = 1 << 20


@dataclass(eq=False)
class Block:
    segment: list
    size: int
    pool: tuple  # whether it is for small blocks, and its stream
    free: bool = True


def round_up(size, step):
    return -(-size // step) * step


class Allocator:
    def __init__(self, room=lambda: 1 << 60):
        self._room = room  # the most that it may reserve
        self._segments = []
        self.reserved = self.allocated = self.peak_reserved = self.peak_allocated = 0

    def malloc(self, size, stream=0):
        size = round_up(size, 512)
        pool = (small := size <= MIB, stream)
        fitting = [b for segment in self._segments for b in segment if b.free and b.pool == pool and b.size >= size]
        block = min(fitting, key=lambda b: b.size, default=None) or self._new_segment(size, pool)
        if block.size - size > (0 if small else MIB):
            block.segment.insert(block.segment.index(block) + 1, Block(block.segment, block.size - size, pool))
            block.size = size
        block.free = False
        self.allocated += block.size
        self.peak_allocated = max(self.peak_allocated, self.allocated)
        return block

    def free(self, block):
        block.free, segment = True, block.segment
        self.allocated -= block.size
        for index in range(len(segment) - 1, 0, -1):
            if segment[index].free and segment[index - 1].free:
                segment[index - 1].size += segment.pop(index).size

    def empty_cache(self):
        self._segments = [segment for segment in self._segments if not all(block.free for block in segment)]
        self.reserved = sum(block.size for segment in self._segments for block in segment)

    def _new_segment(self, size, pool):
        size = 2 * MIB if pool[0] else 20 * MIB if size < 10 * MIB else round_up(size, 2 * MIB)
        if self.reserved + size > self._room():
            self.empty_cache()
            if self.reserved + size > self._room():
                raise MemoryError
        self._segments.append(segment := [])
        segment.append(Block(segment, size, pool))
        self.reserved += size
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        return segment[0]


class ExpandableAllocator(Allocator):
    """With expandable segments, at their best: it maps pages as they are needed, and loses none between tensors."""

    def malloc(self, size):
        self.allocated += size
        self.reserved = max(self.reserved, round_up(self.allocated, 20 * MIB))
        if self.reserved > self._room():
            raise MemoryError
        self.peak_allocated = max(self.peak_allocated, self.allocated)
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        return size

    def free(self, size):
        self.allocated -= size

    def empty_cache(self):
        self.reserved = round_up(self.allocated, 20 * MIB)


class ModelGpu(Meter):
    """One rank alone on a device, beside a process that holds `outside` bytes. Its KV cache has `grown` by some."""

    knows_live_peak = True

    def __init__(self, total_bytes, expandable=False):
        self.total, self.outside, self.grown = total_bytes, 0, 0
        self.expandable, self.can_carve = expandable, True
        self.memory = (ExpandableAllocator if expandable else Allocator)(lambda: self.total - self.outside - self.grown)

    def read(self):
        return Reading("cuda", "gpu:0", self.total, self.total - self.outside - self.usage()[0], *self.usage())

    def usage(self):
        return self.memory.reserved + self.grown, self.memory.allocated + self.grown

    def take_peaks(self):
        memory = self.memory
        peaks = memory.peak_reserved + self.grown, memory.peak_allocated + self.grown
        memory.peak_reserved, memory.peak_allocated = memory.reserved, memory.allocated
        return peaks

    def release(self):
        self.memory.empty_cache()

    def synchronize(self):
        pass

    def carve(self, size_bytes):
        self.memory.free(self.memory.malloc(size_bytes))
        return size_bytes


def prefill_step(malloc, free, chunk, prefix, cell_bytes=4):
    """Two layers, each with an indexer's `[chunk, prefix]` logits and then an MLP."""
    hidden = malloc(chunk * 8192)
    for _ in range(2):
        queries, logits = malloc(chunk * 4096), malloc(chunk * (prefix + chunk) * cell_bytes)
        chosen = malloc(chunk * 2048)
        free(logits)
        free(queries)
        wide, out = malloc(chunk * 32768), malloc(chunk * 8192)
        for tensor in (chosen, wide, hidden):
            free(tensor)
        hidden = out
    free(hidden)


def random_prefills(malloc, free, release, carve, seed):
    """Yields after each step of a few prompts, with releases and workspaces in between."""
    rng = random.Random(seed)
    for _ in range(6):
        if rng.random() < 0.6:
            release()
            carve(rng.randrange(20, 400) * MIB)
        chunk = rng.choice([100, 256, 1024, 2048])
        for prefix in range(start := rng.randrange(20_000), start + 10 * chunk, chunk):
            prefill_step(malloc, free, chunk, prefix)
            yield
