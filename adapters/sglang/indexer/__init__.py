"""Let the DeepSeek-V4.1 indexer score a long prefix in windows of columns, so that a small budget fills the GPU.

SGLang's own kernel scores each window, so the logits are the same bit for bit. A call streams if SGLang's path would
take more waves, or if its widened keys alone would not fit. If the allocator has no gap for a tile, the call halves its
budget, down to 64 MiB. Many long requests with a few rows each are scored in turn, which can be slower than SGLang.

The budget covers the logits, the widened operands and the selection's buffers. It does not cover the results, the
packed keys that SGLang gathers beforehand, or the bf16 keys of Hopper's consuming layers, which are left as they are.
The probe measures those. More than 2,048 candidate blocks, or a block size that is not a power of two up to 64, take
SGLang's path.
"""
