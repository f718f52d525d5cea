"""Wrap an engine's function, after checking that it still is the one the wrapper was written for."""

import contextlib
import functools
import importlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

# Each wrapper gets the original function, then its arguments.
Hooks = Mapping["Target", Callable[..., Any]]


_signature = functools.cache(inspect.signature)


class AdapterError(Exception):
    """An adapter cannot be applied. The message names the symbol."""


@dataclass(frozen=True)
class Target:
    """A symbol of the engine that Tidegate wraps or calls."""

    module: str
    name: str  # dotted, inside the module
    parameters: tuple[str, ...] = ()  # the leading ones, which Tidegate passes or reads by position
    digest: str | None = None  # of its code, where Tidegate relies on how it works; only `Sources` compares it
    mentions: tuple[str, ...] = ()  # attributes that its code uses, and Tidegate too; only `Sources` looks for them

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"

    def check_parameters(self, actual: Sequence[str]) -> None:
        """`actual` lists the positional parameters, with `*` for a catch-all, as in someone else's wrapper."""
        named, expected = actual, self.parameters
        if "*" in actual:
            named = actual[: actual.index("*")]
            expected = expected[: len(named)]
        if tuple(named[: len(expected)]) != expected:
            raise AdapterError(
                f"{self} has changed: it takes ({', '.join(actual)}), not ({', '.join(self.parameters)})"
            )

    def load(self) -> Any:
        return self._resolve()[1]

    def call(self, **arguments: Any) -> Any:
        """Call the function with those of the arguments that it takes in this build."""
        function = self.load()
        taken = _signature(function).parameters
        return function(**{name: value for name, value in arguments.items() if name in taken})

    def exists(self) -> bool:
        try:
            self._resolve()
        except AdapterError:
            return False
        return True

    def check(self) -> None:
        symbol = self.load()
        if self.parameters:
            if not callable(symbol):
                raise AdapterError(f"{self} has changed: it is not a function")
            self.check_parameters(_positional_parameters(getattr(symbol, "__func__", symbol)))

    def wrap(self, around: Callable[..., Any]) -> Callable[[], None]:
        """Put `around` in the symbol's place, and return a function that undoes that."""
        self.check()
        owner, symbol = self._resolve()
        attribute = self.name.rpartition(".")[2]
        original = getattr(symbol, "__func__", symbol)
        stored = inspect.getattr_static(owner, attribute)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs)

        setattr(owner, attribute, type(stored)(wrapper) if isinstance(stored, classmethod | staticmethod) else wrapper)
        return lambda: setattr(owner, attribute, stored)

    def _resolve(self) -> tuple[Any, Any]:
        try:
            symbol = importlib.import_module(self.module)
            for part in self.name.split("."):
                owner, symbol = symbol, getattr(symbol, part)
        except (ImportError, AttributeError) as error:
            raise AdapterError(f"{self} is missing: {error}") from error
        return owner, symbol


@dataclass(frozen=True)
class Need:
    """What a built-in adapter needs of an engine. Builds are told apart by what they have, never by version."""

    adapter: str
    targets: tuple[Target, ...]
    device: str | None = None
    only_with: Target | None = None
    only_without: Target | None = None
    in_rank: bool = True  # or in the launcher or the scheduler's process, where a rank can only read its source
    optional: bool = False  # each target counts only if its source fits, and is wrapped only if it is imported

    def applies(self, device: str | None, exists: Callable[[Target], bool]) -> bool:
        return (
            (device is None or self.device in (None, device))
            and (self.only_with is None or exists(self.only_with))
            and (self.only_without is None or not exists(self.only_without))
        )


@contextlib.contextmanager
def hooked(hooks: Hooks) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for target, around in hooks.items():
            undo.callback(target.wrap(around))
        yield


def _positional_parameters(function: Callable[..., Any]) -> list[str]:
    return [
        "*" if parameter.kind is parameter.VAR_POSITIONAL else name
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind not in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD)
    ]
