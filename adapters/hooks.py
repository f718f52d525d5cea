"""Wrap an engine's function, after checking that it still is the one the wrapper was written for."""

import functools
import importlib
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any


class AdapterError(Exception):
    """An adapter cannot be applied. The message names the symbol."""


@dataclass(frozen=True)
class Target:
    """A symbol of the engine that Tidegate wraps or calls."""

    module: str
    name: str  # dotted, inside the module
    parameters: tuple[str, ...] = ()  # the leading ones, which Tidegate passes or reads by position

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"

    def check_parameters(self, found: Sequence[str]) -> None:
        """`found` lists the positional parameters, with `*` for a catch-all, as in someone else's wrapper."""
        known = tuple(found[: found.index("*")] if "*" in found else found)[: len(self.parameters)]
        if known != (self.parameters[: len(known)] if "*" in found else self.parameters):
            raise AdapterError(f"{self} has changed: it takes ({', '.join(found)}), not ({', '.join(self.parameters)})")

    def resolve(self) -> tuple[Any, Any]:
        """Import and check the symbol. Returns what holds it, and the symbol."""
        try:
            symbol = importlib.import_module(self.module)
            for part in self.name.split("."):
                owner, symbol = symbol, getattr(symbol, part)
        except (ImportError, AttributeError) as error:
            raise AdapterError(f"{self} is missing: {error}") from error
        if self.parameters:
            if not callable(symbol):
                raise AdapterError(f"{self} has changed: it is not a function")
            self.check_parameters(_positional_parameters(symbol))
        return owner, symbol


@dataclass(frozen=True)
class Hook:
    adapter: str  # the built-in adapter that this is a part of
    target: Target
    around: Callable[..., Any] | None = None  # gets the original, then its arguments; None only checks the target

    def apply(self) -> None:
        owner, original = self.target.resolve()
        if (around := self.around) is None:
            return

        @functools.wraps(original)
        def hooked(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs)

        setattr(owner, self.target.name.rpartition(".")[2], hooked)


def _positional_parameters(function: Callable[..., Any]) -> list[str]:
    return [
        "*" if parameter.kind is parameter.VAR_POSITIONAL else name
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind not in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD)
    ]
