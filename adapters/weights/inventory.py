"""Find all that a model holds. Quantizations also keep tensors in plain attributes, in helpers and in closures."""

import collections
import functools
import types
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import Any

LEAST_ADDRESS = 1 << 32
_UNNAMED = ("_modules", "_parameters", "_buffers")
_PLAIN = (type(None), bool, int, float, str, bytes, type, types.ModuleType)
_FOREIGN_PACKAGES = ("asyncio", "concurrent", "logging", "threading", "tidegate", "torch", "triton")


@dataclass
class Item:
    storage: Any
    is_parameter: bool = False
    has_words: bool = False  # it is read as integers of 64 bits, which may be addresses


@dataclass
class Inventory:
    """Paths begin at the model. A storage is named by the shortest path to a tensor on it."""

    items: dict[str, Item] = field(default_factory=dict)
    facts: dict[str, str] = field(default_factory=dict)  # by path: each tensor's layout, and the numbers beside them
    addresses: dict[int, str] = field(default_factory=dict)  # integers that are large enough to be one, with a path
    opaque: list[str] = field(default_factory=list)  # the paths of tensors whose bytes cannot be read


def take(model: Any, left_out: Container[Any]) -> Inventory:
    """`left_out` has the storages of the models that were loaded before."""
    import torch

    inventory, names = Inventory(), dict[Any, str]()
    waiting, seen = collections.deque([("", model)]), {id(model): model}
    while waiting:
        path, holder = waiting.popleft()
        members = list(_members(holder, torch.nn.Module | torch.Tensor))
        has_tensors = isinstance(holder, torch.nn.Module) or any(isinstance(m, torch.Tensor) for _, m in members)
        for key, member in members:
            place = path if key in _UNNAMED else f"{path}.{key}".lstrip(".")
            if isinstance(member, torch.Tensor):
                _note_tensor(inventory, names, place, member, left_out)
            elif isinstance(member, int) and abs(member) >= LEAST_ADDRESS:
                inventory.addresses[member] = place
            elif isinstance(member, int | float) and has_tensors:
                inventory.facts[place] = repr(member)
            if not isinstance(member, _PLAIN) and id(member) not in seen:
                seen[id(member)] = member
                waiting.append((place, member))
    return inventory


def _note_tensor(inventory: Inventory, names: dict[Any, str], path: str, tensor: Any, left_out: Container[Any]) -> None:
    import torch

    if tensor.is_meta or hasattr(tensor, "__tensor_flatten__"):  # the second kind only wraps its attributes
        return
    if tensor.layout != torch.strided or tensor.is_quantized:
        inventory.opaque.append(path)
        return
    storage = tensor.untyped_storage()
    if storage in left_out or not storage.nbytes():
        return
    name = names.setdefault(storage, path)
    item = inventory.items.setdefault(name, Item(storage))
    item.is_parameter |= isinstance(tensor, torch.nn.Parameter)
    item.has_words |= tensor.dtype in (torch.int64, torch.uint64)
    strides = [stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    inventory.facts[path] = (
        f"{tensor.dtype} {list(tensor.shape)} by {strides} from {tensor.storage_offset()} "
        f"in {name} of {storage.nbytes()} bytes on {tensor.device.type}"
    )


def _members(holder: Any, of_model: Any) -> Iterator[tuple[str, Any]]:
    """Yield them in an order that does not depend on how they came there."""
    if isinstance(holder, dict):
        members = list(dict.items(holder))  # a subclass may make its values on demand
        if all(isinstance(key, str) for key, _ in members):
            yield from sorted(members, key=lambda member: member[0])
        else:
            yield from ((str(place), member) for place, (_, member) in enumerate(members))
    elif isinstance(holder, list | tuple):
        yield from ((str(place), member) for place, member in enumerate(holder))
    elif isinstance(holder, types.FunctionType):
        yield from zip(holder.__code__.co_freevars, map(_content, holder.__closure__ or ()), strict=True)
    elif isinstance(holder, types.MethodType):
        yield "self", holder.__self__
    elif isinstance(holder, functools.partial):
        yield from (("func", holder.func), ("args", holder.args), ("keywords", holder.keywords))
    elif isinstance(holder, of_model) or not _is_foreign(type(holder).__module__):
        yield from sorted(_attributes(holder).items(), key=lambda member: str(member[0]))


def _content(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _attributes(holder: Any) -> dict[str, Any]:
    """Read them past `__getattr__`, which may import or compile something."""
    attributes: dict[str, Any] = {}
    for name in ("__dict__", *_slots(type(holder))):  # type: ignore[arg-type]
        try:
            value = object.__getattribute__(holder, name)
        except AttributeError:
            continue
        attributes |= value if name == "__dict__" else {name: value}
    return attributes


@functools.cache
def _slots(kind: type) -> list[str]:
    return [
        name
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    ]


@functools.cache
def _is_foreign(module: str) -> bool:
    """A model also points to its process groups, whose buffers are no part of it."""
    packages = str(module).split(".")
    return packages[0] in _FOREIGN_PACKAGES or "distributed" in packages
