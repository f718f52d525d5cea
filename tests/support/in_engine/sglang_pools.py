"""Run by SGLang's interpreter with a model's folder: makes its real pools for a resize, and prints what became of each.

The models that have these pools need a GPU, so the scheduler around them is a stand-in.
"""

import contextlib
import json
import sys
import weakref
from types import SimpleNamespace
from unittest import mock

from tidegate.adapters.keeping.kept_cache import KeptCache
from tidegate.adapters.patching.hooks import hooked
from tidegate.adapters.protocol.settings import Settings
from tidegate.adapters.sglang import pages, reserving, without_kernels
from tidegate.adapters.sglang.scratch import Scratch

without_kernels.install()
import torch  # noqa: E402
from sglang.srt import runtime_context  # noqa: E402
from sglang.srt.layers.attention.dsv4.sparse_prefill_utils import SparsePrefillKVBuffer  # noqa: E402
from sglang.srt.layers.attention.minicpm.cache import attach_compressed_cache  # noqa: E402
from sglang.srt.mem_cache import memory_pool  # noqa: E402
from sglang.srt.mem_cache.allocator.token import TokenToKVPoolAllocator  # noqa: E402
from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool  # noqa: E402
from sglang.srt.mem_cache.ernie55_memory_pool import Ernie5_5TokenToKVPool  # noqa: E402
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool  # noqa: E402
from sglang.srt.server_args import ServerArgs  # noqa: E402

