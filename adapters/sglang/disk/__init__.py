"""Prefixes on disk as a backend of SGLang's external linker, which chooses the pages to store and to load."""
