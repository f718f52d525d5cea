"""The Python state that a function can reach, noted so that a capture that is thrown away can be undone."""

import collections
import contextlib
import functools
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch

Place = tuple[int, object]  # a holder's id, and a key in it

# A sequence's state is never in these packages' classes or globals, which lead to most of the process.
_LIBRARIES = sys.stdlib_module_names | {"torch", "transformers", "tidegate"}
_ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_ABSENT = object()


class HostState:
    """Covers attributes, closures, the globals that the code names, and the built-in containers.

    It does not cover the inside of iterators, arrays, or objects of C extensions and of the standard library.
    """

    def __init__(self, roots: Iterable[Any]) -> None:
        self._seen: dict[int, Any] = {}  # keeps the objects alive, so that their ids stay theirs
        self._entries: list[tuple[Any, dict[Any, Any]]] = []  # dicts, with a copy
        self._members: list[tuple[Any, list[Any]]] = []  # lists, deques and sets
        self._named: list[tuple[Any, str, Any]] = []  # single attributes and globals
        waiting = list(roots)
        while waiting:
            value = waiting.pop()
            if type(value) not in _ATOMS and id(value) not in self._seen:
                self._seen[id(value)] = value
                waiting.extend(self._note(value))

    def reaches(self, value: object) -> bool:
        return id(value) in self._seen

    def changed(self) -> frozenset[Place]:
        return frozenset((id(holder), key) for holder, key, _ in self._changes())

    def restore(self) -> None:
        for holder, key, old in list(self._changes()):
            if isinstance(holder, dict):
                if old is _ABSENT:
                    del holder[key]
                else:
                    holder[key] = old
            elif key is None:
                holder.clear()
                refill = holder.update if isinstance(holder, set) else holder.extend
                refill(old)
            else:
                base = type if isinstance(holder, type) else object  # past a frozen dataclass's own methods
                if old is _ABSENT:
                    base.__delattr__(holder, key)
                else:
                    base.__setattr__(holder, key, old)

    def _changes(self) -> Iterator[tuple[Any, Any, Any]]:
        for holder, entries in self._entries:
            if entries or holder:
                now = dict(holder)
                yield from ((holder, key, old) for key, old in entries.items() if now.pop(key, _ABSENT) is not old)
                yield from ((holder, key, _ABSENT) for key in now)
        for holder, members in self._members:
            if list(map(id, holder)) != list(map(id, members)):
                yield holder, None, members
        yield from ((holder, name, old) for holder, name, old in self._named if _look_up(holder, name) is not old)

    def _note(self, value: Any) -> Iterable[Any]:
        """Returns what the value leads to."""
        reached: list[Any] = []
        if isinstance(value, dict):
            entries = dict(value)
            self._entries.append((value, entries))
            if type(value) in (dict, collections.OrderedDict):  # most of a model, so the rest is skipped
                return entries.values()
            reached += entries.values()
        elif isinstance(value, list | set | collections.deque):
            members = list(value)
            self._members.append((value, members))
            reached += members
        elif isinstance(value, tuple | frozenset):
            return value
        elif isinstance(value, torch.Tensor | types.ModuleType):
            return ()
        elif isinstance(value, types.CellType):
            return self._note_names(value, ["cell_contents"])
        elif isinstance(value, types.MethodType):
            return value.__self__, value.__func__
        elif isinstance(value, staticmethod | classmethod):
            return [value.__func__]
        elif isinstance(value, functools.partial):
            return value.func, value.args, value.keywords
        elif isinstance(value, types.FunctionType):
            reached += [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
            if _package(value.__globals__.get("__name__")) not in _LIBRARIES:
                reached += self._note_names(value.__globals__, _global_names(value.__code__) & value.__globals__.keys())
            return reached
        elif isinstance(value, type):
            if _package(value.__module__) in _LIBRARIES:
                return ()
            names = [name for name in vars(value) if not name.startswith("__") or name == "__call__"]
            return [*self._note_names(value, names), *value.__bases__]
        kind: type = type(value)
        if _is_open(kind):
            reached += [kind, getattr(value, "__dict__", None), *self._note_names(value, slot_names(kind))]
        return reached

    def _note_names(self, holder: Any, names: Iterable[str]) -> list[Any]:
        named = [(holder, name, _look_up(holder, name)) for name in names]
        self._named += named
        return [value for _, _, value in named]


@functools.lru_cache(1024)
def slot_names(kind: type) -> tuple[str, ...]:
    members = (item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return tuple(name for name, member in members if isinstance(member, types.MemberDescriptorType))


@functools.lru_cache(1024)
def _is_open(kind: type) -> bool:
    """Loggers, queues and Tidegate's own objects belong to other threads too, so they are never put back."""
    package = _package(kind.__module__)
    return kind is types.SimpleNamespace or (package not in sys.stdlib_module_names and package != "tidegate")


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def _global_names(code: types.CodeType) -> set[str]:
    inner = (_global_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*inner)


def _look_up(holder: Any, name: str) -> Any:
    if isinstance(holder, dict):
        return holder.get(name, _ABSENT)
    if isinstance(holder, type):
        return vars(holder).get(name, _ABSENT)
    with contextlib.suppress(AttributeError, ValueError):  # an empty slot or cell
        return object.__getattribute__(holder, name)
    return _ABSENT
