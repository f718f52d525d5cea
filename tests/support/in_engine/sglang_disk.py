"""The disk and the kept cache on SGLang's real pools, prefix cache and linker, for the models that need a GPU.

In place of a model, each block of a prompt gets random bytes. A hit must find them again in every tensor that it reads.
"""

import collections
import functools
import json
import multiprocessing
import os
import random
import tempfile
import time
import traceback
from array import array
from types import SimpleNamespace

from tests.support.allocator import ModelGpu
from tests.support.in_engine.sglang_kept import STATE
from tidegate.adapters.keeping import proven
from tidegate.adapters.keeping.kept_cache import KeptCache
from tidegate.adapters.memory.governor import Governor
from tidegate.adapters.protocol.keeping import Keep
from tidegate.adapters.protocol.messages import Claim, Knobs
from tidegate.adapters.protocol.settings import DiskSettings, Settings
from tidegate.adapters.sglang import reserving, targets, without_kernels
from tidegate.adapters.sglang.disk import tier
from tidegate.adapters.sglang.keeping import adoption
from tidegate.adapters.sglang.keeping.tree import STATES, WINDOWS, Tree
from tidegate.workers.agent.holder import Holder

without_kernels.install()
import torch  # noqa: E402
from sglang.srt import runtime_context  # noqa: E402
from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator  # noqa: E402
from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator  # noqa: E402
from sglang.srt.mem_cache.cache_init_params import CacheInitParams  # noqa: E402
from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool  # noqa: E402
from sglang.srt.mem_cache.kv import plan  # noqa: E402
from sglang.srt.mem_cache.memory_pool import (  # noqa: E402
    HybridLinearKVPool,
    HybridReqToTokenPool,
    MHATokenToKVPool,
    ReqToTokenPool,
)
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType  # noqa: E402
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache  # noqa: E402
from sglang.srt.server_args import ServerArgs  # noqa: E402

PAGES, PROMPT_PAGES, WINDOW_TOKENS = 64, 6, 128
ON_CPU = {"device": "cpu", "enable_memory_saver": False}
HEADS = {"dtype": torch.bfloat16, "head_num": 1, "head_dim": 8, **ON_CPU}


class Drafted:
    """With EAGLE, a page is named by pairs of tokens."""

    page_tokens, lookahead, side, replays = 16, 1, "", False

    def make(self, tokens):
        self.table, self.slots = ReqToTokenPool(2, 64, "cpu", False), []
        self.pools = [MHATokenToKVPool(tokens, self.page_tokens, layer_num=layers, **HEADS) for layers in (2, 1)]
        self.allocator = PagedTokenToKVPoolAllocator(tokens, self.page_tokens, torch.bfloat16, "cpu", None, False)

    def page_rows(self):
        buffers = [buffer for pool in self.pools for buffer in (*pool.k_buffer, *pool.v_buffer)]
        return [by_block(buffer, self.page_tokens) for buffer in buffers]

    def side_rows(self):
        return []


class Hybrid:
    """As Qwen3-Next."""

    page_tokens, lookahead, side, replays = 64, 0, STATES, False

    def make(self, tokens):
        states = {"mamba_size": 12, "mamba_spec_state_size": 2, "cache_params": STATE, "mamba_layer_ids": [0, 1]}
        self.table = HybridReqToTokenPool(size=2, row_width=64, enable_mamba_extra_buffer=True, **states, **ON_CPU)
        layers = {"full_attention_layer_ids": [2], "mamba_pool": self.table.mamba_pool}
        self.pools = [HybridLinearKVPool(tokens, page_size=self.page_tokens, **layers, **HEADS)]
        self.allocator = PagedTokenToKVPoolAllocator(tokens, self.page_tokens, torch.bfloat16, "cpu", None, False)
        self.allocator.state = self.table.state
        self.slots = [plan.TreeSlot(component=STATES, family=plan.TREE_STATE, checkpoint_interval=64)]

    def page_rows(self):
        pool = self.pools[0].full_kv_pool
        return [by_block(buffer, self.page_tokens) for buffer in (*pool.k_buffer, *pool.v_buffer)]

    def side_rows(self):
        states = self.table.mamba_pool.mamba_cache
        return [by_block(layer, 1) for layers in (*states.conv, states.temporal) for layer in layers]


