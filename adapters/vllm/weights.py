"""The hooks by which vLLM's weights are kept."""

import copy
import functools
from collections.abc import Callable
from typing import Any

from tidegate.adapters.patching.hooks import AdapterError
from tidegate.adapters.rank import Rank
from tidegate.adapters.vllm import reuse, targets

_EAGER_FORMATS = ("fastsafetensors", "instanttensor")  # they would read every tensor onto the GPU


def keep(rank: Rank) -> None:
    """Call this in each rank, before vLLM sets up its device."""
    rank.weights.open(functools.partial(_problem, rank))
    if rank.weights.why_not:
        return
    targets.LOADER.wrap(functools.partial(_load, rank))
    targets.CONSTRUCT.wrap(rank.weights.construct)
    if rank.weights.adopts and rank.settings.device == "cuda":
        targets.REQUEST_MEMORY.wrap(functools.partial(_request_memory, rank))


def watch_for_updates(core: Any) -> None:
    """In the scheduler's process: have the agents let go before a call that may change the weights."""
    call_ranks = core.collective_rpc

    @functools.wraps(call_ranks)  # vLLM reads a utility's signature
    def watched(method: Any, *args: Any, **kwargs: Any) -> Any:
        if reuse.may_change_weights(method):
            call_ranks("tidegate_give_up_weights", args=(f"the call {method!s:.80} may have changed them",))
        return call_ranks(method, *args, **kwargs)

    core.collective_rpc = watched


def _problem(rank: Rank) -> str:
    on_gpu = rank.settings.device == "cuda"
    try:
        for target in (targets.LOADER, targets.CONSTRUCT, *([targets.REQUEST_MEMORY] if on_gpu else [])):
            target.check()
    except AdapterError as error:
        return str(error)
    if not on_gpu and targets.HAS_ONEDNN.exists() and targets.HAS_ONEDNN.load():
        return "on a CPU, vLLM packs them into oneDNN's own memory"
    return ""


def _load(rank: Rank, load_model: Callable[..., Any], loader: Any, *args: Any, **kwargs: Any) -> Any:
    """An adopting rank only maps the files, so that it reads no more than their small tensors."""
    config = loader.load_config
    if rank.weights.adopts:
        lazy = loader.load_config = copy.copy(config)
        if config.load_format in _EAGER_FORMATS:
            lazy.load_format = "safetensors"
        if getattr(config, "safetensors_load_strategy", "") in (None, "eager", "prefetch"):
            lazy.safetensors_load_strategy = "lazy"
    try:
        return rank.weights.load(load_model, loader, *args, **kwargs)
    finally:
        loader.load_config = config


def _request_memory(rank: Rank, request: Callable[..., int], snapshot: Any, *args: Any, **kwargs: Any) -> int:
    """vLLM sizes all from what was free at this moment. Show it what was free in the boot that loaded the weights."""
    if rank.governor is None:  # it asks again after a weight update, with the same snapshot
        size_bytes = rank.weights.adopted_bytes
        snapshot.free_memory += size_bytes
        snapshot.cuda_memory -= size_bytes
        snapshot.non_torch_memory -= size_bytes
    return request(snapshot, *args, **kwargs)
