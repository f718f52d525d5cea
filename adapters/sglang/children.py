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
_DETOKENIZER = Child(("sglang.srt.managers.detokenizer_manager",), _ENV)


def expected(settings: Settings) -> list[Child]:
    data_parallel_groups, _, _ = settings.grid
    if data_parallel_groups > 1:
        return []
    schedulers = [_SCHEDULER for _ in settings.local_ranks]
    return [*schedulers, _DETOKENIZER] if 0 in settings.local_ranks else schedulers
