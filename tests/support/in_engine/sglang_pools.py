"""Run by SGLang's interpreter with a model's folder: makes its real pools for a resize, and prints what became of each.

The models that have these pools need a GPU, so the scheduler around them is a stand-in.
"""

import contextlib
import json
import sys
from types import SimpleNamespace
from unittest import mock

from tidegate.adapters.sglang import reserving, without_kernels

without_kernels.install()
import torch  # noqa: E402
from sglang.srt import runtime_context  # noqa: E402
from sglang.srt.mem_cache import memory_pool  # noqa: E402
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


def make(kind, size, page_tokens, options):
    return getattr(memory_pool, f"{kind}TokenToKVPool")(size, page_size=page_tokens, **options)


def buffers(pool, names=("k_buffer", "v_buffer", "kv_buffer", "index_k_with_scale_buffer")):
    return [own.view(torch.uint8) for name in names for own in getattr(pool, name, None) or () if own.numel()]


@contextlib.contextmanager
def reserved(page_tokens, dcp_size=1):
    settings = SimpleNamespace(enable_memory_saver=False, disaggregation_mode="null", dcp_size=dcp_size)
    scheduler = SimpleNamespace(server_args=settings, enable_hierarchical_cache=False, enable_hisparse=False)
    meter = SimpleNamespace(count_mapped=lambda size_bytes: None)
    rank = SimpleNamespace(number=0, settings=SimpleNamespace(device="cpu"), meter=meter, cache=None)
    runner = SimpleNamespace(kv_cache_configurator=SimpleNamespace(page_size=page_tokens), is_hybrid_swa=False)
    with reserving.pools(rank, scheduler, [runner], KV_PAGES * page_tokens, MOST_PAGES * page_tokens):
        yield rank, runner


def examine(kind, page_tokens, options):
    """Against a pool that SGLang makes alone, in whose buffers the pages are moved by hand."""
    stock = buffers(make(kind, KV_PAGES * page_tokens, page_tokens, options))
    with reserved(page_tokens) as (rank, runner):
        runner.token_to_kv_pool = make(kind, KV_PAGES * page_tokens, page_tokens, options)
    backing, ours = rank.cache._backing, buffers(runner.token_to_kv_pool)
    by_request = buffers(runner.token_to_kv_pool, ("_compress_tail_k", "_compress_tail_score"))
    before = [own.random_().clone() for own in by_request]
    for own, theirs in zip(ours, stock, strict=True):
        own[: len(theirs)] = theirs.random_()
        pages = theirs.view(KV_PAGES + 1, -1)
        pages[TARGETS] = pages[SOURCES]
    backed_bytes = backing.size_bytes
    backing.move(SOURCES, TARGETS)
    return {
        "why_fixed": rank.why_fixed,
        "more_bytes": backed_bytes - sum(own.nbytes for own in stock),
        "moved": all(torch.equal(own[: len(theirs)], theirs) for own, theirs in zip(ours, stock, strict=True)),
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


runtime_context.publish(ServerArgs(model_path=sys.argv[1], device="cpu"), role="scheduler")
print(json.dumps([{name: examine(*own) for name, own in POOLS.items()}, draft_under_dcp(), refusal_of_a_fork()]))
