"""Frozen dataclasses to and from JSON, with the standard library alone."""

import dataclasses
import enum
import functools
import types
import typing
from typing import Any, TypeVar

from tidegate.adapters.domain.steps import ProbeShape

T = TypeVar("T")

_field_types = functools.cache(typing.get_type_hints)


@functools.lru_cache(maxsize=1024, typed=True)
def _interned_shape(**fields: Any) -> ProbeShape:
    """Restore equal shapes as one object, which Ray then sends once for all of a worker's ranks."""
    return ProbeShape(**fields)


def restore(kind: type[T], plain: Any) -> T:
    """Rebuild a `kind` from what `dataclasses.asdict` and a trip through JSON made of it."""
    return typing.cast(T, _restore(kind, plain))


def _restore(kind: Any, plain: Any) -> Any:
    if plain is None:
        return None
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return _restore(arguments[0], plain)  # only `X | None` is used
    if origin is tuple:
        return tuple(_restore(arguments[0], item) for item in plain)
    if isinstance(kind, enum.EnumType):
        return kind(plain)
    if kind is ProbeShape:
        return _interned_shape(**plain)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        fields = _field_types(kind)
        return kind(**{name: _restore(fields[name], value) for name, value in plain.items()})
    return plain
