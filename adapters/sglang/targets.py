"""Every symbol of SGLang that Tidegate wraps or calls."""

from tidegate.adapters.patching.hooks import Need, Target
from tidegate.adapters.patching.survey import Uses
from tidegate.adapters.protocol.levers import Lever
from tidegate.adapters.sglang.indexer import digests

_SCHEDULER = "sglang.srt.managers.scheduler"
_BATCH = "sglang.srt.managers.schedule_batch"
_WORKER = "sglang.srt.managers.tp_worker"
_CONFIGURATOR = "sglang.srt.mem_cache.kv_cache_configurator"

SCHEDULER_INIT = Target(_SCHEDULER, "Scheduler.__init__", ("self",))
EVENT_LOOP = Target(_SCHEDULER, "Scheduler.run_event_loop", ("self",))
PARALLEL = Target("sglang.srt.runtime_context", "get_parallel")
LAUNCH = Target("sglang.srt.entrypoints.engine", "Engine._launch_subprocesses", ("cls",))
DETOKENIZER_DISPATCH = Target(
    "sglang.srt.managers.detokenizer_manager", "DetokenizerManager.init_request_dispatcher", ("self",)
)

ADMIN_KEY_VARIABLE = "SGLANG_ADMIN_API_KEY"
ADMIN_AUTH = Target("sglang.srt.utils.auth", "decide_request_auth")
ADMIN_KEY_FROM_ENV = Target("sglang.srt.environ", f"Envs.{ADMIN_KEY_VARIABLE}")

LOAD_MODEL = Target("sglang.srt.model_executor.model_runner", "ModelRunner.load_model", ("self",))
CONSTRUCT = Target("sglang.srt.model_loader.loader", "_initialize_model")
LOADERS = tuple(Target(CONSTRUCT.module, f"{kind}ModelLoader.load_model", ("self",)) for kind in ("Default", "Dummy"))
INIT_WORKERS = Target(_SCHEDULER, "Scheduler.init_model_worker", ("self",))

INIT_POOLS = Target(_SCHEDULER, "Scheduler.init_memory_pools", ("self",))
INIT_CONFIGURATOR = Target(
    "sglang.srt.model_executor.model_runner", "ModelRunner.init_kv_cache_configurator", ("self",)
)
AVAILABLE_BYTES = Target(
    _CONFIGURATOR, "KVCacheConfigurator._profile_available_bytes", ("self", "pre_model_load_memory")
)
TOKEN_CONSTRAINTS = Target(_CONFIGURATOR, "KVCacheConfigurator._apply_token_constraints", ("self", "token_capacity"))
MAX_REQUESTS = Target(_CONFIGURATOR, "KVCacheConfigurator.resolve_max_num_reqs", ("self", "token_capacity"))
CONFIG_FROM_BUDGET = Target(_CONFIGURATOR, "KVCacheConfigurator.config_from_budget", ("self", "budget_bytes"))
LOGICAL_CAPACITY = Target(_CONFIGURATOR, "KVCacheConfigurator.logical_token_capacity", ("self",))
FREE_MEMORY = Target(_CONFIGURATOR, "get_available_gpu_memory")
SCHEDULE = Target("sglang.srt.runtime_context", "get_schedule")
EXECUTION = Target("sglang.srt.runtime_context", "get_exec")
CONTEXT = Target("sglang.srt.runtime_context", "get_context")
SET_FOR_A_WHILE = Target("sglang.srt.runtime_context", "_ConfigBag.override", ("self",))
SLOTS_PER_REQUEST = Target(_CONFIGURATOR, "KVCacheConfigurator._calculate_mamba_ratio", ("self",))
DRAFT_TOKENS = Target("sglang.srt.runtime_context", "max_speculative_num_draft_tokens")

