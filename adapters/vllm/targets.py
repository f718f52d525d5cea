"""Every symbol of vLLM that Tidegate wraps or calls."""

from tidegate.adapters.patching.hooks import Need, Target
from tidegate.adapters.patching.survey import Uses
from tidegate.adapters.protocol.levers import SCHEDULING, Lever

_CORE = "vllm.v1.engine.core"
_GPU_WORKER = "vllm.v1.worker.gpu_worker"
_CPU_WORKER = "vllm.v1.worker.cpu_worker"
_KV_UTILS = "vllm.v1.core.kv_cache_utils"
_PLANNING = "vllm.v1.core.kv_cache_planning"

INIT_DEVICE = Target("vllm.v1.worker.worker_base", "WorkerWrapperBase.init_device", ("self",))
LOAD_MODEL = Target(_GPU_WORKER, "Worker.load_model", ("self",))
INIT_CACHES = Target(_CORE, "EngineCore._initialize_kv_caches", ("self", "vllm_config"))
BUSY_LOOP = Target(_CORE, "EngineCoreProc.run_busy_loop", ("self",))
DP_BUSY_LOOP = Target(_CORE, "DPEngineCoreProc.run_busy_loop", ("self",))
HANDLE_REQUEST = Target(_CORE, "EngineCoreProc._handle_client_request", ("self", "request_type", "request"))
COLLECTIVE_RPC = Target(_CORE, "EngineCore.collective_rpc", ("self", "method"))
CALL_BY_NAME = Target("vllm.v1.worker.worker_base", "WorkerWrapperBase.__getattr__", ("self",))
SET_CONTEXT = Target(_GPU_WORKER, "Worker.update_max_model_len", ("self", "max_model_len"))

GPU_AVAILABLE_MEMORY = Target(_GPU_WORKER, "Worker.determine_available_memory", ("self",))
CPU_AVAILABLE_MEMORY = Target(_CPU_WORKER, "CPUWorker.determine_available_memory", ("self",))
REQUEST_MEMORY = Target(_GPU_WORKER, "request_memory", ("init_snapshot",))
PROFILING = Target(_GPU_WORKER, "memory_profiling", ("baseline_snapshot",))
WARM_UP = Target(_GPU_WORKER, "Worker.compile_or_warm_up_model", ("self",))
EXTEND_KV = Target(_GPU_WORKER, "Worker.extend_kv_cache", ("self", "num_blocks"))
CURRENT_CONFIG = Target("vllm.config", "set_current_vllm_config")
CONCURRENCY = Target(_KV_UTILS, "get_max_concurrency_for_kv_cache_config", ("vllm_config", "kv_cache_config"))
BLOCK_SIZES = Target(_KV_UTILS, "resolve_kv_cache_block_sizes", ("kv_cache_config", "vllm_config"))

# Newer builds plan the cache through a builder.
BUILDER = Target("vllm.v1.core.kv_cache_config_builder", "get_kv_cache_config_builder", ("vllm_config",))
BUILDER_GROUPS = Target(_PLANNING, "get_global_kv_cache_groups", ("vllm_config",))
BUILDER_BLOCK_BYTES = Target(_PLANNING, "_pool_bytes_per_block_from_builder", ("builder", "vllm_config"))
LAYER_CONFIGS = Target(_GPU_WORKER, "Worker.get_kv_cache_layer_configs", ("self",))
SPEC_GROUPS = Target(_KV_UTILS, "get_kv_cache_groups", ("vllm_config", "kv_cache_spec"))
SPEC_BLOCK_BYTES = Target(_KV_UTILS, "_pool_bytes_per_block")
SPEC_CONFIG = Target(
    _KV_UTILS, "get_kv_cache_config_from_groups", ("vllm_config", "kv_cache_groups", "available_memory")
)
SPECS = Target(_GPU_WORKER, "Worker.get_kv_cache_spec", ("self",))

EMPTY_STEP = Target("vllm.v1.core.sched.output", "SchedulerOutput.make_empty")
NEW_REQUEST = Target("vllm.v1.core.sched.output", "NewRequestData")
POOLING_PARAMS = Target("vllm.pooling_params", "PoolingParams")
SAMPLING_PARAMS = Target("vllm.sampling_params", "SamplingParams")
BLOCK_COUNTER = Target("vllm.v1.worker.gpu.warmup", "_warmup_block_counter", ("model_runner",))
FIXED_DRAFTS = Target("vllm.v1.worker.gpu.warmup", "_fixed_draft_counts", ("model_runner",))
TEAR_DOWN = Target("vllm.v1.worker.gpu.cudagraph_utils", "_teardown_profiling_state", ("runner",))

