"""The hooks by which SGLang's weights are kept."""

import copy
import functools
from collections.abc import Callable
from typing import Any

from tidegate.adapters.patching.hooks import AdapterError
from tidegate.adapters.rank import Rank
from tidegate.adapters.sglang import targets
from tidegate.adapters.sglang.keeping import limits

_EAGER_FORMATS = ("fastsafetensors", "instanttensor")  # they would read every tensor onto the GPU


def keep(rank: Rank) -> None:
    """Call this in each rank, before SGLang sets up its device."""
    rank.weights.open(_problem)
    if rank.weights.why_not:
        return
    for target in targets.LOADERS:
        target.wrap(functools.partial(_load, rank))
    targets.CONSTRUCT.wrap(rank.weights.construct)
    targets.DISPATCH.wrap(functools.partial(_dispatch, rank))
    targets.ADD_PRELOADED.wrap(lambda add, runner, size_bytes: add(runner, size_bytes + rank.weights.adopted_bytes))


def _problem() -> str:
    try:
        for target in (*targets.LOADERS, targets.CONSTRUCT, targets.DISPATCH, targets.ADD_PRELOADED):
            target.check()
    except AdapterError as error:
        return str(error)
    return ""


def _load(rank: Rank, load_model: Callable[..., Any], loader: Any, *args: Any, **kwargs: Any) -> Any:
    """An adopting rank only maps the files, so that it reads no more than their small tensors."""
    config = loader.load_config
    if rank.weights.adopts and config.load_format in _EAGER_FORMATS:
        loader.load_config = copy.copy(config)
        loader.load_config.load_format = type(config.load_format)("safetensors")
    try:
        return rank.weights.load(load_model, loader, *args, **kwargs)
    finally:
        loader.load_config = config


def _dispatch(rank: Rank, dispatch: Callable[..., Any], dispatcher: Any, message: Any) -> Any:
    if limits.may_change_weights(kind := type(message).__name__):
        rank.weights.give_up(f"a {kind} may have changed them")
    return dispatch(dispatcher, message)
