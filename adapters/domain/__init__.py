"""The values that the memory policy works on. They know nothing of the wire or of files."""