EXECUTE = Target(_GPU_WORKER, "Worker.execute_model", ("self", "scheduler_output"))
SAMPLE = Target(_GPU_WORKER, "Worker.sample_tokens", ("self",))
SLEEP = Target(_GPU_WORKER, "Worker.sleep", ("self",))
WAKE = Target(_GPU_WORKER, "Worker.wake_up", ("self",))

SCHEDULE = Target("vllm.v1.core.sched.scheduler", "Scheduler.schedule", ("self",))
STEP_STATE = Target(
    "vllm.v1.core.sched.scheduler", "Scheduler", mentions=("is_prefill_chunk", "next_decode_eligible_step")
)
STEP_RESULT = Target("vllm.v1.core.sched.scheduler", "Scheduler.update_from_output", ("self", "scheduler_output"))
FIND_HIT = Target("vllm.v1.core.kv_cache_manager", "KVCacheManager", mentions=("find_longest_cache_hit", "block_pool"))
IS_BLOCKED = Target("vllm.v1.core.sched.scheduler", "Scheduler._is_blocked_waiting_status", ("status",))
UNBLOCK = Target("vllm.v1.core.sched.scheduler", "Scheduler._try_promote_blocked_waiting_request", ("self", "request"))
IS_READY = Target("vllm.v1.core.sched.scheduler", "Scheduler._handle_blocked_waiting_request", ("self", "request"))
INDEXER = Target("vllm.v1.attention.backends.mla.indexer", "DeepseekV32IndexerMetadataBuilder.build")
SPLIT_AT_BLOCKS = Target("vllm.v1.core.sched.scheduler", "Scheduler._mamba_block_aligned_split", ("self", "request"))
SKIPPED_ROWS = Target("vllm.models.deepseek_v41.nvidia.model_state", "_skip_tail_min_remaining", ("vllm_config",))
_ARGUMENTS = "vllm.engine.arg_utils"
BATCH_DEFAULTS = Target(
    _ARGUMENTS,
    "EngineArgs._set_default_max_num_seqs_and_batched_tokens_args",
    ("self", "usage_context", "model_config"),
)
LARGEST_IMAGE = Target(_ARGUMENTS, "EngineArgs._get_min_mm_batched_tokens", ("model_config",))
DRAIN_FLAG = Target(_ARGUMENTS, "EngineArgs.shutdown_timeout")

API_KEY_VARIABLE = "VLLM_API_KEY"

GENERATE = Target("vllm.v1.engine.async_llm", "AsyncLLM.generate", ("self", "prompt", "sampling_params"))
TRACK_OUTPUT = Target("vllm.v1.engine.output_processor", "OutputProcessor.add_request", ("self", "request"))
OUTPUT_STATE = Target(
    "vllm.v1.engine.output_processor",
    "RequestState",
    mentions=("detokenizer", "sent_tokens_offset", "logprobs_processor"),
)
NEW_OUTPUT_STATE = Target(OUTPUT_STATE.module, "RequestState.__init__", ("self",), mentions=("parent_req",))
PROCESS_OUTPUTS = Target(
    OUTPUT_STATE.module,
    "OutputProcessor.process_outputs",
    ("self", "engine_core_outputs"),
    mentions=("request_states",),
)
RELEASE_OUTPUTS = Target(OUTPUT_STATE.module, "OutputProcessor.abort_requests", ("self", "request_ids", "internal"))
SEND_ABORTS = Target(GENERATE.module, "AsyncLLM", mentions=("reqs_to_abort",))
LOGPROB = Target("vllm.logprobs", "Logprob")
TAKE_REQUEST = Target(_CORE, "EngineCore.preprocess_add_request", ("self", "request"))
APPEND_OUTPUT = Target("vllm.v1.request", "Request.append_output_token_ids", ("self",))
ACCEPT_TOKENS = Target("vllm.v1.structured_output", "StructuredOutputManager.accept_tokens", ("self", "request"))
SHOULD_ADVANCE = Target("vllm.v1.structured_output", "StructuredOutputManager.should_advance", ("self", "request"))
FIRST_RUNNER = Target("vllm.v1.worker.gpu_model_runner", "GPUModelRunner")
RUNNER_REQUEST = Target("vllm.v1.worker.gpu_input_batch", "CachedRequestState.__post_init__", ("self",))

LOADER = Target("vllm.model_executor.model_loader.base_loader", "BaseModelLoader.load_model", ("self",))
CONSTRUCT = Target(LOADER.module, "initialize_model")
HAS_ONEDNN = Target("vllm._custom_ops", "_supports_onednn")

