"""Resizing a KV cache while it serves: the part that is the same for both engines.

A shrink moves the prefixes that stay into the part that is kept. Addresses do not change, so CUDA graphs stay valid.
Each running request keeps blocks for its prompt and some more output, and may be preempted beyond that. vLLM's running
requests are not moved, so their memory goes back when they end. On SGLang a shrink waits for beam searches, and a model
with a sliding window grows to at most twice its size at boot.

A driver may keep what a shrink gives up. The cache then does not shrink again for the same shortage.
"""
