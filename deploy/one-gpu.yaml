# One GPU, on an embedded Ray: tidegate install-engine vllm && tidegate serve deploy/one-gpu.yaml
# Not run with this model.
name: chat
engine: vllm
model: Qwen/Qwen3-8B