_WORKER_UTILS, _BLOCK_POOL = "vllm.v1.worker.utils", "vllm.v1.core.block_pool"
ALLOCATE = Target(_GPU_WORKER, "Worker.initialize_from_config", ("self", "kv_cache_config"))
OLDER_BUFFER = Target(_WORKER_UTILS, "allocate_kv_cache", mentions=("zeros", "size"))
BUFFER = Target(_WORKER_UTILS, "_allocate_kv_cache_buffer", mentions=("zeros",))
EXTENSIBLE = Target(
    "vllm.v1.worker.extensible_kv_cache",
    "ExtensibleKVCache",
    mentions=("segment_offsets", "segment_strides", "capacity_blocks", "warmup_committable_blocks", "release_physical"),
)
_RESIZING = (
    Target(_BLOCK_POOL, "BlockPool", mentions=("blocks", "free_block_queue", "num_gpu_blocks", "popleft_n", "ref_cnt")),
    Target(_BLOCK_POOL, "BlockPool.move_block_hashes", ("self", "src_block", "dst_block")),
    Target("vllm.v1.core.kv_cache_manager", "KVCacheManager", mentions=("block_pool", "coordinator")),
    Target("vllm.v1.core.kv_cache_coordinator", "KVCacheCoordinator", mentions=("single_type_managers",)),
    Target(_BLOCK_POOL, "BlockPool.evict_blocks", ("self", "block_ids")),
    Target(_BLOCK_POOL, "BlockPool.free_blocks", ("self", "ordered_blocks")),
)

RUNNER_SAMPLE = Target(
    "vllm.v1.worker.gpu.model_runner", "GPUModelRunner.sample", ("self", "hidden_states", "input_batch")
)
V41_LATE_LAYERS = Target(
    "vllm.models.deepseek_v41.decoder_replay_layers",
    "DecoderReplayLayers._run",
    ("self", "hidden_states"),
    mentions=("replay_batch",),
)
COUNT_NANS = tuple(
    Target(f"vllm.v1.worker.gpu.{module}", "get_num_nans", ("logits",))
    for module in ("sample.sampler", "spec_decode.rejection_sampler")
)
FIRST_RUNNER_SAMPLE = Target(FIRST_RUNNER.module, "GPUModelRunner._sample", ("self", "logits", "spec_decode_metadata"))
FIRST_RUNNER_BOOKKEEPING = Target(
    FIRST_RUNNER.module,
    "GPUModelRunner._bookkeeping_sync",
    ("self", "scheduler_output", "sampler_output", "logits", "hidden_states"),
)
TP_GROUP = Target("vllm.distributed.parallel_state", "get_tp_group")
# Without these the first runner's keys are not read for NaN.
FIRST_RUNNER_KEYS = (
    TP_GROUP,
    Target(FIRST_RUNNER.module, FIRST_RUNNER.name, mentions=("dcp_world_size", "num_spec_tokens", "kv_cache_config")),
    Target(
        FIRST_RUNNER.module,
        "GPUModelRunner._prepare_inputs",
        mentions=("seq_lens", "query_start_loc", "discard_request_mask"),
    ),
    Target(RUNNER_REQUEST.module, "InputBatch", mentions=("num_computed_tokens_cpu", "num_prompt_tokens")),
    Target("vllm.v1.worker.block_table", "MultiGroupBlockTable", mentions=("block_tables",)),
    Target("vllm.v1.worker.block_table", "BlockTable.get_device_tensor", ("self", "num_reqs")),
)
MAKE_OUTPUT = Target(
    OUTPUT_STATE.module,
    "RequestState.make_request_output",
    ("self", "new_token_ids", "pooling_output", "finish_reason", "stop_reason"),
)
PASSED_ON_ERROR = Target(GENERATE.module, "InputStreamError")
GENERATION_ERROR = Target("vllm.exceptions", "GenerationError")
FINISHED_ERROR = Target("vllm.v1.request", "RequestStatus.FINISHED_ERROR")
CORE_OUTPUT = Target("vllm.v1.engine", "EngineCoreOutput")
CORE_OUTPUTS = Target("vllm.v1.engine", "EngineCoreOutputs")
_RECOVERING = (
    Target(SCHEDULE.module, "Scheduler.update_from_output", ("self",), mentions=("num_nans_in_logits",)),
    Target(SCHEDULE.module, "Scheduler._preempt_request", ("self", "request", "timestamp", "drop_stale_output")),
    Target(_BLOCK_POOL, "BlockPool.evict_blocks", ("self", "block_ids")),
    Target("vllm.v1.core.kv_cache_manager", "KVCacheManager.get_block_ids", ("self", "request_id")),
)