REQUEST = Target(_BATCH, "Req")
NEW_BATCH = Target(
    _BATCH,
    "ScheduleBatch.init_new",
    ("cls", "reqs", "req_to_token_pool", "token_to_kv_pool_allocator", "tree_cache", "model_config", "spec_algorithm"),
)
SAMPLING_PARAMS = Target("sglang.srt.sampling.sampling_params", "SamplingParams")
NO_SPECULATION = Target("sglang.srt.speculative.spec_info", "SpeculativeAlgorithm.NONE")
EAGER_RUNNER = Target("sglang.srt.model_executor.runner.eager_runner", "EagerRunner")
PREPARE_LAUNCH = Target(
    "sglang.srt.managers.scheduler_components.post_capture_transient", "_prepare_launch", ("batch", "model_runner")
)
NO_TREE = Target("sglang.srt.managers.scheduler_components.post_capture_transient", "_ProbeTreeCache")

SET_STATE = Target(_SCHEDULER, "Scheduler.set_internal_state", ("self", "recv_req"))
SET_STATE_ROUTE = Target("sglang.srt.entrypoints.http_server", "set_internal_state", ("obj", "request"))
SEND_STATE = Target("sglang.srt.managers.tokenizer_manager", "TokenizerManager.set_internal_state", ("self", "obj"))
SET_STATE_INPUT = Target("sglang.srt.managers.io_struct", "SetInternalStateReq")
SET_STATE_OUTPUT = Target("sglang.srt.managers.io_struct", "SetInternalStateReqOutput")

OWN_FREE_MEMORY = Target(_SCHEDULER, "get_available_gpu_memory", ("device", "gpu_id", "distributed"))
ADD_PRELOADED = Target(LOAD_MODEL.module, "ModelRunner.account_preloaded_weights", ("self",))

RUN_BATCH = Target(_SCHEDULER, "Scheduler.run_batch", ("self", "batch"))
FORWARD = Target("sglang.srt.model_executor.model_runner", "ModelRunner.forward", ("self", "forward_batch"))

_ADMISSION = "sglang.srt.managers.scheduler_components.prefill_admission"
CONTINUE_REQUEST = Target(_ADMISSION, "PrefillAdder.add_chunked_req", ("self", "req"))
ADD_REQUEST = Target(_ADMISSION, "PrefillAdder.add_one_req", ("self", "req"))
STATE_GRID = Target(_ADMISSION, "mamba_prefill_chunk_grid", ("tree_cache",))
NOT_NOW = Target(_ADMISSION, "AddReqResult.OTHER")
NEXT_REQUEST = Target(_ADMISSION, "AddReqResult.CONTINUE")
UNDO_MATCH = Target(_SCHEDULER, "Scheduler._drop_unadmitted_match", ("self", "req"))
NEW_PREFILL = Target(_SCHEDULER, "Scheduler.get_new_batch_prefill", ("self",))
RETRACT = Target(_SCHEDULER, "Scheduler._retract_batches", ("self", "batches"))

BATCH_PLAN = Target(_SCHEDULER, "NextBatchPlan")
BATCH_RESULT = Target(_SCHEDULER, "Scheduler.process_batch_result", ("self", "batch", "result"))
ABORT_CHUNKED = Target(_SCHEDULER, "Scheduler._abort_chunked", ("self", "recv_req"))
ADMITS_LORA = Target(_SCHEDULER, "Scheduler.can_schedule_lora_req", ("self", "req", "running_loras"))
RANK_QUEUE = Target("sglang.srt.managers.schedule_policies.planner", "SchedulePlanner.calc_priority", ("self",))
MATCH_PREFIX = Target("sglang.srt.mem_cache.common", "match_kv_cache", ("req", "tree_cache"))
_PACING = (
    Target(_SCHEDULER, NEW_PREFILL.name, ("self", "running_batch")),
    Target(_SCHEDULER, "Scheduler", mentions=("chunked_req", "has_waiting_grammars", "is_mixed_chunk", "tp_cpu_group")),
)
_ORDERING = (
    Target(_SCHEDULER, "Scheduler.get_admission_cap", ("self",)),
    Target(_SCHEDULER, "Scheduler.chunked_req", mentions=("chunked_reqs",)),
    Target(_SCHEDULER, "Scheduler.process_pending_chunked_abort", mentions=("_pending_chunked_abort_reason",)),
    Target("sglang.srt.managers.scheduler_components.request_list", "IndexedReqList", mentions=("_abort",)),
    Target(_ADMISSION, "PrefillAdder", mentions=("memory_budget", "total_offset")),
)

