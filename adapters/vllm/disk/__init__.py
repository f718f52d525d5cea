"""Prefixes on disk as a backend of vLLM's offloading connector, which chooses the blocks to store and to load."""
