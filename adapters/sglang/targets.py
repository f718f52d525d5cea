"""Every symbol of SGLang that Tidegate wraps or calls."""

from tidegate.adapters.hooks import Target

_SCHEDULER = "sglang.srt.managers.scheduler"
_CONFIGURATOR = "sglang.srt.mem_cache.kv_cache_configurator"

SCHEDULER_INIT = Target(_SCHEDULER, "Scheduler.__init__", ("self",))
EVENT_LOOP = Target(_SCHEDULER, "Scheduler.run_event_loop", ("self",))
PARALLEL = Target("sglang.srt.runtime_context", "get_parallel")
SCHEDULE = Target("sglang.srt.runtime_context", "get_schedule")

AVAILABLE_BYTES = Target(
    _CONFIGURATOR, "KVCacheConfigurator._profile_available_bytes", ("self", "pre_model_load_memory")
)
TOKEN_CONSTRAINTS = Target(_CONFIGURATOR, "KVCacheConfigurator._apply_token_constraints", ("self", "token_capacity"))
CONFIG_FROM_BUDGET = Target(_CONFIGURATOR, "KVCacheConfigurator.config_from_budget", ("self", "budget_bytes"))
LOGICAL_CAPACITY = Target(_CONFIGURATOR, "KVCacheConfigurator.logical_token_capacity", ("self",))
FREE_MEMORY = Target(_CONFIGURATOR, "get_available_gpu_memory")

SET_STATE = Target(_SCHEDULER, "Scheduler.set_internal_state", ("self", "recv_req"))
SET_STATE_OUTPUT = Target("sglang.srt.managers.io_struct", "SetInternalStateReqOutput")

FORWARD = Target("sglang.srt.model_executor.model_runner", "ModelRunner.forward", ("self", "forward_batch"))
IS_PREFILL = Target(
    "sglang.srt.model_executor.forward_batch_info", "ForwardMode.is_extend_without_speculative", ("self",)
)
