"""Seeded kills, resizes, NaN, flushes and damage on vLLM's real scheduler, two ranks' real memory and the agent's real
holder. In place of a model, each token leaves a checksum of its prefix and of the weights in the cache. The second rank
lags behind, so a kill finds the ranks at different steps. Prints a JSON line for each case."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import random

import torch
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_block_hash, init_none_hash
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from tests.support.allocator import ModelGpu
from tests.support.in_engine.kept_runs import SeededRun
from tests.support.in_engine.vllm_scheduler import KNOBS, Engine
from tidegate.adapters.keeping.kept_cache import KeptCache
from tidegate.adapters.memory.governor import Governor
from tidegate.adapters.nans.ladder import Ladder, Remedy
from tidegate.adapters.protocol.messages import Claim
from tidegate.adapters.resizing.backing import Segment
from tidegate.adapters.resizing.resizer import Resizer
from tidegate.adapters.vllm.block_pool import Blocks
from tidegate.adapters.vllm.keeping import adoption
from tidegate.adapters.vllm.keeping import rank as keeping_rank
from tidegate.adapters.vllm.keeping.entries import ENTRY_WORDS
from tidegate.adapters.vllm.nans import NanCheck
from tidegate.adapters.vllm.scheduling import Scheduling

BLOCK, WIDTH, LAYERS = 16, 24, 2  # so a layer's block is three quarters of a page
LEAST, MOST = 60, 200
NAN = -1


class Killed(Exception):
    pass


def tokens_in(blocks):
    return (blocks - 1) * BLOCK


class Rank:
    def __init__(self, number, settings, knobs, blocks):
        self.gpu, self.queue = ModelGpu(1 << 30), collections.deque()
        self.kept = KeptCache(settings, number, lambda: self.gpu, lambda: None)
        self.kept.open(str)
        self.backing = self.kept.new_backing(self.kept.choose_addresses(MOST, blocks))
        self.kept.choose_layout("the only one")
        size = BLOCK * WIDTH * 8
        whole = self.backing.add(LAYERS * MOST * size, [Segment(layer * MOST * size, size) for layer in range(LAYERS)])
        self.slots = whole.view(torch.int64).view(LAYERS, MOST * BLOCK, WIDTH)
        self.cache = self.kept.new_cache(self.backing, blocks, tokens_in, ENTRY_WORDS)
        if self.cache.unmapped_bytes:
            self.slots.fill_(NAN)  # as a warm-up may
        self.cache.serve(Governor(self.gpu, knobs, Claim(1 << 30)), lambda: None, tokens_in(blocks))

    def catch_up(self):
        while self.queue:
            self.queue.popleft()()


class Generation(Engine):
    """It stands in for vLLM's core too."""

    def __init__(self, run):
        self.run, self.random, blocks = run, run.random, run.random.randrange(LEAST, MOST)
        knobs = dataclasses.replace(KNOBS, chunk_tokens=64, kv_tokens=tokens_in(blocks))
        settings = run.next_settings("vllm")
        self.ranks = [Rank(number, settings, knobs, blocks) for number in (0, 1)]
        self.in_flight, self.may_die = collections.deque(), False
        super().__init__(run.kind, knobs, blocks=blocks, window=run.window)
        self.may_die = True

    def new_scheduling(self, knobs):
        adoption.adopt(self)
        self.check_adopted()

        def on_ranks(*arguments):
            return self.collective_rpc("tidegate_resize", args=arguments)

        self.resizer = Resizer(Blocks(self.scheduler), on_ranks, lambda tokens: tokens // BLOCK + 1, knobs)
        self.scheduler.update_from_output = NanCheck(self, Ladder(False)).update_from_output
        return Scheduling(self.scheduler, knobs, self.resizer)

    def check_adopted(self):
        pool = self.scheduler.kv_cache_manager.block_pool
        self.adopted = {block.block_hash for block in pool.blocks if block.block_hash}
        for block, rank in itertools.product(pool.blocks, self.ranks):
            content = rank.slots[:, block.block_id * BLOCK : (block.block_id + 1) * BLOCK]
            expected = self.run.contents[get_block_hash(block.block_hash)][:, None] if block.block_hash else 0
            assert (content == expected).all(), f"block {block.block_id} is adopted with other content"
        self.run.count("changed blocks", self.ranks[0].kept.state.adoption.changed_blocks)

    def collective_rpc(self, method, args=()):
        answers = []
        for rank in self.ranks:
            rank.catch_up()
            if self.may_die and self.random.random() < 0.04:
                self.run.count("kills in a call")
                raise Killed
            answers.append(self.answer(rank, method, args))
        return answers

    def answer(self, rank, method, args):
        if method == "tidegate_on_nan":
            if args[0] == Remedy.RESTART:
                raise Killed
            return rank.cache.zero([0, *args[2]])
        if method == "tidegate_kept":
            self.run.count("moves at adoption", args[0] == "adopt" and args[2])
            return keeping_rank.answer(rank.kept, *args)
        return getattr(rank.cache, args[0])(*args[1:]) if method == "tidegate_resize" else None

    def step(self):
        """Launch a step, and take the oldest result once as many are in flight as this kind of scheduler has."""
        step, manager = self.scheduling.schedule(), self.scheduler.kv_cache_manager
        writes, nans = [], {}
        for name, count in step.num_scheduled_tokens.items():
            request = self.scheduler.requests[name]
            end = request.num_computed_tokens
            content = self.run.content_of(request, end)
            if self.random.random() < 0.004:
                content[end - count] = NAN
            for blocks in manager.get_block_ids(name):
                slots = (torch.tensor(blocks)[:, None] * BLOCK + torch.arange(BLOCK)).flatten()[:end]
                writes.append((name, slots, content, end - count))
        for new in step.scheduled_new_reqs:
            first = manager.block_pool.blocks[new.block_ids[0][0]]
            self.run.count("hits on kept blocks", new.num_computed_tokens and first.block_hash in self.adopted)
        for rank in self.ranks:
            rank.queue.append(functools.partial(self.forward, rank, writes, nans))
            if published := getattr(step, "tidegate_published", None):
                rank.queue.append(functools.partial(keeping_rank.publish, rank.kept, *published))
        self.ranks[0].catch_up()
        names = list(step.num_scheduled_tokens)
        answer = {"sampled_token_ids": [[] if self.scheduler.requests[n].is_prefill_chunk else [5] for n in names]}
        if "req_id_to_index" in {field.name for field in dataclasses.fields(ModelRunnerOutput)}:
            answer["req_id_to_index"] = {name: index for index, name in enumerate(names)}
        self.in_flight.append((step, ModelRunnerOutput(names, num_nans_in_logits=dict(nans), **answer)))
        self.run.count("NaN", nans)
        if nans and self.random.random() < 0.3:  # its client leaves just then, so it gets no remedy
            self.scheduler.finish_requests(list(nans), RequestStatus.FINISHED_ABORTED)
        if len(self.in_flight) > (self.run.kind is AsyncScheduler):
            requests = list(self.scheduler.requests.values())
            self.scheduler.update_from_output(*self.in_flight.popleft())
            for request in requests:  # its new token may have completed a hash
                self.run.content_of(request, 0)

    def forward(self, rank, writes, nans):
        for name, slots, content, start in writes:
            earlier = rank.slots[:, slots[:start]][:, slots[:start] >= BLOCK]  # a window has given up the others
            if (earlier == NAN).any() or (content == NAN).any():
                nans[name], content = 1, torch.full_like(content, NAN)
            rank.slots[:, slots[start:]] = content[start:, None]

    def request(self):
        rng = self.random
        parts = [random.Random(rng.randrange(4)).choices(range(3, 500), k=rng.randrange(1, 150)) for _ in range(2)]
        sampling = SamplingParams(max_tokens=rng.randrange(1, 20), ignore_eos=True)
        request = Request(next(self.run.names), parts[0] + parts[1], sampling, None, block_hasher=self._hasher)
        self.scheduler.add_request(request)

    def change_weights(self):
        """An operator flushes the cache of an idle engine, and gives it other weights in some way that nobody sees."""
        while self.scheduler.requests:
            self.step()
        for _ in range(3):
            self.step()
        assert self.scheduler.reset_prefix_cache()
        self.run.count("flushes")
        self.run.new_weights()

    def act(self):
        rng, dice = self.random, self.random.random()
        if dice < 0.15 and len(self.scheduler.requests) < 4:
            self.request()
        elif dice < 0.19:
            version, tokens = self.scheduling.knobs.version + 2, tokens_in(rng.randrange(LEAST, MOST))
            self.scheduling.knobs = dataclasses.replace(self.scheduling.knobs, version=version, kv_tokens=tokens)
            self.resizer.apply(self.scheduling.knobs)
        elif dice < 0.2 and self.scheduler.requests:
            self.scheduler.finish_requests(rng.choice([*self.scheduler.requests]), RequestStatus.FINISHED_ABORTED)
        elif dice < 0.203:
            self.change_weights()
        elif dice < 0.205:
            self.collective_rpc("reload_weights")
            self.run.new_weights()
            raise Killed
        elif dice < 0.225:
            raise Killed
        elif dice < 0.4:
            self.ranks[1].catch_up()
        else:
            self.step()

    def damage(self):
        """Flip a bit in the first blocks or in their rows of the index, once the generation has died."""
        whole, segments = self.random.choice(self.random.choice(self.ranks).backing.tensors)
        offset_bytes, block_bytes = self.random.choice(segments)
        whole[offset_bytes + self.random.randrange(LEAST * block_bytes)] ^= 1 << self.random.randrange(8)


class Run(SeededRun):
    events = frozenset(
        {"hits on kept blocks", "moves at adoption", "changed blocks", "kills in a call", "NaN", "flushes"}
    )

    def __init__(self, kind, window, seed):
        super().__init__(seed)
        self.kind, self.window, self.contents = kind, window, {}

    def new_weights(self):
        self.weights, self.contents = self.weights + 1, {}

    def content_of(self, request, end):
        """Return what the request's tokens leave in the cache, and note that for each of its blocks."""
        tokens = [*request.all_token_ids, *[5] * 20]  # the last are not sampled yet
        sums = torch.tensor([*itertools.accumulate(tokens, lambda a, b: (a * 31 + b) % 99991)]) + 1
        sums += self.weights << 20
        self.contents.update(zip(request.block_hashes, sums.split(BLOCK), strict=False))
        return sums[:end].clone()

    def generation(self):
        generation = Generation(self)
        with contextlib.suppress(Killed):
            while True:
                generation.act()
        for _ in range(self.random.randrange(4)):
            generation.damage()


def main():
    init_none_hash(sha256)
    torch.set_num_threads(1)
    for seed, (kind, window) in enumerate(itertools.product((Scheduler, AsyncScheduler), (0, 32))):
        Run(kind, window, seed).report(f"{kind.__name__}, window {window}", 80)


if __name__ == "__main__":
    main()
