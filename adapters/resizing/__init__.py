"""Resizing a KV cache while it serves: the part that is the same for both engines."""
