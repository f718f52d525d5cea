"""Seeded kills, evictions, NaN, flushes and damage on SGLang's real prefix
cache and allocator, two ranks' real memory and the agent's real holder. In place of a model, each token leaves a
checksum of its prefix and of the weights, one step after its chunk has entered the prefix cache."""

import collections
import functools
import itertools
import json
import os
import random
import tempfile
import threading
import traceback
from array import array
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from tests.support.allocator import ModelGpu
from tidegate.adapters.keeping.kept_cache import KeptCache
from tidegate.adapters.memory.governor import Governor
from tidegate.adapters.protocol.keeping import Keep, cache_shelf
from tidegate.adapters.protocol.messages import Claim, Knobs
from tidegate.adapters.protocol.settings import Settings
from tidegate.adapters.resizing.backing import Segment
from tidegate.adapters.sglang import targets, without_kernels
from tidegate.adapters.sglang.keeping import adoption, runs
from tidegate.workers.agent.holder import Holder

without_kernels.install()
import torch  # noqa: E402
from sglang.srt import runtime_context  # noqa: E402
from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator  # noqa: E402
from sglang.srt.mem_cache.allocator.token import TokenToKVPoolAllocator  # noqa: E402
from sglang.srt.mem_cache.cache_init_params import CacheInitParams  # noqa: E402
from sglang.srt.mem_cache.kv.plan import TREE_TOKEN, TreeSlot  # noqa: E402
from sglang.srt.mem_cache.memory_pool import ReqToTokenPool  # noqa: E402
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache  # noqa: E402
from sglang.srt.server_args import ServerArgs  # noqa: E402

LEAST_TOKENS, MOST_TOKENS, WIDTH, NAN = 120, 400, 3, -1
PLAIN = SimpleNamespace(
    input_embeds=None, positional_embed_overrides=None, multimodal_inputs=None, bidir_prefix_len=-1, lora_id=None
)
EVENTS = {"adopted tokens", "changed pages", "evictions", "NaN", "flushes"}


def content_of(tokens, weights):
    sums = itertools.accumulate(tokens, lambda a, b: (a * 31 + b) % 99991)
    return torch.tensor([*sums], dtype=torch.int64)[:, None] + 1 + (weights << 20)


class Rank:
    """It stands in for SGLang's scheduler too."""

    def __init__(self, number, settings, page_tokens, tokens, gather):
        gpu, pages, most_pages = ModelGpu(1 << 30), tokens // page_tokens + 1, MOST_TOKENS // page_tokens + 1
        self.kept, self.gather = KeptCache(settings, number, lambda: gpu, lambda: None), gather
        self.kept.open(str)
        self.backing = self.kept.new_backing(self.kept.choose_addresses(most_pages, pages))
        size = page_tokens * WIDTH * 8
        tensors = [self.backing.add(most_pages * size, [Segment(0, size)]) for _ in ("keys", "values")]
        self.slots = [tensor.view(torch.int64).view(-1, WIDTH) for tensor in tensors]
        cache = self.kept.new_cache(self.backing, pages, lambda n: (n - 1) * page_tokens, runs.entry_words(page_tokens))
        cache.serve(Governor(gpu, Knobs(2, 64, 0, 0, 0, 0), Claim(1 << 30)), lambda: None, tokens)
        kind = TokenToKVPoolAllocator if page_tokens == 1 else PagedTokenToKVPoolAllocator
        sizes = (tokens,) if page_tokens == 1 else (tokens, page_tokens)
        self.token_to_kv_pool_allocator = self.allocator = kind(*sizes, torch.bfloat16, "cpu", None, False)
        slots = (TreeSlot(component="FULL", family=TREE_TOKEN),)
        parameters = CacheInitParams(
            False, ReqToTokenPool(2, 64, "cpu", False), self.allocator, page_tokens, tree_slots=slots
        )
        self.tree_cache, self.inflight_steps, self.forward_ct = UnifiedRadixCache(parameters), collections.deque(), 0

    def adopt(self):
        self.publisher = adoption.adopt(self.kept, self)
        self.hooks = self.publisher.hooks()

    def match(self, tokens):
        match = self.tree_cache.match_prefix(targets.LOOK_UP.load()(targets.TREE_KEY.load()(tokens)))
        return self.tree_cache.path_device_indices(match.last_device_node)

    def evict(self, tokens):
        self.tree_cache.evict(targets.EVICTION.call(num_tokens=tokens))

    def launch(self, tokens, content):
        """Schedule a step that computes what the cache lacks of those tokens."""
        self.hooks[targets.NEXT_BATCH](lambda scheduler: None, self)
        if self.allocator.available_size() < len(tokens):
            self.evict(len(tokens))
        cached = self.match(tokens)
        new = self.allocator.alloc(len(tokens) - len(cached)) if len(cached) < len(tokens) else cached[:0]
        self.forward_ct += 1
        batch = SimpleNamespace(forward_iter=self.forward_ct)
        self.inflight_steps.append(SimpleNamespace(batch=batch, slots=new.clone(), content=content[len(cached) :]))
        key, value = targets.TREE_KEY.load()(tokens), torch.cat([cached, new])
        insertion = targets.INSERTION.call(key=key, value=value, prev_prefix_len=len(cached))
        insert = functools.partial(self.hooks[targets.INSERT], UnifiedRadixCache.insert)
        self.hooks[targets.CACHE_REQUEST](lambda tree, request: insert(tree, insertion), self.tree_cache, PLAIN)

    def finish(self):
        step = self.inflight_steps.popleft()
        for slots in self.slots:
            slots[step.slots] = step.content
        if (step.content == NAN).any():
            self.publisher.on_nan()

    def flush(self):
        while self.inflight_steps:
            self.finish()
        self.hooks[targets.RESET_TREE](UnifiedRadixCache.reset, self.tree_cache)
        self.allocator.clear()