class Compressed:
    """As DeepSeek-V4.1 with DSpark, whose hits compute their last window again."""

    page_tokens, lookahead, side, replays = 256, 0, WINDOWS, True

    def make(self, tokens):
        window_tokens = 32 * self.page_tokens
        self.table = ReqToTokenPool(2, 64, "cpu", False)
        sizes = {
            **dict.fromkeys(("c4_size", "c128_size", "c4_state_pool_size", "c128_state_pool_size"), 0),
            **dict.fromkeys(("c4_state_dtype", "c128_state_dtype"), torch.float32),
            **dict.fromkeys(("page_size", "swa_page_size"), self.page_tokens),
            "qk_nope_head_dim": 448,
            "qk_rope_head_dim": 64,
            "indexer_head_dim": 128,
            "max_num_reqs": 2,
            "full_size": tokens,
            "swa_size": window_tokens,
            "dtype": torch.float8_e4m3fn,
            **ON_CPU,
        }
        layers = {"layer_num": 6, "compression_ratios": [0, 0, 2, 2, 1, 1], "kv_source_layers": [2, 4]}
        draft_layers = {"layer_num": 3, "compression_ratios": [0, 0, 0], "is_draft_worker": True}
        self.pools = [DeepSeekV4TokenToKVPool(**sizes, **layers), DeepSeekV4TokenToKVPool(**sizes, **draft_layers)]
        self.allocator = SWATokenToKVPoolAllocator(
            tokens, window_tokens, self.page_tokens, torch.float8_e4m3fn, "cpu", self.pools[0], False
        )
        self.slots = [plan.TreeSlot(component=WINDOWS, family=plan.TREE_WINDOW, window=WINDOW_TOKENS)]

    def page_rows(self):
        target, rows = self.pools[0], []
        for ratio in (1, 2):
            keys = target.index_pools[ratio]
            rows_per_page = self.page_tokens // ratio // keys.page_size
            rows += target.kv_pools[ratio].kv_buffer
            rows += [by_block(buffer, rows_per_page) for buffer in keys.index_k_with_scale_buffer]
        return rows

    def side_rows(self):
        return [buffer for pool in self.pools for buffer in pool.swa_kv_pool.kv_buffer]


def by_block(buffer, rows):
    blocks = len(buffer) // rows
    return buffer[: blocks * rows].view(blocks, -1).view(torch.uint8)


def content_of(tokens, number, size_bytes):
    return torch.frombuffer(bytearray(random.Random(f"{tokens} {number}").randbytes(size_bytes)), dtype=torch.uint8)


