"""What a later generation may take over: all that a hit of SGLang's prefix cache reads must be in kept memory.

A cache that can be resized has all that is indexed by the page in such memory, a draft model's pools too.
"""

import hashlib
import re
from collections.abc import Collection
from typing import Any

from tidegate.adapters.keeping import proven
from tidegate.adapters.patching.sources import Sources
from tidegate.adapters.protocol.levers import Lever
from tidegate.adapters.rank import Rank
from tidegate.adapters.resizing.backing import Backing, Side
from tidegate.adapters.sglang import targets
from tidegate.adapters.sglang.keeping.tree import sides_of

# The kinds of request to the scheduler that can give a rank other weights, or any other code to run.
_MAY_CHANGE_WEIGHTS = re.compile(
    r"(?!Get|UpdateWeightVersion).*(Weight|Rpc|MemoryOccupation|Checkpoint|Elastic|Plugin)"
)


def launch_problem(rank: Rank) -> str:
    if not rank.uses(Lever.RESIZE):
        return "the cache cannot be resized"
    if not rank.checks_for_nan:
        return "it needs the check for NaN, which the build or the layout does not allow"
    if misfit := Sources.of("sglang").first_problem(targets.KEEPING):
        return f"it needs the prefix cache of SGLang 1.0.1: {misfit}"
    return ""


def pool_problem(runner: Any, enlarged: Collection[Any]) -> str:
    """`enlarged` has the pools whose tensors are in kept memory. Ask this for the target and for each draft model."""
    if not runner.is_generation or runner.model_config.is_encoder_decoder:
        return "it is only for decoders that generate text"
    whole, table = runner.token_to_kv_pool, runner.req_to_token_pool
    if hasattr(whole, "swa_kv_pool") and whole.swa_kv_pool not in enlarged:
        return _outside(f"the sliding window of this {type(whole).__name__}")
    if any(states and not states.request_scoped for states in getattr(whole, "compress_state_pools", ())):
        return _outside("the state of this model's compressors")
    if (states := getattr(table, "mamba_pool", None)) is None:
        return ""
    has_more = states._slot_siblings or table.mamba_ckpt_pool or states.replayssm_is_mamba2
    if states not in enlarged or has_more or states.enable_linear_replayssm or states.enable_linear_replayssm_spec:
        return _outside("a part of this hybrid's states")
    return ""


def unproven(runner: Any, on_disk: bool) -> str:
    whole = runner.token_to_kv_pool
    pools = (whole, getattr(whole, "full_kv_pool", None) or whole)
    quantized = f" of {whole.dtype}" if whole.dtype.itemsize < 2 else ""
    traits = [f"a {type(pool).__name__}{quantized}" for pool in pools]
    if not runner.spec_algorithm.is_none():
        traits.append(f"speculation by {runner.spec_algorithm.name}")
    problem = proven.problem(traits, on_disk)
    return problem and f"it {problem}"


def tree_problem(tree: Any, kept_side: Side | None) -> str:
    if tree.disable:
        return "it needs SGLang's prefix cache, which is off"
    sides = [kind.name for kind in sides_of(tree)]
    if sides and sides != [kept_side and kept_side.name]:
        return _outside(f"one of the prefix cache's parts {', '.join(sides)}")
    return ""


def is_plain(request: Any) -> bool:
    """Tell whether the token ids alone say what the pages hold. The canary has a salt, and a LoRA an extra key."""
    has_embeddings = request.input_embeds is not None or request.positional_embed_overrides is not None
    is_plain_text = not (has_embeddings or request.multimodal_inputs or request.bidir_prefix_len >= 0)
    is_shared = not (request.extra_key or request.cache_salt or request.skip_radix_cache_insert)
    return is_plain_text and is_shared and not request.lora_id


def may_change_weights(kind: str) -> bool:
    return bool(_MAY_CHANGE_WEIGHTS.match(kind))


def kernels_of(runner: Any) -> object:
    """Describe what SGLang has chosen for this device, which the launch's fingerprint cannot know."""
    import torch

    pool = runner.token_to_kv_pool
    device = torch.cuda.get_device_name() if runner.device == "cuda" else runner.device
    backends = [getattr(runner, f"{phase}_attention_backend_str", None) for phase in ("prefill", "decode")]
    return device, pool.page_size, pool.dtype, getattr(pool, "kv_layout", None), backends


def layout_digest(rank: Rank, runner: Any, backing: Backing) -> str:
    tensors = [[(len(tensor), segments) for tensor, segments in pool.tensors] for pool in backing.with_side()]
    return hashlib.sha256(repr((rank.meter.read().host, kernels_of(runner), tensors)).encode()).hexdigest()[:16]


def _outside(subject: str) -> str:
    return f"{subject} lies outside the memory that can be kept"
