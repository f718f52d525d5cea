"""The kept KV cache on vLLM."""
