"""Seeded kills, evictions, NaN, flushes and damage on SGLang's real prefix cache, pools and allocators, two ranks' real
memory and the agent's real holder. In place of a model, each token leaves a checksum of its prefix and of the weights,
one step after its chunk has entered the prefix cache. So does it in a window, and a prompt's last one in a state."""

import collections
import functools
import itertools
import os
import random
import threading
from array import array
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import NamedTuple

from tests.support.allocator import ModelGpu
from tests.support.in_engine.kept_runs import SeededRun
from tidegate.adapters.keeping.kept_cache import KeptCache
from tidegate.adapters.memory.governor import Governor
from tidegate.adapters.patching.hooks import hooked
from tidegate.adapters.protocol.messages import Claim, Knobs
from tidegate.adapters.sglang import builds, targets, without_kernels
from tidegate.adapters.sglang.enlarging import Pools
from tidegate.adapters.sglang.keeping import adoption, entries
from tidegate.adapters.sglang.keeping.publisher import DECODE_STEPS
from tidegate.adapters.sglang.keeping.tree import STATES, WINDOWS
from tidegate.adapters.sglang.windowed import WindowedPools

without_kernels.install()
import torch  # noqa: E402
from sglang.srt import runtime_context  # noqa: E402
from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator  # noqa: E402
from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator  # noqa: E402
from sglang.srt.mem_cache.allocator.token import TokenToKVPoolAllocator  # noqa: E402
from sglang.srt.mem_cache.cache_init_params import CacheInitParams  # noqa: E402
from sglang.srt.mem_cache.kv import plan  # noqa: E402
from sglang.srt.mem_cache.kv.alloc.demand import KVDemand  # noqa: E402
from sglang.srt.mem_cache.kv.plan import TreeSlot  # noqa: E402
from sglang.srt.mem_cache.memory_pool import HybridReqToTokenPool, MHATokenToKVPool, ReqToTokenPool  # noqa: E402
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool  # noqa: E402
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType  # noqa: E402
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache  # noqa: E402
from sglang.srt.server_args import ServerArgs  # noqa: E402

LEAST_TOKENS, MOST_TOKENS, WINDOW, NAN = 120, 400, 8, -1
PLAIN = SimpleNamespace(
    **dict.fromkeys(("input_embeds", "positional_embed_overrides", "multimodal_inputs", "lora_id", "extra_key")),
    cache_salt=None,
    skip_radix_cache_insert=False,
    bidir_prefix_len=-1,
)
HEADS = {"dtype": torch.float32, "head_num": 1, "head_dim": 2, "device": "cpu", "enable_memory_saver": False}
STATE_SHAPE = SimpleNamespace(conv=[(2, 3)], temporal=(1, 2, 2), conv_slice_axis=0)
STATE = SimpleNamespace(
    shape=STATE_SHAPE,
    dtype=SimpleNamespace(conv=torch.float32, temporal=torch.float32),
    **dict.fromkeys(("is_kda", "is_mamba2_ssd"), False),
)


class Case(NamedTuple):
    page_tokens: int
    lookahead: int = 0
    side: str = ""


def content_of(tokens, weights, lookahead):
    sums = [*itertools.accumulate(tokens, lambda a, b: (a * 31 + b) % 99991)][lookahead:]
    return torch.tensor(sums, dtype=torch.float32) + 1 + (weights << 17)


