"""The budget for a tile of logits in vLLM's sparse-attention indexers, which read this setting at every step."""

import importlib


def set_budget(size_bytes: int) -> None:
    settings = importlib.import_module("vllm.envs")
    vars(settings)["VLLM_SPARSE_INDEXER_MAX_LOGITS_MB"] = max(1, size_bytes >> 20)  # hides the cached variable