_CONNECTORS, _OFFLOAD = "vllm.distributed.kv_transfer.kv_connector.v1", "vllm.v1.kv_offload.base"
_OFFLOADING = f"{_CONNECTORS}.offloading_connector"
RANKS_CONNECTOR = Target("vllm.distributed.kv_transfer", "get_kv_transfer_group")
GROUP_OF_KEY = Target(_OFFLOAD, "get_offload_group_idx", ("key",))
VERIFY_CONNECTOR = Target("vllm.config.vllm", "VllmConfig._verify_kv_transfer_compat", ("self",))
# Only a launch with `prefix_cache.disk` needs these, and its launcher checks them.
DISK = (
    RANKS_CONNECTOR,
    GROUP_OF_KEY,
    Target(f"{_CONNECTORS}.base", "KVConnectorBase_V1.get_transfer_results", ("self", "finished_req_ids")),
    Target(_OFFLOADING, "OffloadingConnector", mentions=("connector_scheduler", "connector_worker", "create_spec")),
    Target(_OFFLOADING, "OffloadingConnector.get_num_new_matched_tokens", ("self", "request", "num_computed_tokens")),
    Target(_OFFLOADING, "OffloadingConnector.handle_preemptions", ("self", "kv_connector_metadata")),
    Target(_OFFLOADING, "OffloadingConnector.register_kv_caches", ("self", "kv_caches")),
    Target(
        f"{_CONNECTORS}.offloading.worker",
        "OffloadingConnectorWorker.handle_preemptions",
        mentions=("_unsubmitted_store_jobs", "submit_store", "wait"),
    ),
    Target(_OFFLOAD, "OffloadingManager.get_load_source", ("self", "key", "req_context")),
    Target(_OFFLOAD, "OffloadingManager.has_pending_work", ("self",)),
    Target(_OFFLOAD, "ReqContext.get_offload_key_position", ("self", "key")),
    Target(_OFFLOAD, "OffloadPolicy.REQUEST_LEVEL"),
    IS_READY,
    Target(SCHEDULE.module, "Scheduler._handle_failed_recving", ("self", "failed_req_ids")),
    Target(SCHEDULE.module, "Scheduler", mentions=("kv_holding_waiting", "failed_recving", "_inflight_prefills")),
    Target(SCHEDULE.module, "Scheduler.reset_prefix_cache", ("self", "reset_running_requests", "reset_connector")),
    Target(_CORE, "EngineCore.collective_rpc", ("self", "method", "timeout", "args")),
)

GROUP_OF_HASH = Target(_KV_UTILS, "get_group_id", ("key",))
# Without these a launch keeps no KV cache for the next.
KEEPING = (
    GROUP_OF_HASH,
    Target(_KV_UTILS, "resolve_none_hash_seed"),  # without it, each process has hashes of its own
    Target(_BLOCK_POOL, "BlockPool", mentions=("hash_block_size", "block_hash_num_tokens")),
    Target(
        _BLOCK_POOL,
        "BlockPool.cache_full_blocks",
        ("self", "request", "blocks", "num_cached_blocks", "num_full_blocks", "block_size"),
    ),
    Target(_BLOCK_POOL, "BlockPool._insert_block_hash", ("self", "block_hash_with_group_id", "block", "num_tokens")),
    Target(_BLOCK_POOL, "BlockPool._remove_cached_block_hashes", ("self", "block")),
    Target(_BLOCK_POOL, "BlockPool._maybe_evict_cached_block", mentions=("_remove_cached_block_hashes",)),
    Target(_BLOCK_POOL, "BlockPool.reset_prefix_cache", ("self",)),
)

