"""The engines, caches and requests with which the disk has been seen to give the right answers."""

from collections.abc import Callable, Sequence
from typing import Any

from tidegate.adapters.disk.orders import CANARY_SALT
from tidegate.adapters.patching.hooks import AdapterError
from tidegate.adapters.patching.sources import Sources
from tidegate.adapters.vllm import targets

FULL_ATTENTION = "FullAttentionManager"
_KINDS_OF_CACHE = (FULL_ATTENTION, "SlidingWindowManager", "MambaManager")
_KINDS_OF_SPECULATION = ("draft_model",)
_KV_TYPES = ("auto", "float16", "bfloat16")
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
    sources = Sources.of("vllm")
    try:
        for target in targets.DISK:
            sources.check(target)
    except AdapterError as error:
        return f"{_KEY} needs the offloading connector of vLLM 0.32 to 0.35: {error}"
    return ""


def engine_problem(vllm_config: Any, checks_for_nan: bool) -> str:
    cache, model, speculation = vllm_config.cache_config, vllm_config.model_config, vllm_config.speculative_config
    if not checks_for_nan:
        return f"{_KEY} needs the check for NaN, whose hooks do not fit this build; `tidegate doctor` says why"
    if not cache.enable_prefix_caching:
        return f"{_KEY} needs vLLM's prefix cache, which is off; add --enable-prefix-caching"
    if not cache.prefix_caching_hash_algo.startswith("sha256"):
        return f"{_KEY} needs hashes that outlast a restart, and {cache.prefix_caching_hash_algo} gives none"
    if model.runner_type != "generate" or model.is_encoder_decoder:
        return f"{_KEY} is only for decoders that generate text"
    if model.use_mla:
        return _unproven("latent attention (MLA)")
    if cache.cache_dtype not in _KV_TYPES:
        return _unproven(f"a KV cache of {cache.cache_dtype}")
    if getattr(cache, "use_replayssm", False):
        return _unproven("ReplaySSM, which keeps a part of each state outside the cache")
    if speculation is not None and speculation.method not in _KINDS_OF_SPECULATION:
        return _unproven(f"speculation by {speculation.method}")
    return ""


def cache_problem(kinds: Sequence[str]) -> str:
    """`kinds` has the name of the class that manages each group of the cache."""
    return next((_unproven(f"the cache of a {kind}") for kind in kinds if kind not in _KINDS_OF_CACHE), "")


def may_use_disk(request: Any) -> bool:
    """A LoRA's hash has only its name and path, and an image's may have a name that a client gave it. After a restart
    or a new load, either can stand for other content."""
    is_canary = (request.cache_salt or "").startswith(CANARY_SALT)
    is_plain_text = not (request.mm_features or request.prompt_embeds is not None or request.resumable)
    return is_plain_text and request.lora_request is None and not is_canary


def _unproven(subject: str) -> str:
    return f"{_KEY} has not been shown to give the right answers with {subject}; take the key out"
