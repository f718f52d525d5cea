"""Run an engine's own loader without its large tensors.

A *phantom* is a storage whose addresses lead only to filler. What would compute one, or write to one, is skipped. So
the checkpoint's large tensors are never read, and no memory is taken. Small tensors and Python's objects are real, but
whatever comes from a phantom's content is garbage.

While the model is constructed, nothing is garbage yet: a phantom gets memory of its own as soon as its content matters.
"""

import contextlib
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from tidegate.adapters.weights import operators
from tidegate.adapters.weights.manifest import ALIGNMENT_BYTES
from tidegate.adapters.weights.storages import LARGE_BYTES, give_own_memory, point_at, storage_at, view_of

SPREAD_BYTES = 64 << 20  # phantoms begin at different addresses, since engines tell tied weights by those


@dataclass
class Phantom:
    filler: Any  # the tensor whose addresses it has
    made_by: str
    fills: list[Callable[[Any], object]] = field(default_factory=list)  # each takes the storage
    is_lost: bool = False  # its content would be more than those fills


class Phantoms:
    """For one load. `new_filler` returns a tensor of so many bytes that takes no memory."""

    def __init__(self, device: Any, new_filler: Callable[[int], Any], parameter_sizes: Collection[int]) -> None:
        self._device, self._new_filler, self._parameter_sizes = device, new_filler, set(parameter_sizes)
        self.living: weakref.WeakKeyDictionary[Any, Phantom] = weakref.WeakKeyDictionary()  # by storage
        # Real storages whose content comes from a phantom's, each with what has made it.
        self.garbage: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self.is_constructing, self._is_over = True, False
        self.escapes: list[str] = []  # operators that have taken garbage to where it cannot be replaced
        self._filler: Any = ()
        self._offsets = itertools.cycle(range(0, SPREAD_BYTES, ALIGNMENT_BYTES))
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        """It also holds in the loader's thread pools."""
        import torch

        submit, data_ptr = ThreadPoolExecutor.submit, torch.Tensor.data_ptr

        def in_mode(task: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            with operators.observed_by(self._dispatch):
                return task(*args, **kwargs)

        def address_of(tensor: Any) -> Any:
            self._expose(tensor)
            return data_ptr(tensor)

        with contextlib.ExitStack() as undo:
            ThreadPoolExecutor.submit = lambda pool, /, *args, **kwargs: submit(pool, in_mode, *args, **kwargs)  # type: ignore[method-assign]
            undo.callback(setattr, ThreadPoolExecutor, "submit", submit)
            torch.Tensor.data_ptr = address_of
            undo.callback(setattr, self, "_is_over", True)  # a task of a pool may run on
            undo.callback(delattr, torch.Tensor, "data_ptr")
            with torch.compiler.set_stance("force_eager"), operators.observed_by(self._dispatch):
                yield

    def make_real(self, storage: Any) -> None:
        """Give a phantom memory, with what it has been filled with."""
        import torch

        if phantom := self.living.pop(storage, None):
            with operators.unobserved(), torch.no_grad():
                give_own_memory(storage)
                for fill in phantom.fills:
                    fill(storage)

    def _expose(self, tensor: Any) -> None:
        """A kernel that PyTorch does not see is about to use the tensor."""
        import torch

        if phantom := self._phantom_of(tensor):
            if not self.is_constructing:
                phantom.is_lost = True
            elif not isinstance(tensor, torch.nn.Parameter):
                self.make_real(tensor.untyped_storage())

    def _phantom_of(self, tensor: Any) -> Phantom | None:
        return self.living.get(tensor.untyped_storage()) if operators.has_storage(tensor) else None

    def _dispatch(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._is_over:
            return function(*args, **kwargs)
        operator = operators.describe(function)
        if operator.is_composite:
            with operators.observed_by(self._dispatch):
                return function.decompose(*args, **kwargs)
        if operator.is_view:
            return function(*args, **kwargs)
        call = operators.Call(operator, args, kwargs)
        if call.device.type == "meta":  # vLLM notes each parameter's shape so
            return call.run()
        if operator.is_factory:
            return self._allocate(call)
        phantoms = list(filter(None, map(self._phantom_of, call.tensors)))
        if phantoms and call.only_fills:
            phantoms[0].fills.append(call.for_later())
            return call.result_in_place()
        if self.is_constructing:
            for tensor in filter(self._phantom_of, call.tensors):
                self.make_real(tensor.untyped_storage())
            return call.run()
        return self._write(call, phantoms) if call.written else self._compute(call, phantoms)

    def _allocate(self, call: operators.Call) -> Any:
        layout = call.predict() if call.device.type == self._device.type else None
        if layout is None or layout.size_bytes < LARGE_BYTES:
            return call.run()
        if self.is_constructing and layout.size_bytes not in self._parameter_sizes:
            return call.run()
        tensor = self._new(layout, call)
        self.living[tensor.untyped_storage()].fills += call.first_fills(tensor)
        return tensor

    def _write(self, call: operators.Call, phantoms: list[Phantom]) -> Any:
        targets = list(map(self._phantom_of, call.written))
        for target in filter(None, targets):
            target.is_lost = True
        if all(targets) and call.operator.can_be_skipped:
            return call.result_in_place()
        return self._run(call, phantoms)

    def _compute(self, call: operators.Call, phantoms: list[Phantom]) -> Any:
        may_be_large = not call.tensors or sum(tensor.nbytes for tensor in call.tensors) >= LARGE_BYTES // 8
        is_known = call.operator.is_builtin or (phantoms and call.operator.has_shape_rule)
        outputs = call.predict() if may_be_large and is_known and call.device.type == self._device.type else None
        layouts = operators.leaves(outputs, operators.Layout)
        if not any(layout.size_bytes >= LARGE_BYTES for layout in layouts):
            return self._run(call, phantoms)
        return operators.mapped(outputs, operators.Layout, functools.partial(self._new, call=call, is_lost=True))

    def _run(self, call: operators.Call, phantoms: list[Phantom]) -> Any:
        """Run it on whatever the filler holds. A large result gives its memory back at once."""
        import torch

        result, operator = call.run(), call.operator
        if not operator.is_builtin:
            for phantom in phantoms:
                phantom.is_lost = True
            if phantoms and operator.returns_object:
                self.escapes.append(str(operator.function))
        inputs = [tensor.untyped_storage() for tensor in call.tensors if operators.has_storage(tensor)]
        reads_garbage = phantoms or any(storage in self.garbage for storage in inputs)
        for tensor in filter(operators.has_storage, operators.leaves([result, call.written], torch.Tensor)):
            storage = tensor.untyped_storage()
            is_new = storage.resizable() and storage not in inputs
            if is_new and storage.device == self._device and storage.nbytes() >= LARGE_BYTES:
                address, filler = self._place(storage.nbytes())
                point_at(storage, address)
                self.living[storage] = Phantom(filler, call.describe(tensor.shape), is_lost=True)
            elif reads_garbage and storage not in self.living and not tensor.is_meta:
                self.garbage[storage] = call.describe(tensor.shape)
        return result

    def _new(self, layout: operators.Layout, call: operators.Call, is_lost: bool = False) -> Any:
        import torch

        if layout.size_bytes < LARGE_BYTES:
            storage = torch.zeros(layout.size_bytes, dtype=torch.uint8, device=self._device).untyped_storage()
            self.garbage[storage] = call.describe(layout.shape)
        else:
            address, filler = self._place(layout.size_bytes)
            storage = storage_at(address, layout.size_bytes, self._device)
            self.living[storage] = Phantom(filler, call.describe(layout.shape), is_lost=is_lost)
        return view_of(storage, layout.dtype, layout.shape, layout.strides, layout.offset)

    def _place(self, size_bytes: int) -> tuple[int, Any]:
        with self._lock:
            if len(self._filler) < size_bytes + SPREAD_BYTES:
                self._filler = self._new_filler(2 * size_bytes + SPREAD_BYTES)
            return self._filler.untyped_storage().data_ptr() + next(self._offsets), self._filler
