"""The launches and caches whose pages have been seen to give the right answers in a later generation."""

import hashlib
from typing import Any

from tidegate.adapters.patching.sources import Sources
from tidegate.adapters.protocol.levers import Lever
from tidegate.adapters.rank import Rank
from tidegate.adapters.resizing.backing import Backing
from tidegate.adapters.sglang import targets

_KV_TYPES = ("auto", "bf16", "bfloat16", "float16")
_POOL = "MHATokenToKVPool"


def launch_problem(rank: Rank, server_args: Any) -> str:
    if not rank.uses(Lever.RESIZE):
        return "the cache cannot be resized"
    if not rank.checks_for_nan:
        return "it needs the check for NaN, which the build or the layout does not allow"
    if misfit := Sources.of("sglang").first_problem(targets.KEEPING):
        return f"it needs the prefix cache of SGLang 1.0.1: {misfit}"
    if server_args.speculative_algorithm:
        return _unproven("speculation")
    if server_args.kv_cache_dtype not in _KV_TYPES:
        return _unproven(f"a KV cache of {server_args.kv_cache_dtype}")
    return ""


def pool_problem(runner: Any) -> str:
    if not runner.is_generation or runner.model_config.is_encoder_decoder:
        return "it is only for decoders that generate text"
    pool = runner.token_to_kv_pool
    if type(pool).__name__ != _POOL:
        return _unproven(f"a {type(pool).__name__}")
    return _unproven(f"a KV cache of {pool.dtype}") if pool.dtype.itemsize < 2 else ""


def tree_problem(tree: Any) -> str:
    if tree.disable:
        return "it needs SGLang's prefix cache, which is off"
    return _unproven("a prefix cache of several parts") if len(tree._components_tuple) > 1 else ""


def is_plain(request: Any, key: Any) -> bool:
    """Tell whether the token ids alone say what the pages hold. The canary has a salt, and a LoRA an extra key."""
    has_embeddings = request.input_embeds is not None or request.positional_embed_overrides is not None
    is_plain_text = not (has_embeddings or request.multimodal_inputs or request.bidir_prefix_len >= 0)
    return is_plain_text and not (request.lora_id or key.extra_key or key.cache_salt or key.is_bigram)


def layout_digest(rank: Rank, runner: Any, backing: Backing) -> str:
    """Cover what SGLang has chosen for this device, which the launch's fingerprint cannot know."""
    pool = runner.token_to_kv_pool
    tensors = [(len(tensor), segments) for tensor, segments in backing.tensors]
    kernels = [getattr(runner, f"{phase}_attention_backend_str", None) for phase in ("prefill", "decode")]
    described = (rank.meter.read().host, pool.page_size, pool.dtype, kernels, tensors)
    return hashlib.sha256(repr(described).encode()).hexdigest()[:16]


def _unproven(subject: str) -> str:
    return f"it has not been shown to give the right answers with {subject}"
