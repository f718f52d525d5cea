"""The kept KV cache on SGLang."""
