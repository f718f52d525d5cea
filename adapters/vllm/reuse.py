"""The engines and requests whose blocks a later generation may take over, from the disk or the kept cache.

A block is kept whole and under vLLM's own hash. So it serves whatever an ordinary hit would, unless something that a
hit needs lies outside the blocks. With MTP or EAGLE, vLLM's hash covers the token after a block, or its hit leaves the
last block out. A problem is a phrase that follows the name of the disk or of the kept cache.
"""

from typing import Any

from tidegate.adapters.disk.orders import CANARY_SALT
from tidegate.adapters.keeping import proven

FULL_ATTENTION = "FullAttentionManager"
_PLAIN_KV_TYPES = ("auto", "float16", "bfloat16")

# The calls to the ranks that are known to leave the weights as they are. An extension's may do anything.
_KEEP_THE_WEIGHTS = (
    "tidegate_",
    "get_",
    "has_",
    "list_",
    "compute_weight_checksums",
    "init_weight_transfer_engine",
    "shutdown_weight_transfer_engine",
    "release_late_interaction_query_cache",
    "synchronize_device",
    "update_max_model_len",
)


def engine_problem(vllm_config: Any, checks_for_nan: bool, on_disk: bool = False) -> str:
    cache, model = vllm_config.cache_config, vllm_config.model_config
    if not checks_for_nan:
        return "needs the check for NaN, whose hooks do not fit this build (`tidegate doctor` says why)"
    if not cache.enable_prefix_caching:
        return "needs vLLM's prefix cache, which is off without --enable-prefix-caching"
    if not cache.prefix_caching_hash_algo.startswith("sha256"):
        return f"needs hashes that outlast a restart, and {cache.prefix_caching_hash_algo} gives none"
    if model.runner_type != "generate" or model.is_encoder_decoder:
        return "is only for decoders that generate text"
    if getattr(cache, "use_replayssm", False):
        return "cannot be used with ReplaySSM, which keeps a part of each state outside the cache"
    if getattr(vllm_config.attention_config, "hisparse_config", None) is not None:
        return "cannot be used with HiSparse, which keeps most blocks on the host"
    traits = ["latent attention (MLA)"] if model.use_mla else []
    if cache.cache_dtype not in _PLAIN_KV_TYPES:
        traits.append(f"a KV cache of {cache.cache_dtype}")
    if vllm_config.speculative_config is not None:
        traits.append(f"speculation by {vllm_config.speculative_config.method}")
    return proven.problem(traits, on_disk)


def kinds_of_cache(scheduler: Any) -> list[str]:
    """Return the name of the class that manages each group of the cache."""
    return [type(group).__name__ for group in scheduler.kv_cache_manager.coordinator.single_type_managers]


def cache_problem(scheduler: Any, on_disk: bool = False) -> str:
    return proven.problem((f"the cache of a {kind}" for kind in kinds_of_cache(scheduler)), on_disk)


def may_outlast(request: Any) -> bool:
    """A LoRA's hash has only its name and path, and an image's may have a name that a client gave it. After a restart
    or a new load, either can stand for other content."""
    is_canary = (request.cache_salt or "").startswith(CANARY_SALT)
    is_plain_text = not (request.mm_features or request.prompt_embeds is not None or request.resumable)
    return is_plain_text and request.lora_request is None and not is_canary


def may_change_weights(method: Any) -> bool:
    """`method` is that of a call to the ranks."""
    return not str(method).startswith(_KEEP_THE_WEIGHTS)
