"""What a call of one of PyTorch's operators reads, writes and would return, found without running it."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from tidegate.adapters.weights.storages import view_of

_FACTORIES = {
    **dict.fromkeys(("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"), "empty"),
    **{name: fill for fill in ("zeros", "ones", "full") for name in (fill, f"{fill}_like", f"new_{fill}")},
}
_predictions: dict[str, Any] = {}  # a checkpoint has the same few shapes thousands of times


@dataclass(frozen=True)
class Layout:
    dtype: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    size_bytes: int  # of the storage

    @classmethod
    def of(cls, tensor: Any) -> "Layout":
        size_bytes = tensor.untyped_storage().nbytes()
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), size_bytes)


@dataclass(frozen=True)
class Operator:
    function: Any
    is_builtin: bool  # so it does no more than its signature says
    is_composite: bool  # it only calls others
    is_view: bool
    is_factory: bool  # it reads no tensor's content
    has_shape_rule: bool
    can_be_skipped: bool  # it is built in, and returns only what it writes to
    returns_object: bool  # such as the handle of a library's own copy
    written: tuple[tuple[int, str], ...]  # the places and names of those arguments


@functools.cache
def describe(function: Any) -> Operator:
    import torch

    schema, is_builtin = function._schema, function.namespace == "aten"
    written = tuple(
        (place, argument.name)
        for place, argument in enumerate(schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    )

    def has_kernel(key: str) -> bool:
        name = function.name()
        return bool(torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, key))

    is_collective = "c10d" in function.namespace
    return Operator(
        function,
        is_builtin,
        is_composite=is_builtin and has_kernel("CompositeImplicitAutograd"),
        is_view=function.is_view or torch.Tag.inplace_view in function.tags or function.namespace == "prim",
        is_factory=is_builtin and function.overloadpacket.__name__ in _FACTORIES and not written,
        has_shape_rule=has_kernel("Meta") and not is_collective,
        can_be_skipped=is_builtin and all(result.alias_info for result in schema.returns),
        returns_object=not is_collective and any("Tensor" not in str(result.type) for result in schema.returns),
        written=written,
    )


class Call:
    def __init__(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        import torch

        self.operator, self._args, self._kwargs = operator, args, kwargs
        self.tensors = leaves([*args, *kwargs.values()], torch.Tensor)
        arguments = [args[place] if place < len(args) else kwargs.get(name) for place, name in operator.written]
        self.written = leaves(arguments, torch.Tensor)

    @property
    def device(self) -> Any:
        """Return that of the result."""
        import torch

        devices = (tensor.device for tensor in self.tensors if tensor.device.type != "cpu")
        return torch.device(self._kwargs.get("device") or next(devices, "cpu"))

    @property
    def only_fills(self) -> bool:
        """Tell whether it changes its first argument in place, and takes no other tensor."""
        is_in_place = len(self.tensors) == len(self.written) == 1 and self._args and self._args[0] is self.written[0]
        return bool(is_in_place and self.operator.can_be_skipped)

    def describe(self, shape: Iterable[int]) -> str:
        return f"{self.operator.function} as {list(shape)}"

    def run(self) -> Any:
        return self.operator.function(*self._args, **self._kwargs)

    def result_in_place(self) -> Any:
        count = len(self.operator.function._schema.returns)
        if count > 1:
            return tuple(self.written)
        return self.written[0] if count else None

    def for_later(self) -> Callable[[Any], object]:
        """Return a call that only fills as a function of the storage, which it does not keep alive."""
        return _on_storage(self.operator.function, self._args[0], *self._args[1:], **self._kwargs)

    def first_fills(self, tensor: Any) -> list[Callable[[Any], object]]:
        """Return what a factory would have done to its tensor, as `for_later` does."""
        import torch

        match _FACTORIES[self.operator.function.overloadpacket.__name__]:
            case "zeros":
                return [_on_storage(torch.Tensor.zero_, tensor)]
            case "ones":
                return [_on_storage(torch.Tensor.fill_, tensor, 1)]
            case "full":
                return [_on_storage(torch.Tensor.fill_, tensor, self._args[-1])]
        return []

    def predict(self) -> Any:
        """Return the result with a `Layout` for each tensor. It is None unless all are new, and of known shapes."""
        import torch

        if not all(map(has_storage, self.tensors)):
            return None
        replaced = {"device": torch.device("meta"), "pin_memory": None, "generator": None}
        kwargs = {name: replaced.get(name, value) for name, value in self._kwargs.items()}
        signature = mapped([*self._args, *kwargs.items()], torch.Tensor, lambda t: (t.dtype, t.shape, t.stride()))
        key = f"{self.operator.function} {signature} {torch.get_default_dtype()}"
        if key not in _predictions:
            try:
                _predictions[key] = self._run_on_shapes(kwargs)
            except Exception:  # as where the shape depends on the content
                _predictions[key] = None
        return _predictions[key]

    def _run_on_shapes(self, kwargs: dict[str, Any]) -> Any:
        import torch

        def shape_of(tensor: Any) -> Any:
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

        if not self.tensors:
            kwargs = kwargs | {"device": torch.device("meta")}
        args, values = mapped([self._args, list(kwargs.values())], torch.Tensor, shape_of)
        result = self.operator.function(*args, **dict(zip(kwargs, values, strict=True)))
        inputs = [tensor.untyped_storage() for tensor in leaves([args, values], torch.Tensor)]
        outputs = result if isinstance(result, list | tuple) else [result]
        if all(output.is_meta and output.untyped_storage() not in inputs for output in outputs):
            return mapped(result, torch.Tensor, Layout.of)
        return None


def _on_storage(function: Callable[..., Any], tensor: Any, /, *args: Any, **kwargs: Any) -> Callable[[Any], object]:
    at = Layout.of(tensor)
    return lambda storage: function(view_of(storage, at.dtype, at.shape, at.strides, at.offset), *args, **kwargs)


def has_storage(tensor: Any) -> bool:
    import torch

    return bool(tensor.layout == torch.strided and not hasattr(tensor, "__tensor_flatten__"))


def leaves(nested: Any, kind: type) -> list[Any]:
    if isinstance(nested, list | tuple):
        return [leaf for member in nested for leaf in leaves(member, kind)]
    return [nested] if isinstance(nested, kind) else []


def mapped(nested: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    if isinstance(nested, list | tuple):
        members = [mapped(member, kind, change) for member in nested]
        return members if isinstance(nested, list) else tuple(members)
    return change(nested) if isinstance(nested, kind) else nested


def unobserved() -> contextlib.AbstractContextManager[Any]:
    """Meanwhile this thread's operators pass no mode."""
    from torch.utils._python_dispatch import _disable_current_modes

    return _disable_current_modes()  # type: ignore[no-any-return]


@contextlib.contextmanager
def observed_by(dispatch: Callable[..., Any]) -> Iterator[None]:
    """Meanwhile it gets each operator of this thread, with its arguments.

    A mode's own `with` would also set flags of the whole process, which threads would restore in the wrong order.
    """
    from torch.utils._python_dispatch import _pop_mode, _push_mode

    _push_mode(_mode_class()(dispatch))
    try:
        yield
    finally:
        _pop_mode()


@functools.cache
def _mode_class() -> Any:
    from torch.utils._python_dispatch import TorchDispatchMode

    class Mode(TorchDispatchMode):  # type: ignore[misc]
        def __init__(self, dispatch: Callable[..., Any]) -> None:
            super().__init__()
            self._dispatch = dispatch

        def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return self._dispatch(function, args, kwargs or {})

    return Mode
