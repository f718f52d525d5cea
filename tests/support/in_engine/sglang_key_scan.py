"""Run by SGLang's interpreter, with Triton's: the scan of keys in SGLang's own pools for a model with a window."""

import json
from types import SimpleNamespace

import torch

from tidegate.adapters.nans import keys
from tidegate.adapters.sglang import without_kernels
from tidegate.adapters.sglang.keys import scans_for

TOKENS, WINDOW_TOKENS = 20, 8
keys.PROGRAMS, keys.LAYERS_PER_LOAD, keys.SLIVERS_PER_LOAD = 2, 2, 64  # the interpreter runs one after another


def is_found(in_window_pool, token):
    from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator
    from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool

    pool = SWAKVPool(64, 32, 1, torch.bfloat16, 2, 16, [0, 2], [1], "cpu")
    allocator = SWATokenToKVPoolAllocator(64, 32, 1, torch.bfloat16, "cpu", pool, False)
    allocator.full_attn_allocator.alloc(7)  # so a token's slots in the two pools differ
    slots = allocator.alloc(TOKENS)
    if in_window_pool:
        pool.swa_kv_pool.k_buffer[1][pool.full_to_swa_index_mapping[slots[token]], 1, 3] = float("nan")
    else:
        pool.full_kv_pool.k_buffer[0][slots[token], 1, 3] = float("nan")
    runner = SimpleNamespace(
        server_args=SimpleNamespace(dcp_size=1),
        token_to_kv_pool=pool,
        token_to_kv_pool_allocator=allocator,
        sliding_window_size=WINDOW_TOKENS - 1,
    )
    marks, first = torch.zeros(1), torch.zeros(1, dtype=torch.int64)
    for scan in scans_for(runner):
        scan.mark(keys.Batch(slots[None].int(), first, first + TOKENS, 0, 1, TOKENS, [0]), marks, first)
    return bool(marks.isnan())


if __name__ == "__main__":
    without_kernels.install()
    oldest = TOKENS - WINDOW_TOKENS
    for case, expected in {(False, 0): True, (True, oldest): True, (True, oldest - 1): False}.items():
        problems = [] if is_found(*case) == expected else [f"expected {expected}"]
        print(json.dumps({"case": str(case), "problems": problems}), flush=True)