class Rank:
    """It stands in for SGLang's scheduler too."""

    def __init__(self, number, settings, case, tokens, side_tokens, gather):
        self.case, self.gather, size = case, gather, case.page_tokens
        gpu, pages = ModelGpu(1 << 30), tokens // size + 1
        self.kept = KeptCache(settings, number, lambda: gpu, lambda: None)
        self.kept.open(str)
        self.backing = self.kept.new_backing(self.kept.choose_addresses(MOST_TOKENS // size + 1, pages))
        pools = Pools(self.kept, self.backing, tokens, size)
        with hooked({**pools.hooks(), **WindowedPools(pools).hooks()}):
            slots = self.make_pools(tokens, side_tokens)
        cache = self.kept.new_cache(self.backing, pages, lambda n: (n - 1) * size, entries.entry_words(size))
        cache.serve(Governor(gpu, Knobs(2, 64, 0, 0, 0, 0), Claim(1 << 30)), lambda: None, tokens)
        self.token_to_kv_pool_allocator = self.allocator
        parameters = CacheInitParams(
            *(False, self.req_to_token_pool, self.allocator, size, bool(case.lookahead)),
            tree_slots=(TreeSlot(component="FULL", family=plan.TREE_TOKEN), *slots),
            sliding_window_size=WINDOW if case.side == WINDOWS else None,
            enable_mamba_extra_buffer=case.side == STATES,
        )
        self.tree_cache, self.inflight_steps, self.forward_ct = UnifiedRadixCache(parameters), collections.deque(), 0
        self.running_batch, self.tp_group = SimpleNamespace(reqs=[]), SimpleNamespace(world_size=2)

    def make_pools(self, tokens, side_tokens):
        """Return the tree's slots beside that of its pages."""
        size, self.req_to_token_pool = self.case.page_tokens, ReqToTokenPool(2, 64, "cpu", False)
        if self.case.side == WINDOWS:
            layers = {"swa_attention_layer_ids": [0], "full_attention_layer_ids": [1]}
            pool = SWAKVPool(tokens, side_tokens, size, **layers, **HEADS)
            self.allocator = SWATokenToKVPoolAllocator(tokens, side_tokens, size, torch.float32, "cpu", pool, False)
            self.full, self.keys = self.allocator.full_attn_allocator, pool.full_kv_pool.k_buffer[0]
            self.of_side = pool.swa_kv_pool.v_buffer[0]
            return [TreeSlot(component=WINDOWS, family=plan.TREE_WINDOW, window=WINDOW)]
        kind = TokenToKVPoolAllocator if size == 1 else PagedTokenToKVPoolAllocator
        self.full = self.allocator = kind(*[tokens, size][: 1 + (size > 1)], torch.float32, "cpu", None, False)
        self.keys = MHATokenToKVPool(tokens, size, layer_num=1, **HEADS).k_buffer[0]
        if not self.case.side:
            return []
        self.req_to_token_pool = HybridReqToTokenPool(
            size=2,
            mamba_size=side_tokens // 8,
            mamba_spec_state_size=2,
            row_width=64,
            device="cpu",
            cache_params=STATE,
            mamba_layer_ids=[0, 1],
            enable_memory_saver=False,
            enable_mamba_extra_buffer=True,
        )
        self.allocator.state = self.req_to_token_pool.state
        self.of_side = self.req_to_token_pool.mamba_pool.mamba_cache.temporal[1].flatten(2)
        return [TreeSlot(component=STATES, family=plan.TREE_STATE, checkpoint_interval=4)]

    def adopt(self):
        self.publisher = adoption.adopt(self.kept, self)
        self.hooks = self.publisher.hooks()

    def key(self, tokens):
        return targets.TREE_KEY.load()(array("q", tokens), is_bigram=bool(self.case.lookahead))

    def match(self, tokens):
        """Return the node and the slots of a hit."""
        match = self.tree_cache.match_prefix(targets.LOOK_UP.load()(self.key(tokens)))
        return match.last_device_node, self.tree_cache.path_device_indices(match.last_device_node)

    def side_of_hit(self, node, slots):
        """Return the rows of the side that a hit reads, each for one of its last tokens."""
        if self.case.side == WINDOWS:
            return self.allocator.full_to_swa_index_mapping[slots[-WINDOW:]]
        return self.tree_cache.tree_core.get_component_device_value(node, ComponentType.MAMBA)

    def evict(self, tokens=0, of_side=0):
        self.tree_cache.evict(targets.EVICTION.call(num_tokens=tokens, mamba_num=self.case.side == STATES and of_side))
        if self.case.side == WINDOWS and of_side:
            demand = dict.fromkeys(self.allocator.window_pool_names(), self.allocator.swa_available_size() + of_side)
            self.tree_cache.evict_for_alloc(KVDemand(window_tokens=demand))

    def launch(self, tokens, content):
        """Schedule a step that computes what the cache lacks of those tokens."""
        self.hooks[targets.NEXT_BATCH](lambda scheduler: None, self)
        side, count = self.case.side, len(content)
        if self.full.available_size() < count:
            self.evict(count)
        if side == WINDOWS and self.allocator.swa_available_size() < count:
            self.evict(of_side=count)
        if side == STATES and not self.req_to_token_pool.mamba_allocator.available_size():
            self.evict(of_side=1)
        cached = self.match(tokens)[1]
        if len(cached) == count:
            return
        new = self.full.alloc(count - len(cached))
        writes = [(self.keys, new.clone(), content[len(cached) :])]
        insertion = targets.INSERTION.call(key=self.key(tokens), value=torch.cat([cached, new]))
        insertion.prev_prefix_len = len(cached)
        if side == WINDOWS:
            in_window = new[-2 * WINDOW :]
            window_slots = self.allocator.swa_attn_allocator.alloc(len(in_window))
            self.allocator.set_full_to_swa_mapping(in_window, window_slots)
            insertion.set_evicted_seqlen(ComponentType.SWA, count - len(in_window))
            writes.append((self.of_side, window_slots.clone(), content[-len(in_window) :]))
        elif side == STATES:
            insertion.mamba_value = self.req_to_token_pool.mamba_allocator.alloc(1)
            writes.append((self.of_side, insertion.mamba_value.clone(), content[-1:]))
        self.forward_ct += 1
        self.inflight_steps.append(SimpleNamespace(batch=SimpleNamespace(forward_iter=self.forward_ct), writes=writes))
        insert = functools.partial(self.hooks[targets.INSERT], UnifiedRadixCache.insert)
        self.hooks[targets.CACHE_REQUEST](lambda tree, request: insert(tree, insertion), self.tree_cache, PLAIN)

    def decode(self, tokens, content, is_retracted):
        """Run a request whose pages never reach the prefix cache. If it is retracted, others write to them."""
        while self.inflight_steps:
            self.finish()
        self.evict(max(0, len(content) - self.full.available_size()))
        cached = self.match(tokens[:-1])[1]
        new = self.full.alloc(len(content) - len(cached)) if len(cached) < len(content) else cached[:0]
        self.req_to_token_pool.req_to_token[1, : len(content)] = torch.cat([cached, new])
        kv = SimpleNamespace(holds_kv=True, req_pool_idx=1, cache_protected_len=len(cached), kv_committed_len=64)
        request = SimpleNamespace(**vars(PLAIN), kv=kv, beam_group=None, retraction_count=0, finished=bool)
        request.origin_input_ids, request.output_ids, request.seqlen = tokens[:2], tokens[2:], len(tokens)
        self.running_batch.reqs, self.forward_ct = [request], (self.forward_ct // DECODE_STEPS + 1) * DECODE_STEPS
        writes = [(self.keys, new, content[len(cached) :] + is_retracted)]
        self.inflight_steps.append(SimpleNamespace(batch=SimpleNamespace(forward_iter=self.forward_ct), writes=writes))
        self.hooks[targets.NEXT_BATCH](lambda scheduler: None, self)
        request.retraction_count += is_retracted
        self.finish()
        self.hooks[targets.NEXT_BATCH](lambda scheduler: None, self)
        self.running_batch.reqs = []
        self.full.free(new)

    def finish(self):
        for tensor, slots, content in self.inflight_steps.popleft().writes:
            tensor[slots] = content[:, None, None]
            if (content == NAN).any():
                self.publisher.on_nan()

    def flush(self):
        while self.inflight_steps:
            self.finish()
        self.hooks[targets.RESET_TREE](UnifiedRadixCache.reset, self.tree_cache)
        self.allocator.clear()
        self.req_to_token_pool.clear()


class Run(SeededRun):
    events = frozenset({"adopted tokens", "changed pages", "evictions", "NaN", "flushes"})

    def __init__(self, case, seed):
        super().__init__(seed)
        self.case, self.prompts = case, set()

    def boot(self):
        settings, answers, barrier = self.next_settings("sglang"), [None, None], threading.Barrier(2, timeout=20)

        def gather(number, answer):
            barrier.wait()
            answers[number] = answer
            barrier.wait()
            return list(answers)

        sizes = self.random.randrange(LEAST_TOKENS, MOST_TOKENS, 4), self.random.randrange(80, 160, 4)
        ranks = [Rank(number, settings, self.case, *sizes, functools.partial(gather, number)) for number in (0, 1)]
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(Rank.adopt, ranks))
        return ranks

    def check(self, ranks):
        """Every page of the prefix cache lies on the way of some hit, and holds what that prompt has put there."""
        reached = set()
        for prompt in self.prompts:
            hits = [rank.match(prompt) for rank in ranks]
            assert hits[0][1].equal(hits[1][1]), "the ranks have adopted different pages"
            for rank, (node, slots) in zip(ranks, hits, strict=True):
                expected = content_of(prompt, self.weights, self.case.lookahead)[: len(slots), None, None]
                assert (rank.keys[slots] == expected).all(), "a page is adopted with other content"
                if self.case.side and len(slots):
                    rows = rank.side_of_hit(node, slots)
                    assert (rank.of_side[rows] == expected[-len(rows) :]).all(), "the side has other content"
                reached.update(slots.tolist())
        rank, outcome = ranks[0], ranks[0].kept.state.adoption
        assert outcome.tokens == rank.tree_cache.full_evictable_size(), "a page is lost"
        assert len(reached) == outcome.tokens or self.case.side == WINDOWS  # a part of a window gives no hit
        if self.case.side == WINDOWS:
            in_use = rank.allocator.size_swa - rank.allocator.swa_available_size()
            assert in_use == rank.tree_cache.window_evictable_size(*rank.allocator.window_pool_names())
        elif self.case.side == STATES:
            states = rank.req_to_token_pool.mamba_allocator
            assert states.size - states.available_size() == rank.tree_cache.mamba_evictable_size()
        rank.tree_cache.sanity_check()
        self.count("adopted tokens", reached)
        self.count("changed pages", outcome.changed_blocks)

    def serve(self, ranks):
        rng, lookahead = self.random, self.case.lookahead
        while (dice := rng.random()) > 0.06:
            if dice < 0.07:
                self.count("flushes")
                list(map(Rank.flush, ranks))
                self.weights += 1
                continue
            parts = [random.Random(rng.randrange(3)).choices(range(3, 6), k=4 * rng.randrange(1, 5)) for _ in range(3)]
            prompt = (*itertools.chain(*parts[: rng.randrange(1, 4)]), *rng.choices(range(3, 6), k=lookahead))
            self.prompts.add(prompt)
            content, has_nan = content_of(prompt, self.weights, lookahead), dice < 0.1
            if 0.1 < dice < 0.25 and not self.case.side:
                for rank in ranks:
                    rank.decode(prompt if lookahead else (*prompt, 3), content, is_retracted=dice < 0.15)
                continue
            self.count("NaN", has_nan)
            self.count("evictions", dice > 0.85)
            for rank in ranks:
                if dice > 0.85:
                    rank.evict(24, of_side=2)
                rank.launch(prompt, torch.full_like(content, NAN) if has_nan else content)
                if rank is ranks[0] and rng.random() < 0.03:  # the second dies a step behind
                    return
                if len(rank.inflight_steps) > 1:
                    rank.finish()

    def generation(self):
        self.check(ranks := self.boot())
        self.serve(ranks)
        for backing in self.random.choice(ranks).backing.with_side():
            rows = self.random.choice(backing._rows)
            rows[self.random.randrange(10), self.random.randrange(rows.shape[1])] ^= 1 << self.random.randrange(8)


def set_up():
    settings = ServerArgs(model_path=os.environ["MODEL"], device="cpu", attention_backend="torch_native")
    runtime_context.publish(settings, role="scheduler", ranks=runtime_context.SpawnRanks(world_rank=0, gpu_id=0))
    builds.on_all_ranks = lambda scheduler, answer: scheduler.gather(answer)  # the ranks are threads here
    torch.set_num_threads(1)


def main():
    set_up()
    cases = (Case(1), Case(4, lookahead=1), Case(1, side=STATES), Case(4, side=WINDOWS), Case(1, 1, WINDOWS))
    for seed, case in enumerate(cases):
        Run(case, seed).report(str(case), 50)


if __name__ == "__main__":
    main()
