# One box of eight GPUs. With DCP each rank keeps a quarter of every context's KV.
# Not run on such a box.
name: chat
engine: vllm
python: /opt/vllm/bin/python
model: /models/DeepSeek-V3.2
parallel: {tp: 8, dcp: 4}
max_context_tokens: 160k
prefill: {max_chunk_tokens: 4096}
