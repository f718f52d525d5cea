"""A KV cache that outlives its engine: the part that does not depend on the engine."""