class Run:
    def __init__(self, page_tokens, seed, folder):
        self.page_tokens, self.random, self.folder = page_tokens, random.Random(seed), folder
        self.holder, self.names, self.seen, self.weights, self.prompts = Holder(), itertools.count(), set(), 0, set()

    def count(self, event, happened=True):
        if happened:
            self.seen.add(event)

    def boot(self):
        adopts = all(self.holder.label(cache_shelf(rank)) for rank in (0, 1))
        if not adopts:
            self.holder.clear()
        path = f"{self.folder}/{next(self.names)}"
        settings = Settings("sglang", "cpu", path, (), None, 10, keep=Keep("", "fingerprint", adopts))
        self.holder.listen(settings.holder_path)
        answers, barrier = [None, None], threading.Barrier(2, timeout=20)

        def gather(number, answer):
            barrier.wait()
            answers[number] = answer
            barrier.wait()
            return list(answers)

        tokens = self.random.randrange(LEAST_TOKENS, MOST_TOKENS, self.page_tokens)
        ranks = [Rank(n, settings, self.page_tokens, tokens, functools.partial(gather, n)) for n in (0, 1)]
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(Rank.adopt, ranks))
        return ranks

    def check(self, ranks):
        """Every page of the prefix cache lies on the way of some prompt, and holds what that prompt has put there."""
        reached = set()
        for prompt in self.prompts:
            slots, others = (rank.match(array("q", prompt)) for rank in ranks)
            assert slots.equal(others), "the ranks have adopted different pages"
            expected = content_of(prompt, self.weights)[: len(slots)]
            for tensor in (tensor for rank in ranks for tensor in rank.slots):
                assert (tensor[slots] == expected).all(), "a page is adopted with other content"
            reached.update(slots.tolist())
        allocator, outcome = ranks[0].allocator, ranks[0].kept.state.adoption
        assert len(reached) == outcome.tokens == allocator.size - allocator.available_size(), "a page is lost"
        self.count("adopted tokens", outcome.tokens)
        self.count("changed pages", outcome.changed_blocks)

    def serve(self, ranks):
        rng = self.random
        while (dice := rng.random()) > 0.06:
            if dice < 0.07:
                self.count("flushes")
                list(map(Rank.flush, ranks))
                self.weights += 1
                continue
            parts = [random.Random(rng.randrange(3)).choices(range(3, 6), k=4 * rng.randrange(1, 5)) for _ in range(3)]
            prompt = tuple(itertools.chain(*parts[: rng.randrange(1, 4)]))
            self.prompts.add(prompt)
            content, has_nan = content_of(prompt, self.weights), dice < 0.1
            self.count("NaN", has_nan)
            self.count("evictions", dice > 0.85)
            for rank in ranks:
                if dice > 0.85:
                    rank.evict(24)
                rank.launch(array("q", prompt), torch.full_like(content, NAN) if has_nan else content)
                if rank is ranks[0] and rng.random() < 0.03:  # the second dies a step behind
                    return
                if len(rank.inflight_steps) > 1:
                    rank.finish()

    def generations(self, count):
        for _ in range(count):
            self.check(ranks := self.boot())
            self.serve(ranks)
            whole, ((_, page_bytes),) = self.random.choice(self.random.choice(ranks).backing.tensors)
            whole[self.random.randrange(LEAST_TOKENS // self.page_tokens * page_bytes)] ^= 1 << self.random.randrange(8)
        self.holder.clear()


def main():
    settings = ServerArgs(model_path=os.environ["MODEL"], device="cpu", attention_backend="torch_native")
    runtime_context.publish(settings, role="scheduler", ranks=runtime_context.SpawnRanks(world_rank=0, gpu_id=0))
    adoption._on_all_ranks = lambda scheduler, answer: scheduler.gather(answer)  # the ranks are threads here
    torch.set_num_threads(1)
    for page_tokens in (1, 4):
        with tempfile.TemporaryDirectory() as folder:
            run = Run(page_tokens, page_tokens, folder)
            try:
                run.generations(60)
                problems = [f"no {event} came up" for event in EVENTS - run.seen]
            except Exception:
                problems = [traceback.format_exc(limit=-4)]
        print(json.dumps({"case": f"pages of {page_tokens}", "problems": problems}), flush=True)


if __name__ == "__main__":
    main()
