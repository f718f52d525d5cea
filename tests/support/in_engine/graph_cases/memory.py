"""The pool's size, its return, and the governor's say in it."""

import gc
import threading

import torch
from toy import MIB, Pair, Toy, capturing

from tidegate.adapters.memory import pools
from tidegate.adapters.memory.governor import Governor
from tidegate.adapters.memory.meter import CudaMeter
from tidegate.adapters.protocol.messages import Claim, Knobs

LIMIT_BYTES = 16 << 30  # the rank's own limit, so that other processes on the device have no say


class Wide(Toy):
    """Each position's result takes 12 MiB."""

    def forward(self, rows):
        return super().forward(rows).expand(49152, -1) * 2


def reserved():
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


class Rank:
    def __init__(self, passive=False):
        reserved()
        self.version = 0
        self.governor = Governor(CudaMeter(torch, LIMIT_BYTES), self._knobs(0), Claim(LIMIT_BYTES), passive=passive)

    def sample(self, floor_bytes=0):
        """Sample from another thread, as in a rank."""
        self.governor.apply(self._knobs(floor_bytes))
        sampler = threading.Thread(target=self.governor.sample)
        sampler.start()
        sampler.join()
        sample = self.governor.latest()
        assert sample.counts.faults == 0
        return sample

    def _knobs(self, floor_bytes):
        self.version += 1
        return Knobs(self.version, 2048, 0, 0, 0, floor_bytes)


def case_the_pool_outlasts_empty_cache_and_returns_after_invalidate():
    pair = Pair(Wide)
    pair.begin(None, 2)
    resting_bytes = reserved()
    for _ in range(2):
        pair.run(6)
        assert reserved() - resting_bytes >= 72 * MIB and pair.run(6) == 0
        pair.cache.invalidate()
        assert pair.cache.captured_positions == 0
        assert torch.cuda.memory_reserved() <= resting_bytes, torch.cuda.memory_reserved() - resting_bytes


def case_the_pool_does_not_grow_with_replays_or_new_prompts():
    pair, sizes = Pair(Wide), []
    for prompt in (3, 3, 4, 4, 5, 5, 6, 6, 6):
        pair.run(4, prompt=prompt)
        sizes.append(pools.usage().reserved_bytes)
    assert max(sizes[4:]) <= max(sizes[:4]) + 2 * MIB, sizes


def case_memory_stays_inside_max_bytes():
    pair = Pair(Wide, max_bytes=128 * MIB)
    pair.begin(None, 2)
    resting_bytes, most = reserved(), 0
    pair.begin(12, 0)
    for _ in range(12):
        pair.step()
        torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved() - resting_bytes <= 128 * MIB
        most = max(most, pair.cache.captured_positions)
    assert 2 < most < 11 and pair.cache.captured_positions == 0, most
    assert pair.begin(12, 1) == 1 and pair.cache.captured_positions == 0  # it does not try that length again
    assert [pair.run(2), pair.run(2)] == [2, 0]


def case_one_caches_invalidate_leaves_anothers_graphs_working():
    first, second = Pair(), Pair()
    first.run(3)
    second.run(3)
    first.cache.invalidate()
    reserved()
    assert second.run(3) == 0
    second.cache.invalidate()


def case_the_pool_is_reported_and_is_not_headroom():
    pair = Pair(Wide)
    pair.begin(None, 2)
    rank = Rank()
    before = rank.sample()
    pair.run(6)
    reserved()
    after = rank.sample()
    grown_bytes = after.reading.reserved_bytes - before.reading.reserved_bytes
    assert before.decode_graph_bytes == 0 and after.decode_graph_bytes + 2 * MIB >= grown_bytes >= 72 * MIB, (
        before,
        after,
    )
    assert abs(before.headroom_bytes - after.headroom_bytes - grown_bytes) <= 4 * MIB, (before, after)
    assert Rank(passive=True).sample(LIMIT_BYTES).decode_graph_bytes == after.decode_graph_bytes


def case_the_pool_is_given_up_under_pressure_until_there_is_room_for_it():
    pair = Pair(Wide)
    pair.begin(None, 2)
    rank, resting_bytes = Rank(), reserved()
    pair.run(6)
    sample = rank.sample(LIMIT_BYTES - resting_bytes - 40 * MIB)
    assert sample.decode_graph_bytes == 0 == pair.cache.captured_positions
    assert sample.reading.reserved_bytes <= resting_bytes + 36 * MIB, sample  # cuBLAS's workspace may stay
    rank.sample(LIMIT_BYTES - sample.reading.reserved_bytes - 40 * MIB)
    assert pair.run(6) == 6 and pair.cache.captured_positions == 0
    rank.sample()
    assert [pair.run(6), pair.run(6)] == [6, 0]


def case_pressure_waits_for_a_replay_but_not_for_a_capture():
    rank, pair = Rank(), Pair().replaying(steps=6, calls=3)
    assert rank.sample(LIMIT_BYTES).decode_graph_bytes > 0
    for held in (6, 6, 0, 0):  # the last is a call more than announced
        pair.step()
        assert pair.cache.captured_positions == held
    rank.sample()
    pair.begin(6, 3)
    assert pair.cache.captured_positions == 3 and rank.sample(LIMIT_BYTES).decode_graph_bytes == 0
    for _ in range(3):
        pair.step()


def case_the_sampler_stays_out_of_a_capture():
    rank = Rank()
    sampler = threading.Thread(target=rank.governor.sample)

    def start_sampler(toy):
        if capturing() and sampler.ident is None:
            sampler.start()
            sampler.join(0.2)
            toy.sampler_waited = sampler.is_alive()

    pair = Pair(lambda: Toy(start_sampler))
    pair.run(3)
    sampler.join()
    assert pair.toy.sampler_waited and pair.run(3) == 0
