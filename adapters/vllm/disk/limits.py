"""The connector that the disk adds, and the builds and engines that it takes."""

from collections.abc import Callable
from typing import Any

from tidegate.adapters.patching.sources import Sources
from tidegate.adapters.vllm import reuse, targets

_KEY = "prefix_cache.disk"

CONNECTOR = "DiskConnector"
_MODULE = "tidegate.adapters.vllm.disk.connector"
TRANSFER_CONFIG = {
    "kv_connector": CONNECTOR,
    "kv_connector_module_path": _MODULE,
    "kv_role": "kv_both",
    "kv_load_failure_policy": "recompute",
    "kv_connector_extra_config": {"spec_name": "DiskSpec", "spec_module_path": _MODULE},
}


def has_other_connector(vllm_config: Any) -> bool:
    """Another connector may register the cache's memory or share it. This one only copies blocks."""
    transfer = vllm_config.kv_transfer_config
    return transfer is not None and transfer.kv_connector != CONNECTOR


def allow_expandable_segments(verify: Callable[..., None], vllm_config: Any) -> None:
    """vLLM refuses them with every connector, for the sake of those that register memory."""
    if has_other_connector(vllm_config):
        verify(vllm_config)


def build_problem() -> str:
    if misfit := Sources.of("vllm").first_problem(targets.DISK):
        return f"{_KEY} needs the offloading connector of vLLM 0.32 to 0.35: {misfit}"
    return ""


def engine_problem(vllm_config: Any, checks_for_nan: bool) -> str:
    return _refusal(reuse.engine_problem(vllm_config, checks_for_nan, on_disk=True))


def cache_problem(scheduler: Any) -> str:
    return _refusal(reuse.cache_problem(scheduler, on_disk=True))


def _refusal(problem: str) -> str:
    return problem and f"{_KEY} {problem}; take the key out"
