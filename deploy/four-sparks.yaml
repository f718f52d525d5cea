# Four DGX Sparks with one rank each, on a Ray from start-ray. Put in your own addresses and interfaces.
# Not run on Sparks.
name: chat
engine: sglang
python: /opt/sglang/bin/python
model: /models/DeepSeek-V4-Flash   # the same folder on every node
parallel: {tp: 4, nodes: 4}
placement:                         # the first serves the endpoint
  - address: 192.0.2.1
  - address: 192.0.2.2
  - address: 192.0.2.3
  - address: 192.0.2.4
listen: 192.0.2.1:8000
env:
  NCCL_SOCKET_IFNAME: enp1s0f0np0
max_context_tokens: auto
memory: {floor: auto}              # 5% of the memory, which the GPU shares with the host; this keeps the host alive
prefill: {max_chunk_tokens: 2048, min_chunk_tokens: 512}
