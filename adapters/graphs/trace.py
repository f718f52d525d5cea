"""What a captured step asks of PyTorch: enough to tell whether two steps are the same, and which memory they touch."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch._dynamo  # a dispatch mode would import it at its first call, in the middle of a capture
from torch.utils._python_dispatch import TorchDispatchMode


class Uncapturable(Exception):
    """A graph of this step would not do what the step does."""


def address(tensor: torch.Tensor) -> int:
    """Return the address of its storage, which views share, or 0 if that is empty."""
    return int(tensor.untyped_storage().data_ptr())


class Trace(TorchDispatchMode):  # type: ignore[misc]
    """Kernels that are launched past PyTorch's dispatcher are captured, but not seen here."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._numbers: dict[int, int] = {}  # the step's own storages: their addresses differ between captures
        self._inputs: set[int] = set()
        self.operations: list[int] = []  # a hash for each
        self.born: set[int] = set()
        self.outside: dict[int, weakref.ref[Any]] = {}  # storages that are older than the step: weights, KV cache
        self.written: set[int] = set()

    def take_inputs(self, inputs: Sequence[torch.Tensor]) -> None:
        self._numbers = {address(tensor): -number for number, tensor in enumerate(inputs, 1)}
        self._inputs = set(self._numbers)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        reads_back, is_literal, written = _facts(func)
        for index, name in written:
            for tensor in _tensors(args[index] if index < len(args) else kwargs.get(name)):
                if tensor.device != self._device:
                    raise Uncapturable(f"{func} changes a tensor on {tensor.device}")
                self.written.add(address(tensor))
        # Refused before CUDA sees it, which leaves the capture valid and PyTorch with nothing to recover from.
        if reads_back and any(tensor.device == self._device for tensor in _tensors(args)):
            raise Uncapturable(f"{func} reads a value back from the GPU")
        if not is_literal:
            self.operations.append(hash((func, self._describe(args), *kwargs, self._describe([*kwargs.values()]))))
        result = func(*args, **kwargs)
        for tensor in _tensors(result):
            start = address(tensor) if tensor.device == self._device else 0
            if start and start not in self.outside:
                self._numbers[start] = len(self.operations)
                if start not in self._inputs:
                    self.born.add(start)
        return result

    def _describe(self, value: Any) -> object:
        if isinstance(value, list | tuple):
            return tuple(map(self._describe, value))
        if not isinstance(value, torch.Tensor):
            return repr(value)  # as numbers, -1 and -2 have one hash
        if value.device != self._device:
            if value.dim() or not value.is_cpu:
                raise Uncapturable(f"it uses a tensor on {value.device}, and the graphs are on {self._device}")
            return repr(value.item())
        start = address(value)
        if start and start not in self._numbers and start not in self.outside:
            self.outside[start] = weakref.ref(value.untyped_storage())
        return str(self._numbers.get(start, start)), value.storage_offset(), value.shape, value.stride(), value.dtype


@functools.cache
def _facts(func: Any) -> tuple[bool, bool, list[tuple[int, str]]]:
    """Tell whether it returns a tensor's value, whether it only announces a literal, and which arguments it writes."""
    arguments = enumerate(func._schema.arguments)
    written = [
        (index, argument.name) for index, argument in arguments if argument.alias_info and argument.alias_info.is_write
    ]
    return torch.Tag.data_dependent_output in func.tags, func is torch.ops.aten.lift_fresh.default, written


def _tensors(value: Any) -> list[torch.Tensor]:
    return [item for item in (value if isinstance(value, list | tuple) else [value]) if isinstance(item, torch.Tensor)]
