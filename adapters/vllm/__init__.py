"""Hooks into vLLM, where one process holds the scheduler and every rank is a worker process under it."""
