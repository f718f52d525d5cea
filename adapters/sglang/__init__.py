"""Hooks into SGLang, where every rank is a process with a scheduler of its own."""