KV_PAGES, MOST_PAGES, SOURCES, TARGETS = 8, 40, [8, 5], [1, 3]
COMMON = {"dtype": torch.bfloat16, "layer_num": 2, "device": "cpu", "enable_memory_saver": False}
MLA = COMMON | {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
SPARSE = MLA | {"index_head_dim": 128, "kv_cache_dim": 576}
POOLED = SPARSE | {"index_kpool": 4, "index_kpool_compress": True}
POOLS = {
    "heads before tokens": ("MHA", 16, COMMON | {"head_num": 2, "head_dim": 64, "kv_cache_layout": "hnd"}),
    "narrower values": ("MHA", 1, COMMON | {"head_num": 2, "head_dim": 96, "v_head_dim": 64}),
    "MLA": ("MLA", 1, MLA),
    "MLA in pages": ("MLA", 64, MLA),
    "sparse": ("DSA", 64, SPARSE),
    "sparse in FP8": ("DSA", 64, SPARSE | {"dtype": torch.float8_e4m3fn, "kv_cache_dim": 656}),
    "sparse, shared layers": ("DSA", 64, SPARSE | dict.fromkeys(("skip_topk_layers", "skip_kv_layers"), (False, True))),
    "pooled keys": ("DSA", 256, POOLED | {"max_running_requests": 20}),
    "pooled keys, as many requests as pages": ("DSA", 256, POOLED | {"max_running_requests": MOST_PAGES}),
}
COMPRESSED = COMMON | {
    **dict.fromkeys(("page_size", "swa_page_size", "c128_state_pool_size"), 256),
    **dict.fromkeys(("c4_state_dtype", "c128_state_dtype"), torch.float32),
    "full_size": KV_PAGES * 256,
    "c4_size": KV_PAGES * 64,
    "c128_size": KV_PAGES * 2,
    "swa_size": 1024,
    "qk_nope_head_dim": 448,
    "qk_rope_head_dim": 64,
    "indexer_head_dim": 128,
    "dtype": torch.float8_e4m3fn,
    "layer_num": 4,
    "start_layer": 0,
    "end_layer": 4,
    "compression_ratios": [0, 0, 4, 128],
    "max_num_reqs": 2,
    "c4_state_pool_size": 64,
}
WITH_MLA = {"mla_layer_ids": [1], "mla_kv_lora_rank": 512, "mla_qk_rope_head_dim": 64, "index_head_dim": 128}


def make(kind, size, page_tokens, options):
    return getattr(memory_pool, f"{kind}TokenToKVPool")(size, page_size=page_tokens, **options)


def buffers(pool, names=("k_buffer", "v_buffer", "kv_buffer", "index_k_with_scale_buffer")):
    return [buffer.view(torch.uint8) for name in names for buffer in getattr(pool, name, None) or () if buffer.numel()]


@contextlib.contextmanager
def reserved(page_tokens, dcp_size=1, has_windows=False, draft=None):
    settings = SimpleNamespace(enable_memory_saver=False, disaggregation_mode="null", dcp_size=dcp_size)
    scheduler = SimpleNamespace(server_args=settings, enable_hierarchical_cache=False, enable_hisparse=False)
    meter = SimpleNamespace(count_mapped=lambda size_bytes: None)
    launch = Settings("sglang", "cpu", "", (), None, 0)
    rank = SimpleNamespace(
        number=0, settings=launch, cache=None, kept=KeptCache(launch, 0, lambda: meter, lambda: None)
    )
    runner = SimpleNamespace(kv_cache_configurator=SimpleNamespace(page_size=page_tokens), is_hybrid_swa=has_windows)
    with reserving.pools(
        rank, scheduler, [runner, *filter(None, [draft])], KV_PAGES * page_tokens, MOST_PAGES * page_tokens
    ):
        yield rank, runner


def examine(kind, page_tokens, options):
    """Against a pool that SGLang makes alone, in whose buffers the pages are moved by hand."""
    stock = buffers(make(kind, KV_PAGES * page_tokens, page_tokens, options))
    with reserved(page_tokens) as (rank, runner):
        runner.token_to_kv_pool = make(kind, KV_PAGES * page_tokens, page_tokens, options)
    backing, ours = rank.cache._backing, buffers(runner.token_to_kv_pool)
    by_request = buffers(runner.token_to_kv_pool, ("_compress_tail_k", "_compress_tail_score"))
    before = [buffer.random_().clone() for buffer in by_request]
    for buffer, theirs in zip(ours, stock, strict=True):
        buffer[: len(theirs)] = theirs.random_()
        by_page = theirs.view(KV_PAGES + 1, -1)
        by_page[TARGETS] = by_page[SOURCES]
    backed_bytes = backing.size_bytes
    backing.move(SOURCES, TARGETS)
    return {
        "why_fixed": rank.why_fixed,
        "more_bytes": backed_bytes - sum(buffer.nbytes for buffer in stock),
        "moved": all(torch.equal(buffer[: len(theirs)], theirs) for buffer, theirs in zip(ours, stock, strict=True)),
        "requests_untouched": all(map(torch.equal, by_request, before)),
    }


def draft_under_dcp():
    """Its pool has the tokens of all ranks, in pages that are as many times longer."""
    with reserved(64, dcp_size=2) as (rank, runner):
        runner.token_to_kv_pool = make("MLA", KV_PAGES * 64, 128, MLA)
    return {"why_fixed": rank.why_fixed, "more_tokens": runner.token_to_kv_pool.size - KV_PAGES * 64}


def refusal_of_a_fork():
    """Whose index keys would stay behind when their pages move."""
    try:
        with mock.patch("sglang.srt.mem_cache.index_key_cache.torch", SimpleNamespace(zeros=torch.empty)):
            return examine(*POOLS["sparse"])
    except NotImplementedError as error:
        return str(error)


def compressed(kind, **more):
    with reserved(256, has_windows=True) as (rank, runner):
        runner.token_to_kv_pool = kind(**COMPRESSED, **more)
    return {"why_fixed": rank.why_fixed, "pages": runner.token_to_kv_pool.full_size // 256}


def why_fixed_with_a_windowed_draft(uses_full_indices):
    """The flag is set by SGLang's configurator, where a draft model's window goes by the target's slots."""
    sizes = {"size": KV_PAGES * 16, "size_swa": KV_PAGES * 16, "page_size": 16, "head_num": 1, "head_dim": 8}
    layers, draft = {"swa_attention_layer_ids": [0], "full_attention_layer_ids": [1]}, SimpleNamespace()
    with reserved(16, has_windows=True, draft=draft) as (rank, runner):
        for model_runner in (runner, draft):
            model_runner.token_to_kv_pool = SWAKVPool(**sizes, **layers, dtype=torch.float32, device="cpu")
        draft.token_to_kv_pool.swa_uses_full_indices = uses_full_indices
    return rank.why_fixed


def why_fixed_with_a_side_cache():
    """As MiniCPM-SALA's attention attaches one."""
    requests = memory_pool.ReqToTokenPool(2, 64, "cpu", False)
    allocator = TokenToKVPoolAllocator(256, torch.bfloat16, "cpu", None, False)
    tree = type("UnifiedRadixCache", (), {"linker": None, "cache_controller": None})
    scheduler = SimpleNamespace(token_to_kv_pool_allocator=allocator, tree_cache=tree(), req_to_token_pool=requests)
    before = reserving.why_fixed(scheduler)
    attach_compressed_cache(requests, allocator, kernel_size=32, kernel_stride=16, enable_memory_saver=False)
    return before, reserving.why_fixed(scheduler)


def scratch_around_a_release():
    """Report whether the old one is gone meanwhile, and what there is afterwards."""
    scratch = Scratch()
    with hooked(scratch.hooks()):
        used, unused = (SparsePrefillKVBuffer(torch.device("cpu")) for _ in range(2))
        head = ("some keys",)
        used.get_with_head(300, head)
        old = weakref.ref(used._buffer)
        with scratch.set_aside():
            gone = old() is None
        return {
            "gone": gone,
            "rows": len(used._buffer),
            "head_filled": used.get_with_head(20, head)[1],
            "unused": unused._buffer,
        }


def renumbered_in_batches():
    """Tables of both types and of any length, with pages 8 and 5 of four slots moved to 1 and 3."""
    allocator = SimpleNamespace(page_size=4, size=4 * KV_PAGES)
    pool = pages.Pages(SimpleNamespace(tree_cache=None, token_to_kv_pool_allocator=allocator), lambda: None)
    rows = torch.tensor([[32, 33, 8], [9, 20, 23]], dtype=torch.int32)
    tables = [
        *(torch.tensor(slots, dtype=torch.int64) for slots in ([8, 35], [], [21, 16, 17, 18, 19, 34], [22])),
        *rows,
    ]
    with mock.patch.object(pages, "BATCH_SLOTS", 4):
        refused = not pool._renumber(torch.tensor([8, 7]), torch.tensor(TARGETS), tables)
        return (
            refused,
            pool._renumber(*map(torch.tensor, (SOURCES, TARGETS)), tables),
            [table.tolist() for table in tables],
        )


settings = ServerArgs(model_path=sys.argv[1], device="cpu", attention_backend="torch_native")
runtime_context.publish(settings, role="scheduler", ranks=runtime_context.SpawnRanks(world_rank=0, gpu_id=0))
results = {
    "pools": {name: examine(*arguments) for name, arguments in POOLS.items()},
    "draft_under_dcp": draft_under_dcp(),
    "fork": refusal_of_a_fork(),
    "compressed": [compressed(DeepSeekV4TokenToKVPool), compressed(Ernie5_5TokenToKVPool, **WITH_MLA)],
    "windowed_draft": [why_fixed_with_a_windowed_draft(uses_full_indices) for uses_full_indices in (False, True)],
    "side_cache": why_fixed_with_a_side_cache(),
    "scratch": scratch_around_a_release(),
    "renumbered": renumbered_in_batches(),
}
print(json.dumps(results))