_ATTENTION = "sglang.srt.layers.attention"
V41_LOGITS = Target(f"{_ATTENTION}.dsv4.v41_indexer.scoring", "_prefill_score_budget_bytes", ("default",))
V41_TILE_ROWS = Target(
    "sglang.kernels.ops.attention.dsv4.index_logits", "flat_index_logits_rows_per_tile", ("rows", "width")
)
V41_DEFAULT_BYTES = 2 << 30
DSA_LOGITS = Target(f"{_ATTENTION}.dsa.dsa_indexer", "Indexer._get_mqa_logits_budget_bytes", ("self",))
SHARED_LOGITS = Target(f"{_ATTENTION}.mqa_logits_utils", "mqa_logits_budget_bytes")
V4_INDEXER = Target(
    f"{_ATTENTION}.dsv4.indexer",
    "C4IndexerBackendMixin.forward_c4_indexer",
    ("self", "x", "q_lora", "c4_indexer", "forward_batch"),
    mentions=("deep_gemm_metadata", "rows_per_chunk", "topk_metadata_chunks", "max_compressed_seq_len"),
)
V4_SCRATCH = Target(
    f"{_ATTENTION}.dsv4.sparse_prefill_utils",
    "SparsePrefillKVBuffer._reserve",
    ("self", "num_tokens", "dtype"),
    mentions=("_buffer",),
)

_TOKENIZER = "sglang.srt.managers.tokenizer_manager"
GENERATE = Target(_TOKENIZER, "TokenizerManager.generate_request", ("self", "obj"))
TOKENIZED = Target(_TOKENIZER, "TokenizerManager._create_tokenized_object", ("self", "obj"))
OUTPUT_FORM = Target(_TOKENIZER, "TokenizerManager", mentions=("incremental_streaming_output",))
OUTPUT_STATE = Target(_TOKENIZER, "ReqState")
NEW_OUTPUT_STATE = Target(_TOKENIZER, "ReqState.__init__")  # of a dataclass, so the source does not show it
HANDLE_OUTPUTS = Target(
    _TOKENIZER,
    "TokenizerManager._handle_batch_output",
    ("self", "recv_obj"),
    mentions=("rids", "finished_reasons", "rid_to_state"),
)
TO_SCHEDULER = Target(_TOKENIZER, "TokenizerManager._dispatch_to_scheduler", ("self", "obj"))
ABORT_INPUT = Target(SET_STATE_INPUT.module, "AbortReq")
ENQUEUE = Target(_SCHEDULER, "Scheduler._add_request_to_queue", ("self", "req"))
COUNT_REASONING = Target(
    "sglang.srt.managers.scheduler_components.batch_result_processor",
    "SchedulerBatchResultProcessor._maybe_update_reasoning_tokens",
    ("self", "req"),
)
RETRACTED_STATE = Target(_SCHEDULER, "Req", mentions=("retracted_stain", "logprob", "to_finish"))
OLDER_PENALTIES = Target(_BATCH, "ScheduleBatch.cumulate_penalty_output_tokens")

