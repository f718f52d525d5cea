"""Run by SGLang's interpreter: DeepSeek-V4's indexer as on sm_12x, on the CPU, without and with a logits budget.

The torch kernel and the top-k are SGLang's own. The torch kernel also stands in for TileLang's, which needs a GPU.
"""

import importlib
import json
import os
import sys
from types import SimpleNamespace

import torch

from tidegate.adapters.sglang import targets, without_kernels
from tidegate.adapters.sglang.logits import LogitsBudget

ROWS, PAGES, HEADS, TOP_K = 101, 8, 4, 32
os.environ["SGLANG_FP8_PAGED_MQA_LOGITS_TORCH"] = "1"
without_kernels.install()
budget = LogitsBudget()
for target in (targets.SHARED_LOGITS, targets.V4_INDEXER):
    target.wrap(budget.hooks()[target])
indexer, shared = (importlib.import_module(target.module) for target in (targets.V4_INDEXER, targets.SHARED_LOGITS))
planning = sys.modules[indexer.PagedIndexerMetadata.__module__]
planning.mqa_logits_budget_bytes = shared.mqa_logits_budget_bytes
planning.mqa_logits_needs_budget_check = lambda **sizes: True  # these logits are tiny
torch.cuda.is_current_stream_capturing = lambda: False
indexer.get_platform = lambda: SimpleNamespace(is_sm120=True)
indexer.get_global_indexer_capturer = lambda: None
score, tiles = indexer.fp8_paged_mqa_logits_torch_sm120, []


def recording_score(*arguments):
    tiles.append(score(*arguments))
    return tiles[-1]


indexer.fp8_paged_mqa_logits_torch_sm120 = recording_score
sys.modules["sglang.kernels.ops.attention.dsa.tilelang_kernel"] = SimpleNamespace(
    tilelang_fp8_paged_mqa_logits=recording_score
)


class AsOnGpu(torch.Tensor):
    is_cuda = True


torch.manual_seed(0)
keys = torch.randn(PAGES, 64 * 128).to(torch.float8_e4m3fn).view(torch.uint8)
cache = torch.cat([keys, torch.rand(PAGES, 64).view(torch.uint8)], dim=1)
queries, weights = torch.randn(ROWS, HEADS, 128).to(torch.float8_e4m3fn), torch.randn(ROWS, HEADS, 1)
pages = torch.stack([torch.randperm(PAGES) for _ in range(ROWS)]).int()
lengths = torch.randint(1, PAGES * 64, (ROWS,), dtype=torch.int32)


def select(in_graph=False):
    """Return the rows of each tile, all logits, and the positions that were selected."""
    metadata = indexer.PagedIndexerMetadata(256, 64, pages, lengths.as_subclass(AsOnGpu), False, False, in_graph)
    selected = torch.full((ROWS, TOP_K), -7, dtype=torch.int32)
    core = SimpleNamespace(positions=torch.arange(ROWS), c4_sparse_page_indices=selected, c4_sparse_raw_indices=None)
    backend = SimpleNamespace(
        token_to_kv_pool=SimpleNamespace(get_index_k_with_scale_buffer=lambda layer_id: cache),
        forward_metadata=SimpleNamespace(indexer_metadata=metadata, core_metadata=core),
        dsa_topk_backend=SimpleNamespace(is_torch=lambda: True),
        hisparse_coordinator=None,
        _forward_prepare_normal=lambda **inputs: (queries, weights),
        _get_nonpaged_indexer_plan=lambda **inputs: None,
    )
    layer = SimpleNamespace(use_fp4_indexer=False, layer_id=0, n_heads=HEADS)
    batch = SimpleNamespace(forward_mode=SimpleNamespace(is_idle=lambda: False))
    tiles.clear()
    indexer.C4IndexerBackendMixin.forward_c4_indexer(
        backend, x=queries, q_lora=queries, c4_indexer=layer, forward_batch=batch
    )
    assert metadata.deep_gemm_metadata is None and metadata.rows_per_chunk is None
    return [len(tile) for tile in tiles], torch.cat(tiles), selected


whole_rows, whole_logits, whole_selected = select()
assert (whole_selected != -7).all()
results = {"stock": whole_rows}
for kernel, size_bytes in (("torch", 8 << 20), ("tilelang", 64 << 10)):
    os.environ["SGLANG_OPT_USE_TILELANG_INDEXER"] = str(int(kernel == "tilelang"))
    budget.set(size_bytes)
    rows, logits, selected = select()
    results[kernel] = [rows, torch.equal(logits, whole_logits), torch.equal(selected, whole_selected)]
with budget.filled():
    results["probe"] = select()[0]
results["graph"] = select(in_graph=True)[0]
print(json.dumps(results))
