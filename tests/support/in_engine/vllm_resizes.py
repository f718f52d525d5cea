"""Seeded resizes, requests and lost messages on vLLM's real scheduler and two ranks' real memory. In place of a model,
each token leaves a checksum of its prefix in the cache. Prints a JSON line for each case."""

import dataclasses
import functools
import itertools
import json
import random
import traceback

import torch
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import init_none_hash
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request

from tests.support.allocator import ModelGpu
from tests.support.in_engine.vllm_scheduler import KNOBS, Engine
from tidegate.adapters.memory.governor import Governor
from tidegate.adapters.protocol.messages import Claim
from tidegate.adapters.resizing.backing import Backing, Segment
from tidegate.adapters.resizing.rank_cache import RankCache
from tidegate.adapters.resizing.resizer import Resizer
from tidegate.adapters.vllm.block_pool import Blocks
from tidegate.adapters.vllm.scheduling import Scheduling

BLOCK, WIDTH = 16, 48  # so a block is a page and a half
LEAST, BOOT, MOST = 48, 200, 400
FIRST = dataclasses.replace(KNOBS, chunk_tokens=128, kv_tokens=(BOOT - 1) * BLOCK)


class Rank:
    def __init__(self, number):
        self.backing, self.gpu = Backing(MOST), ModelGpu(1 << 30)
        with self.backing.in_place_of_zeros(lambda tensor: [Segment(0, tensor.nbytes // MOST)]):
            self.slots = torch.zeros(MOST * BLOCK, WIDTH, dtype=torch.int64)
        self.cache = RankCache(number, self.gpu, self.backing, BOOT, lambda blocks: (blocks - 1) * BLOCK)
        self.governor = Governor(self.gpu, FIRST, Claim(1 << 30))
        self.cache.serve(self.governor, lambda: None, (BOOT - 1) * BLOCK)


class Run(Engine):
    def __init__(self, kind, seed, hybrid):
        super().__init__(kind, FIRST, hybrid=hybrid, blocks=BOOT)
        self.random, self.ranks, self.sent, self.hits = random.Random(seed), [Rank(0), Rank(1)], [FIRST], 0
        self.names = map(str, itertools.count())
        self.scheduling.schedule = functools.partial(self.run, self.scheduling.schedule)
        self.calls = {"moves": 0, "stragglers": 0, "refusals": 0}

    def new_scheduling(self, knobs):
        self.resizer = Resizer(Blocks(self.scheduler), self.on_ranks, lambda tokens: tokens // BLOCK + 1, knobs)
        return Scheduling(self.scheduler, knobs, self.resizer)

    def on_ranks(self, method, *arguments):
        answers = [getattr(rank.cache, method)(*arguments) for rank in self.ranks]
        self.calls["refusals"] += 1 if method in ("check", "take") and any(answers) else 0
        if method == "settle":
            self.calls["stragglers"] += 1 if arguments[1] else 0
            self.calls["moves"] += 1 if arguments[2] else 0
        return answers

    def run(self, schedule):
        step = schedule()
        self.hits += sum(request.num_computed_tokens > 0 for request in step.scheduled_new_reqs)
        for name, count in step.num_scheduled_tokens.items():
            request, groups = self.scheduler.requests[name], self.scheduler.kv_cache_manager.get_block_ids(name)
            end = request.num_computed_tokens
            sums = torch.tensor([*itertools.accumulate(request.all_token_ids[:end], lambda a, b: (a * 31 + b) % 99991)])
            slots = (torch.tensor(groups[0])[:, None] * BLOCK + torch.arange(BLOCK)).flatten()[:end]
            for rank in self.ranks:
                backed = {block for span in rank.backing.spans for block in span}
                assert backed.issuperset(itertools.chain(*groups)), f"{name} has a block with no memory"
                assert (rank.slots[slots[: end - count]] == sums[: end - count, None] + 1).all(), f"{name} lost its KV"
                rank.slots[slots] = sums[:, None] + 1
        return step

    def request(self):
        rng = self.random
        parts = [random.Random(rng.randrange(3)).choices(range(3, 500), k=rng.randrange(1, 150)) for _ in range(2)]
        sampling = SamplingParams(max_tokens=rng.randrange(1, 40), ignore_eos=True)
        self.scheduler.add_request(
            Request(next(self.names), parts[0] + parts[1], sampling, None, block_hasher=self._hasher)
        )

    def change(self, blocks):
        version, tokens = self.sent[-1].version + 2, (blocks - 1) * BLOCK
        self.sent.append(dataclasses.replace(FIRST, version=version, kv_tokens=tokens))

    def deliver(self, knobs):
        if knobs.version > self.scheduling.knobs.version:
            self.scheduling.knobs = knobs
        self.resizer.apply(knobs)

    def act(self):
        rng, dice = self.random, self.random.random()
        if dice < 0.15 and len(self.scheduler.requests) < 12:
            self.request()
        elif dice < 0.22:
            self.change(rng.choice([LEAST, rng.randrange(LEAST, MOST)]))
        elif dice < 0.32:  # some never arrive, and some come late or twice
            self.deliver(rng.choice(self.sent[-3:]))
        elif dice < 0.35:
            rng.choice(self.ranks).gpu.outside = rng.choice([0, 0, 1 << 30])
        else:
            self.step()
        first, second = (rank.governor.cache for rank in self.ranks)
        assert first == second and self.ranks[0].backing.size_bytes == (first.kv_tokens + BLOCK) * WIDTH * 8

    def finish(self):
        """All requests end, the last size is reached, and no block is lost."""
        self.change(LEAST)
        for rank in self.ranks:
            rank.gpu.outside = 0
        self.deliver(self.sent[-1])
        for _ in range(2000):
            if not self.scheduler.requests:
                break
            self.step()
        self.step()
        pool = self.scheduler.kv_cache_manager.block_pool
        assert not self.scheduler.requests and self.ranks[0].governor.cache.kv_tokens == (LEAST - 1) * BLOCK
        assert sorted(block.block_id for block in pool.free_block_queue.get_all_free_blocks()) == [*range(1, LEAST)]
        assert pool.get_usage() == 0 and self.scheduler.reset_prefix_cache()


def a_window_needs_few_more_blocks():
    more = []
    for window in (0, 64):
        engine = Engine(Scheduler, KNOBS, window=window)
        engine.decoding(1)
        more.append(Blocks(engine.scheduler).needed_blocks())
    return [] if 4 <= more[1] - more[0] <= 6 else [f"with no window and with one, a request needs {more} blocks"]


def new_blocks_go_after_empty_ones_and_before_cached_ones():
    engine = Engine(Scheduler, KNOBS, blocks=20)
    engine.add("cached", 4 * BLOCK)
    engine.chunks_of("cached")
    Blocks(engine.scheduler).extend(30)
    free = engine.scheduler.kv_cache_manager.block_pool.free_block_queue.get_all_free_blocks()
    kinds = ["new" if block.block_id >= 20 else "cached" if block.block_hash else "empty" for block in free]
    return [] if kinds == ["empty"] * 15 + ["new"] * 10 + ["cached"] * 4 else [f"they are handed out as {kinds}"]


def main():
    init_none_hash(sha256)
    for case in (a_window_needs_few_more_blocks, new_blocks_go_after_empty_ones_and_before_cached_ones):
        print(json.dumps({"case": case.__name__, "problems": case()}), flush=True)
    torch.set_num_threads(1)
    for kind, hybrid in itertools.product((Scheduler, AsyncScheduler), (False, True)):
        problems, seen = [], set()
        for seed in range(2):
            try:
                run = Run(kind, seed, hybrid)
                for _ in range(350):
                    run.act()
                run.finish()
                seen |= {name for name, count in {**run.calls, "hits": run.hits}.items() if count}
            except Exception:
                problems.append(f"seed {seed}: {traceback.format_exc(limit=-3)}")
        problems += [f"no {name} came up" for name in {"moves", "stragglers", "refusals", "hits"} - seen]
        print(json.dumps({"case": f"{kind.__name__}, hybrid {hybrid}", "problems": problems}), flush=True)


if __name__ == "__main__":
    main()