_POOLS, _TREE = "sglang.srt.mem_cache.memory_pool", "sglang.srt.mem_cache.unified_radix_cache"
_TREE_CORE = "sglang.srt.mem_cache.unified_cache.unified_tree_core_interface"
NEW_POOLS = tuple(
    Target(_POOLS, f"{name}.__init__", ("self", "size", "page_size"))
    for name in ("MHATokenToKVPool", "MLATokenToKVPool")
)
SPARSE_POOL = Target(_POOLS, "DSATokenToKVPool.__init__", ("self", "size", "page_size"))
WINDOW_ALLOCATOR = Target("sglang.srt.mem_cache.allocator.swa", "SWATokenToKVPoolAllocator.__init__", ("self", "size"))
_V4_POOLS = "sglang.srt.mem_cache.deepseek_v4_memory_pool"
V4_POOL = Target(_V4_POOLS, "DeepSeekV4TokenToKVPool.__init__", ("self", "max_num_reqs", "swa_size", "c4_size"))
V4_SIZES = ("full_size", "c4_size", "c128_size")
V4_COMPRESSED = Target(_V4_POOLS, "DeepSeekV4TokenToKVPool._init_compressed_pools", ("self",))
V4_PARTS = tuple(
    Target(_V4_POOLS, f"{name}.__init__", ("self", "size", "page_size"))
    for name in ("DeepSeekV4SingleKVPool", "DeepSeekV4IndexerPool")
)
NEXT_BATCH = Target(_SCHEDULER, "Scheduler.get_next_batch_to_run", ("self",))
EVICTION = Target("sglang.srt.mem_cache.base_prefix_cache", "EvictParams")
TOKEN_COMPONENT = Target("sglang.srt.mem_cache.unified_cache.component_type", "BASE_COMPONENT_TYPE")
_RESIZING = (
    Target(_SCHEDULER, "Scheduler.request_lists", ("self",)),
    Target(_SCHEDULER, "Scheduler", mentions=("pool_stats_observer", "tp_cpu_group", "enable_hisparse")),
    Target(_TREE, "UnifiedRadixCache", mentions=("tree_core", "linker", "cache_controller", "last_node")),
    Target(_POOLS, "ReqToTokenPool", mentions=("free_slots", "holds_kv", "kv_allocated_len")),
    Target(_TREE, "UnifiedRadixCache.evict", ("self", "params")),
    Target("sglang.srt.mem_cache.static_kv_storage", "StaticKVStorage.bind_shape", ("self", "shape")),
    Target("sglang.srt.mem_cache.allocator.base", "BaseTokenToKVPoolAllocator.merge_and_sort_free", ("self",)),
    Target(_TREE_CORE, "UnifiedTreeCoreInterface.evict_device_start", ("self", "component_type", "request_cnt")),
    Target(_TREE_CORE, "UnifiedTreeCoreInterface.evict_device_next_node", ("self", "component_type", "tracker")),
    Target(_TREE_CORE, "UnifiedTreeCoreInterface.get_parent_node_id", ("self", "node_id")),
    Target(_TREE_CORE, "UnifiedTreeCoreInterface.get_component_device_value", ("self", "node_id", "component_type")),
)

TREE_KEY = Target("sglang.srt.mem_cache.radix_cache", "RadixKey")
INSERTION = Target(EVICTION.module, "InsertParams")
LOOK_UP = Target(EVICTION.module, "MatchPrefixParams")
CACHE_REQUEST = Target(_TREE, "UnifiedRadixCache._checkpoint_into_tree", ("self", "req"), mentions=("insert",))
INSERT = Target(_TREE, "UnifiedRadixCache.insert", ("self", "params"))
RESET_TREE = Target(_TREE, "UnifiedRadixCache.reset", ("self",))
DISPATCH = Target("sglang.srt.utils.common", "TypeBasedDispatcher.__call__", ("self", "obj"))
STATE_POOL = Target(_POOLS, "MambaPool.__init__", ("self",), mentions=("mamba_cache", "replayssm_is_mamba2"))
# Without these a launch keeps no KV cache for the next.
KEEPING = (
    *(TREE_KEY, INSERTION, LOOK_UP, CACHE_REQUEST, INSERT, RESET_TREE, DISPATCH, STATE_POOL),
    Target(TREE_KEY.module, "RadixKey.raw_token_ids", ("self",)),
    Target(EVICTION.module, "MatchResult.full_kv_hit_length"),
    Target(EVICTION.module, "MatchResult.last_visited_node_id"),
    Target(EVICTION.module, "InsertResult.record_adopted_range", mentions=("adopted_ranges",)),
    Target(EVICTION.module, "InsertParams.set_evicted_seqlen", ("self", "component_type", "length")),
    Target(_POOLS, "HybridReqToTokenPool", mentions=("mamba_allocator", "mamba_ckpt_pool", "register_slot_state")),
    Target(_SCHEDULER, "Req", mentions=("retraction_count", "skip_radix_cache_insert", "kv_committed_len")),
    Target(_TREE, "UnifiedRadixCache", mentions=("_components_tuple", "bidir_prefix_len", "cache_protected_len")),
    Target(_SCHEDULER, "Scheduler", mentions=("_request_dispatcher", "forward_ct")),
)

