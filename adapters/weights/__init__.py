"""Weights that outlive their engine: the part that does not depend on the engine."""
