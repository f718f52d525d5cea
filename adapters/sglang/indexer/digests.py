"""The code of SGLang that the streaming indexer stands in for or relies on, by digest.

`tidegate doctor` prints the digest of what has changed. Read that change before you copy its digest here.
"""

from tidegate.adapters.patching.hooks import Need, Target

_SCORING = "sglang.srt.layers.attention.dsv4.v41_indexer.scoring"
_BLOCKS = "sglang.srt.layers.attention.dsv4.v41_indexer.dense_blocks"
_SELECTOR = "sglang.srt.layers.attention.dsv4.v41_indexer.selector"
_LOGITS = "sglang.kernels.ops.attention.dsv4.index_logits"
_CANDIDATES = "sglang.kernels.ops.attention.dsv4.candidate_blocks"
_WIDENING = "sglang.kernels.ops.quantization.fp4_to_fp8"

FULL = Target(_SCORING, "dense_prefill_topk", digest="e494b2b59880")
PUBLISH = Target(_BLOCKS, "_publish_prefill_blocks", digest="d63dd0599428")
CONSUME = Target(_BLOCKS, "_consume_prefill_blocks", digest="d0c6d926e965")

NEED = Need(
    "indexer",
    (
        FULL,
        PUBLISH,
        CONSUME,
        Target(_SCORING, "DeepGEMMPrefillData", digest="5bc4e443b083"),
        Target(_SCORING, "prefill_index_plan", digest="2875e0aae716"),
        Target(_SCORING, "score_tiles", digest="a594b0d591b0"),
        Target(_BLOCKS, "_publish_tile_blocks", digest="4904168324fc"),
        Target(_BLOCKS, "_consume_tile_blocks", digest="4baa5ce92a12"),
        Target(_SELECTOR, "TopKSelector.ragged", digest="e30803df31d9"),
        Target(_SELECTOR, "TopKSelector.amax_blocks_ragged", digest="3e9e5bba0ccc"),
        Target(_SELECTOR, "_sgl_kernel_ragged", digest="1ba99fbfab47"),
        Target(_LOGITS, "flat_index_logits_tiles", digest="2fdf594379d1"),
        Target(_LOGITS, "_flat_index_logits_tiles_fp8", digest="5afe542762c2"),
        Target(_LOGITS, "flat_index_logits_rows_per_tile", digest="92798914ab6e"),
        Target(_CANDIDATES, "select_candidate_block_ids", digest="038847918d22"),
        Target(_CANDIDATES, "topk_among_blocks", digest="7063f1f5e6ec"),
        Target(_CANDIDATES, "candidate_topk", digest="8fa06cacffa7"),
        Target(_WIDENING, "widen_fp4_to_fp8", digest="1740efccbaaa"),
        Target(_LOGITS, "flat_index_logits_row_alignment", ("heads",)),
        Target(_LOGITS, "flat_index_logits_widen_to_fp8"),
        Target(_LOGITS, "index_logits_dtype"),
        Target(_LOGITS, "current_arch"),
    ),
    optional=True,
)