class Engine:
    """It stands in for SGLang's scheduler, and for the rank."""

    enable_hierarchical_cache = enable_hisparse = False
    number, why_fixed, cache, forward_ct = 0, "", None, 0

    def __init__(self, model, settings):
        self.model, self.settings, self.page_size = model, settings, model.page_tokens
        self.server_args = SimpleNamespace(enable_memory_saver=False, disaggregation_mode="null", dcp_size=1)
        self.meter = gpu = ModelGpu(1 << 30)
        self.kept = KeptCache(settings, 0, lambda: gpu, lambda: None)
        self.kept.open(str)
        self._make_pools(PAGES * self.page_size)
        assert (self.why_fixed, self.why_not_reusable, self.kept.why_not) == ("", "", "")
        self.cache.serve(Governor(gpu, Knobs(2, 64, 0, 0, 0, 0), Claim(1 << 30)), lambda: None, PAGES * self.page_size)
        parameters = CacheInitParams(
            *(False, model.table, model.allocator, self.page_size, bool(model.lookahead)),
            tree_slots=(plan.TreeSlot(component="FULL", family=plan.TREE_TOKEN), *model.slots),
            sliding_window_size=WINDOW_TOKENS if model.side == WINDOWS else None,
            enable_mamba_extra_buffer=model.side == STATES,
            decoder_swa_bounded_replay=model.replays,
        )
        self.tree_cache, self.tp_group = UnifiedRadixCache(parameters), SimpleNamespace(world_size=1)
        self.inflight_steps, self.waiting_queue, self.running_batch = collections.deque(), [], SimpleNamespace(reqs=[])
        self.publisher = adoption.adopt(self.kept, self)
        for target, around in self.publisher.hooks().items():
            target.wrap(around)
        self.disk = tier.prepare(self, self)
        self.disk.install()
        self.disk.open()

    def _make_pools(self, tokens):
        runners = [self._new_runner() for _ in range(1 if self.model.side == STATES else 2)]
        with reserving.pools(self, self, runners, tokens, 2 * tokens):
            self.model.make(tokens)
            for runner, pool in zip(runners, self.model.pools, strict=True):
                runner.token_to_kv_pool, runner.req_to_token_pool = pool, self.model.table
        self.req_to_token_pool, self.token_to_kv_pool_allocator = self.model.table, self.model.allocator
        self.tp_worker = SimpleNamespace(model_runner=runners[0])

    def _new_runner(self):
        return SimpleNamespace(
            kv_cache_configurator=SimpleNamespace(page_size=self.page_size),
            model_config=SimpleNamespace(is_encoder_decoder=False),
            spec_algorithm=targets.NO_SPECULATION.load(),
            is_hybrid_swa=self.model.side == WINDOWS,
            is_generation=True,
            device="cpu",
        )

    def request_lists(self):
        return {}

    def settle(self):
        """Run idle steps until no transfer is left."""
        plan = SimpleNamespace(batch_to_run=None)
        idle = functools.partial(self.publisher.hooks()[targets.NEXT_BATCH], lambda scheduler: plan)
        linker, deadline = self.tree_cache.linker, time.monotonic() + 20
        while linker.pending_offloads or linker.prefetches:
            assert time.monotonic() < deadline, "a transfer never ends"
            self.tree_cache.check_hicache_events()
            self.disk._next_batch(idle, self)
        self.disk._transfers._change(str).result()

    def admit(self, prompt):
        """Return the request, once it has loaded what it can and has its hit."""
        request = request_of(prompt)
        self.tree_cache.linker.prefetch(request)
        self.settle()
        request.init_next_round_input(self.tree_cache, cow_mamba=False)
        return request

    def blocks_of(self, request, slots, state):
        """Yield each row that a hit at the end of those slots reads, and what it should hold."""
        size, model = self.page_size, self.model
        places = [(model.page_rows(), slots[start] // size, start + size) for start in range(0, len(slots), size)]
        if model.side == WINDOWS:
            places.append((model.side_rows(), model.allocator.full_to_swa_index_mapping[slots[-1]] // size, len(slots)))
        elif model.side == STATES:
            places.append((model.side_rows(), state, len(slots)))
        for tensors, block, end in places:
            for number, rows in enumerate(tensors):
                yield rows[int(block)], content_of(request.origin_input_ids[:end], number, rows.shape[1])

    def compute(self, request, pages):
        """Fill what the hit lacks of so many pages, and hand them to the prefix cache as the end of a chunk does."""
        model, tree, tokens = self.model, self.tree_cache, pages * self.page_size
        cached = tree.path_device_indices(request.last_node)
        new = getattr(model.allocator, "full_attn_allocator", model.allocator).alloc(tokens - len(cached))
        key = targets.TREE_KEY.load()(request.origin_input_ids[: tokens + model.lookahead], None, bool(model.lookahead))
        insertion = targets.INSERTION.call(key=key, value=torch.cat([cached, new]), prev_prefix_len=len(cached))
        if model.side == WINDOWS:
            in_window = new[-2 * self.page_size :]
            model.allocator.set_full_to_swa_mapping(in_window, model.allocator.swa_attn_allocator.alloc(len(in_window)))
            insertion.set_evicted_seqlen(ComponentType.SWA, tokens - len(in_window))
        elif model.side == STATES:
            insertion.mamba_value = model.table.mamba_allocator.alloc(1)
        ends = (tokens - self.page_size, tokens) if model.side == WINDOWS else (tokens,)
        for end in (end for end in ends if end > len(cached)):
            for row, content in self.blocks_of(request, insertion.value[:end], insertion.mamba_value):
                row.copy_(content)
        insert = functools.partial(self.publisher.hooks()[targets.CACHE_REQUEST], lambda *_: tree.insert(insertion))
        self.disk._cache_request(insert, tree, request)
        self.settle()

    def hit_pages(self, prompt):
        request = self.admit(prompt)
        if not request.prefix_len:
            return 0
        core, state = self.tree_cache.tree_core, None
        if self.model.side == STATES:
            state = core.get_component_device_value(request.last_node, ComponentType.MAMBA)
        for row, content in self.blocks_of(request, self.tree_cache.path_device_indices(request.last_node), state):
            assert row.equal(content), "a hit reads other content"
        self.tree_cache.sanity_check()
        return request.prefix_len // self.page_size

    def evict_all(self):
        self.tree_cache.evict(targets.EVICTION.call(num_tokens=PAGES * self.page_size))
        self.cache.backing.zero(range(PAGES + 1))
        if side := self.kept.side:
            side.backing.zero(range(side.blocks))


def request_of(prompt):
    sampling = targets.SAMPLING_PARAMS.load()(max_new_tokens=1)
    return targets.REQUEST.load()(os.urandom(8).hex(), "", array("q", prompt), sampling)


def prompts_of(model):
    """Return one that ends just after a page, and one that goes on for more than a window."""
    lengths = [PROMPT_PAGES * model.page_tokens + rest for rest in (2, model.page_tokens * 3 // 4)]
    return [random.Random(length).choices(range(3, 512), k=length) for length in lengths]


def expected_pages(model):
    return [PROMPT_PAGES - model.replays, PROMPT_PAGES]


def write_and_load(engine):
    prompts = prompts_of(engine.model)
    for prompt in prompts:
        engine.compute(engine.admit(prompt), PROMPT_PAGES)
    assert list(map(engine.hit_pages, prompts)) == expected_pages(engine.model)
    engine.evict_all()
    assert list(map(engine.hit_pages, prompts)) == expected_pages(engine.model)


def adopt_what_was_loaded(engine):
    assert engine.kept.state.adoption.tokens == sum(expected_pages(engine.model)) * engine.page_size
    engine.disk._is_on = False
    assert list(map(engine.hit_pages, prompts_of(engine.model))) == expected_pages(engine.model)
    engine.evict_all()


def load_after_a_restart(engine):
    assert engine.kept.state.adoption.tokens == 0
    assert list(map(engine.hit_pages, prompts_of(engine.model))) == expected_pages(engine.model)


def leave_most_of_the_side_to_running_requests(engine):
    """More requests find their prefixes on disk at once than there are windows or states."""
    tree, linker = Tree(engine), engine.tree_cache.linker
    if not tree.side:
        return
    engine.evict_all()
    prompts = [[number + 3] * (engine.page_size * 7 // 4) for number in range(tree.side_blocks)]
    for prompt in prompts:
        engine.compute(engine.admit(prompt), 1)
        engine.evict_all()
    engine.waiting_queue = list(map(request_of, prompts))
    for request in engine.waiting_queue:
        linker.prefetch(request)
    assert 0 < len(linker.prefetches) <= tree.side_blocks / 4
    engine.settle()
    assert len(engine.tree_cache.prefetch_loaded_tokens_by_reqid) == len(prompts), "some have never got their turn"


CHECKS = (write_and_load, adopt_what_was_loaded, load_after_a_restart, leave_most_of_the_side_to_running_requests)


def generation(model, settings, check):
    try:
        check(Engine(model, settings))
        problems = []
    except Exception:
        problems = [traceback.format_exc(limit=-6)]
    print(json.dumps({"case": f"{type(model).__name__}: {check.__name__}", "problems": problems}), flush=True)


def main():
    """Each generation is a process, since its hooks stay."""
    arguments = ServerArgs(model_path=os.environ["MODEL"], device="cpu", attention_backend="torch_native")
    runtime_context.publish(arguments, role="scheduler", ranks=runtime_context.SpawnRanks(world_rank=0, gpu_id=0))
    torch.set_num_threads(1)
    proven.problem = lambda traits, on_disk: ""
    targets.NEXT_BATCH.load()
    for model in (Drafted(), Hybrid(), Compressed()):
        with tempfile.TemporaryDirectory() as folder:
            holder, disk = Holder(), DiskSettings(folder, 1 << 30, "fingerprint", (0,))
            for number, check in enumerate(CHECKS):
                keep = Keep("", "fingerprint", adopts=number > 0)
                settings = Settings("sglang", "cpu", f"{folder}/{number}", (), None, 10, keep=keep, disk=disk)
                holder.listen(settings.holder_path)
                process = multiprocessing.get_context("fork").Process(target=generation, args=(model, settings, check))
                process.start()
                process.join()
                assert process.exitcode == 0
            holder.clear()


if __name__ == "__main__":
    main()