_LINKER = "sglang.srt.mem_cache.unified_cache.unified_cache_linker"
PAGE_HASHES = Target("sglang.srt.mem_cache.utils", "get_hash_str", ("token_ids", "prior_hash", "page_size"))
START_LOAD = Target(_LINKER, "UnifiedCacheLinkerWrapper.prefetch", ("self", "req"), mentions=("lookup",))
END_LOAD = Target(_LINKER, "UnifiedCacheLinkerWrapper._finish_prefetch", ("self", "request"), mentions=("prefetches",))
# Only a launch with `prefix_cache.disk` needs these.
DISK = (
    *(PAGE_HASHES, START_LOAD, END_LOAD),
    Target(_LINKER, "UnifiedCacheLinker.offload", ("self", "transfers", "session_id")),
    Target(_LINKER, "UnifiedCacheLinker.prefetch", ("self", "transfers")),
    Target(_TREE, "UnifiedRadixCache.init_cache_linker", ("self", "cache_linker"), mentions=("prefetch_policy",)),
    Target(_TREE_CORE, "UnifiedTreeCoreInterface.backfill_missing_hash_values", ("self",)),
    Target(_SCHEDULER, "Scheduler._prefetch_kvcache", mentions=("enable_unified_cache_external_linker", "linker")),
)

_SAMPLING = "sglang.srt.sampling.sampling_pipeline"
_RETIRER = "sglang.srt.managers.scheduler_components.request_retirer"
SAMPLE = Target(LOAD_MODEL.module, "ModelRunner.sample", ("self", "logits_output"))
LAST_ROWS = Target(
    "sglang.srt.layers.logits_processor",
    "LogitsProcessor._get_pruned_states",
    ("self", "hidden_states", "hidden_states_before_norm", "aux_hidden_states", "logits_metadata"),
)
V41_LAST_WRITE = Target(f"{_ATTENTION}.deepseek_v4_backend", "DeepseekV4AttnBackend.write_tail_source_kv", ("self",))
BEFORE_VERIFY = Target(_SAMPLING, "VerifyStep.adjust", ("self", "logits_output"))
AFTER_VERIFY = Target(_SAMPLING, "VerifyStep.commit", ("self", "accept"))
ROWS_TO_COMMIT = Target(COUNT_REASONING.module, "SchedulerBatchResultProcessor._rows_still_in_batch", ("self", "batch"))
ABORT_REASON = Target("sglang.srt.managers.req_types", "FINISH_ABORT")
_RECOVERING = (
    Target("sglang.srt.sampling.verify_accept", "VerifyAccept.accept_rows", ("self",)),
    Target(_SCHEDULER, "Scheduler", mentions=("inflight_steps", "pause_state", "forward_iter", "batch_to_run")),
    Target(_SCHEDULER, "Scheduler.flush_cache", ("self", "empty_cache")),
    Target(_RETIRER, "RequestRetirer.abort", ("self", "req"), mentions=("finished_reason",)),
    Target(_RETIRER, "RequestRetirer.retract", ("self", "req"), mentions=("resumable_by_reprefill",)),
    Target(_TREE, "UnifiedRadixCache._evict_device_next_node", ("self", "component_type", "tracker")),
    Target(_TREE, "UnifiedRadixCache._evict_device_leaf", ("self", "node_id", "tracker")),
)

