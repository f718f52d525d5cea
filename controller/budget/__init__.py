"""From what the ranks measure to one KV size, context and chunk. All of it is pure but `reports`."""
