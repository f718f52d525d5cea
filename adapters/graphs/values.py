"""A call's arguments and results, taken apart into tensors and everything else."""

import copy
import enum
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from tidegate.adapters.graphs.host_state import slot_names

_PLAIN = (type(None), numbers.Number, str, bytes, range, enum.Enum, torch.dtype, torch.device, torch.Size)


class Input(NamedTuple):
    """Stands for a tensor argument."""

    number: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class Call:
    """The arguments without their tensors. Calls with one `key` differ only in those tensors' contents."""

    def __init__(self, leaves: Sequence[Any], layout: Any) -> None:
        self._layout = layout
        self._leaves = [
            Input(number, tuple(leaf.shape), leaf.dtype, leaf.device) if isinstance(leaf, torch.Tensor) else leaf
            for number, leaf in enumerate(leaves)
        ]
        self.inputs = [leaf for leaf in self._leaves if isinstance(leaf, Input)]
        self.others = [leaf for leaf in self._leaves if not isinstance(leaf, Input)]
        self.key = (layout, self.inputs, [_mark(leaf) for leaf in self.others])

    def arguments(self, tensors: Sequence[torch.Tensor]) -> Any:
        """Return the positional and the keyword arguments, in containers of their own, around those tensors."""
        supply = iter(tensors)
        leaves = [next(supply) if isinstance(leaf, Input) else leaf for leaf in self._leaves]
        return pytree.tree_unflatten(leaves, self._layout)


def take_apart(arguments: Any) -> tuple[Call, list[torch.Tensor]]:
    leaves, layout = pytree.tree_flatten(arguments)
    return Call(leaves, layout), [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def identities(arguments: Any) -> object:
    """Return a value that changes when an item of a container is added, removed or replaced."""
    leaves, layout = pytree.tree_flatten(arguments)
    return layout, list(map(id, leaves))


def is_plain(value: object) -> bool:
    return isinstance(value, _PLAIN)


def rebuild(result: Any, convert: Callable[[Any], Any], is_shared: Callable[[Any], bool]) -> Any:
    """Return a copy with every tensor and plain value converted. Shared objects, such as a KV cache, stay."""
    return pytree.tree_map(lambda leaf: _rebuild_leaf(leaf, convert, is_shared), result)


def _rebuild_leaf(leaf: Any, convert: Callable[[Any], Any], is_shared: Callable[[Any], bool]) -> Any:
    if isinstance(leaf, torch.Tensor) or is_plain(leaf):
        return convert(leaf)
    if is_shared(leaf):
        return leaf
    attributes = _attributes(leaf)
    if not attributes or callable(leaf) or isinstance(leaf, dict | list | tuple):
        raise TypeError(f"it returns a {type(leaf).__name__}, which cannot be copied out of a graph")
    twin = copy.copy(leaf)
    for name, value in attributes.items():
        object.__setattr__(twin, name, rebuild(value, convert, is_shared))
    return twin


def _mark(leaf: Any) -> object:
    if is_plain(leaf):
        return type(leaf), repr(leaf)
    if hasattr(type(leaf), "tobytes"):  # an array, which may be refilled between calls
        return id(leaf), leaf.tobytes()
    tensors = {name: value for name, value in _attributes(leaf).items() if isinstance(value, torch.Tensor)}
    return id(leaf), {name: (tensor.data_ptr(), tensor.shape) for name, tensor in tensors.items()}


def _attributes(value: Any) -> dict[str, Any]:
    kind: type = type(value)
    slots = {name: getattr(value, name) for name in slot_names(kind) if hasattr(value, name)}
    return {**getattr(value, "__dict__", {}), **slots}
