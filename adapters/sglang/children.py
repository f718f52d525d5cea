"""The processes that SGLang spawns on a node, and the variables that it sets for them."""

from tidegate.adapters.protocol.settings import Settings
from tidegate.adapters.spawning.messages import Child

_ENV = {
    "CUDA_DEVICE_MAX_CONNECTIONS": "8",
    "CUTE_DSL_LOG_LEVEL": "30",
    "CUTE_DSL_LOG_TO_CONSOLE": "1",
    "TORCH_DIST_USE_NCCL2": "0",
    "TRTLLM_ENABLE_PDL": "1",
}
_SCHEDULER = Child(("sglang.srt.managers.data_parallel_controller", "sglang.srt.managers.scheduler"), _ENV)


def expected(settings: Settings) -> list[Child]:
    """The detokenizer's imports hold nothing up, since the weights load meanwhile."""
    data_parallel_groups, _, _ = settings.grid
    return [] if data_parallel_groups > 1 else [_SCHEDULER for _ in settings.local_ranks]
