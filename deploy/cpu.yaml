# What `make run` serves, with a small cache: for trying Tidegate on a machine without a GPU.
name: chat
model: HuggingFaceTB/SmolLM2-135M-Instruct
device: cpu
memory: {floor: 1GiB, kv: 16k tokens}