NEEDS = (
    Need("boot", (INIT_DEVICE, CALL_BY_NAME)),
    Need("boot", (LOAD_MODEL,), only_with=LOAD_MODEL),
    Need("boot", (INIT_CACHES, COLLECTIVE_RPC), in_rank=False),
    Need("ceiling", (GPU_AVAILABLE_MEMORY,), device="cuda"),
    Need("ceiling", (REQUEST_MEMORY,), device="cuda", only_with=REQUEST_MEMORY),
    Need("ceiling", (PROFILING,), device="cuda", only_with=PROFILING),
    Need("ceiling", (CPU_AVAILABLE_MEMORY,), device="cpu"),
    Need("kv", (SET_CONTEXT, CURRENT_CONFIG, CONCURRENCY, BLOCK_SIZES)),
    Need("kv", (GPU_AVAILABLE_MEMORY, REQUEST_MEMORY), device="cuda"),
    Need("kv", (CPU_AVAILABLE_MEMORY,), device="cpu"),
    Need("kv", (WARM_UP,), device="cuda"),
    Need("kv", (PROFILING,), device="cuda", only_with=PROFILING),
    Need("kv", (EXTEND_KV,), device="cuda", only_with=EXTEND_KV),
    Need("kv", (BUILDER, BUILDER_GROUPS, BUILDER_BLOCK_BYTES), only_with=BUILDER),
    Need("kv", (LAYER_CONFIGS,), only_with=LAYER_CONFIGS),
    Need("kv", (SPECS,), only_without=LAYER_CONFIGS),
    Need("kv", (SPEC_GROUPS, SPEC_BLOCK_BYTES, SPEC_CONFIG), only_without=BUILDER),
    Need("probe", (EMPTY_STEP, NEW_REQUEST, SAMPLING_PARAMS, POOLING_PARAMS)),
    Need("probe", (BLOCK_COUNTER, TEAR_DOWN), device="cuda"),
    Need("probe", (FIXED_DRAFTS,), device="cuda", only_with=FIXED_DRAFTS),
    Need("knobs", (BUSY_LOOP, HANDLE_REQUEST), in_rank=False),
    Need("chunks", (SCHEDULE,)),
    Need("chunks", (STEP_STATE, FIND_HIT), in_rank=False),
    Need("chunks", (IS_READY,), only_with=IS_READY),
    Need("chunks", (IS_BLOCKED, UNBLOCK), only_without=IS_READY),
    Need("chunks", (SPLIT_AT_BLOCKS, BATCH_DEFAULTS, LARGEST_IMAGE), optional=True),
    Need("chunks", (SKIPPED_ROWS,), only_with=SKIPPED_ROWS, optional=True),
    Need("pacing", (STEP_RESULT,), in_rank=False),
    Need("release", (EXECUTE,)),
    Need("release", (SAMPLE,), only_with=SAMPLE),
    Need("release", (SLEEP, WAKE), only_with=SLEEP),
    Need("logits", (INDEXER,), optional=True),
    Need("resize", (ALLOCATE,)),
    Need("resize", (OLDER_BUFFER,), only_without=BUFFER, in_rank=False),
    Need("resize", (BUFFER,), only_with=BUFFER, in_rank=False),
    Need("resize", _RESIZING, in_rank=False),
    Need("resize", (EXTENSIBLE,), device="cuda", only_with=EXTEND_KV, in_rank=False),
    Need("resume", (GENERATE, TRACK_OUTPUT, OUTPUT_STATE, LOGPROB, TAKE_REQUEST, APPEND_OUTPUT), in_rank=False),
    Need("resume", (SHOULD_ADVANCE,), only_without=ACCEPT_TOKENS, in_rank=False),
    Need("resume", (RUNNER_REQUEST,), only_with=FIRST_RUNNER, in_rank=False),
    Need("abort", (NEW_OUTPUT_STATE, PROCESS_OUTPUTS, RELEASE_OUTPUTS, SEND_ABORTS), in_rank=False),
    Need("nan", (BUSY_LOOP, RUNNER_SAMPLE, FINISHED_ERROR, CORE_OUTPUT, CORE_OUTPUTS, *_RECOVERING), in_rank=False),
    Need("nan", (MAKE_OUTPUT, PASSED_ON_ERROR, GENERATION_ERROR), in_rank=False),
    Need("nan", (FIRST_RUNNER_SAMPLE, FIRST_RUNNER_BOOKKEEPING), only_with=FIRST_RUNNER, in_rank=False),
    Need("nan", (V41_LATE_LAYERS,), only_with=V41_LATE_LAYERS, optional=True),
)
USES: Uses = {
    Lever.KV: ("kv",),
    Lever.PROBE: ("kv", "probe"),
    Lever.CEILING: ("ceiling",),
    Lever.RELEASE: ("release",),
    Lever.KNOBS: ("knobs",),
    Lever.CHUNKS: ("knobs", "chunks"),
    Lever.HOLDS: ("knobs", "chunks"),
    Lever.LOGITS: ("logits",),
    Lever.RESIZE: ("kv", "knobs", "chunks", "resize"),
    **dict.fromkeys(SCHEDULING, ("knobs", "chunks", "pacing")),
}
NATIVE = {"extensible KV": EXTEND_KV}