NEEDS = (
    Need("boot", (SCHEDULER_INIT,)),
    Need("boot", (EVENT_LOOP,), only_with=EVENT_LOOP),
    Need("boot", (LOAD_MODEL,), only_with=LOAD_MODEL),
    Need("boot", (DETOKENIZER_DISPATCH,), in_rank=False, optional=True),
    Need("ceiling", (OWN_FREE_MEMORY,)),
    Need("ceiling", (ADD_PRELOADED,), only_with=ADD_PRELOADED),
    Need("kv", (LAUNCH,), in_rank=False),
    Need("kv", (INIT_POOLS, INIT_CONFIGURATOR, AVAILABLE_BYTES, TOKEN_CONSTRAINTS, MAX_REQUESTS)),
    Need("kv", (CONFIG_FROM_BUDGET, LOGICAL_CAPACITY, FREE_MEMORY, SCHEDULE)),
    Need("kv", (EXECUTION, CONTEXT, SET_FOR_A_WHILE, SLOTS_PER_REQUEST, DRAFT_TOKENS)),
    Need(
        "probe",
        (INIT_WORKERS, REQUEST, NEW_BATCH, SAMPLING_PARAMS, NO_SPECULATION, EAGER_RUNNER, PREPARE_LAUNCH, NO_TREE),
    ),
    Need(
        "probe",
        (
            FORWARD,
            Target(_BATCH, "ScheduleBatch.prepare_for_extend", ("self",)),
            Target(_WORKER, "TpModelWorker.alloc_memory_pool", ("self",)),
            Target(_WORKER, "TpModelWorker.init_attention_backends", ("self",)),
            Target(_WORKER, "TpModelWorker.forward_batch_generation", ("self", "batch")),
        ),
    ),
    Need("knobs", (SET_STATE, SET_STATE_OUTPUT)),
    Need("knobs", (SET_STATE_ROUTE, SEND_STATE, SET_STATE_INPUT), in_rank=False),
    Need("chunks", (CONTINUE_REQUEST, ADD_REQUEST, NOT_NOW, NEXT_REQUEST, UNDO_MATCH)),
    Need("chunks", (STATE_GRID,), only_with=STATE_GRID),
    Need("chunks", (NEW_PREFILL, RETRACT), only_with=RETRACT),
    Need("pacing", (NEW_PREFILL, BATCH_PLAN, RUN_BATCH, BATCH_RESULT)),
    Need("pacing", _PACING, in_rank=False),
    Need("ordering", (ABORT_CHUNKED, ADMITS_LORA, RETRACT, RANK_QUEUE, MATCH_PREFIX)),
    Need("ordering", _ORDERING, in_rank=False),
    Need("release", (RUN_BATCH,)),
    Need("release", (V4_SCRATCH,), optional=True),
    Need("logits", (V41_LOGITS, V41_TILE_ROWS, DSA_LOGITS, SHARED_LOGITS, V4_INDEXER), optional=True),
    digests.NEED,
    Need("resize", (*NEW_POOLS, NEXT_BATCH, EVICTION, TOKEN_COMPONENT)),
    Need("resize", (*_RESIZING, WINDOW_ALLOCATOR), in_rank=False),
    Need("resize", (SPARSE_POOL,), only_with=SPARSE_POOL),
    Need("resize", (V4_POOL, V4_COMPRESSED, *V4_PARTS), only_with=V4_POOL, in_rank=False),
    Need("resume", (GENERATE, TOKENIZED, OUTPUT_FORM, ENQUEUE, COUNT_REASONING, RETRACTED_STATE), in_rank=False),
    Need("abort", (OUTPUT_STATE, HANDLE_OUTPUTS, TO_SCHEDULER, ABORT_INPUT), in_rank=False),
    Need("nan", (SAMPLE, LAST_ROWS, BEFORE_VERIFY, AFTER_VERIFY, ROWS_TO_COMMIT, NEXT_BATCH, RETRACT, ABORT_REASON)),
    Need("nan", _RECOVERING, in_rank=False),
    Need("nan", (V41_LAST_WRITE,), only_with=V41_LAST_WRITE, optional=True),
)
USES: Uses = {
    Lever.KV: ("kv",),
    Lever.PROBE: ("kv", "probe"),
    Lever.CEILING: ("ceiling",),
    Lever.RELEASE: ("release",),
    Lever.KNOBS: ("knobs",),
    Lever.CHUNKS: ("knobs",),
    Lever.HOLDS: ("knobs", "chunks"),
    Lever.LOGITS: ("logits",),
    Lever.RESIZE: ("kv", "knobs", "chunks", "resize"),
    Lever.PAUSES: ("knobs", "pacing"),
    Lever.SHARING: ("knobs", "pacing"),
    Lever.ORDERING: ("knobs", "chunks", "pacing", "ordering"),
}
NATIVE: dict[str, Target] = {}


def is_own_class(method: Target, pool: object) -> bool:
    """A subclass may have more buffers, which a resize would miss."""
    return method.name.startswith(f"{type(pool).__name__}.")
