# The keys and values that release 0.2 adds to format version 1. Never edit this file: later versions must still open it.
version: 1
engine: vllm
model: /models/chat
parallel: {tp: 2, pp: 2, dp: 2, nodes: 2, check: false}
container: {image: "example/vllm:1", runtime: podman, args: [--shm-size=8g]}
gateway: {enabled: true, hold_s: 90, max_body_bytes: 8MiB, max_held_requests: 64, max_held_bytes: 128MiB}
memory: {mode: guard, keep_weights: false}
prefill: {max_chunk_tokens: auto}
drain_timeout_s: 45
