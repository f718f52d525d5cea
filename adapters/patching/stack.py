"""The adapter stack of one engine process: the user's files first, then the built-in hooks on top."""

import contextlib
import functools
import hashlib
import importlib
import importlib.metadata
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType

from tidegate.adapters.patching.hooks import AdapterError, Hooks, Need, Target
from tidegate.adapters.patching.imports import ImportWatcher
from tidegate.adapters.patching.sources import Sources
from tidegate.adapters.protocol.link import Link
from tidegate.adapters.protocol.messages import AppliedAdapter, Failure
from tidegate.adapters.protocol.settings import Settings, UserAdapter

LAUNCHER_VARIABLE = "TIDEGATE_LAUNCHER_PID"


class Stack:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._watcher = ImportWatcher()
        self._launcher_pid = int(os.environ.setdefault(LAUNCHER_VARIABLE, str(os.getpid())))
        self._applied: list[AppliedAdapter] = []
        self._errors: list[AdapterError] = []
        self._files: dict[str, ModuleType] = {}

    def watch(self, entries: Hooks, optional: Hooks | None = None) -> None:
        """Arm the user's adapters, and the hooks through which a process finds out that it is a rank."""
        for adapter in self.settings.adapters:
            self._on_import(adapter.module, functools.partial(self._install, adapter))
        for target, around in entries.items():
            self._on_import(target.module, functools.partial(_wrap, target, around))
        for target, around in (optional or {}).items():
            self._on_import(target.module, functools.partial(_wrap_if_there, target, around))

    def complete(self, needs: Iterable[Need], hooks: Hooks) -> tuple[AppliedAdapter, ...]:
        """Apply everything that is not applied yet, so that a misfit shows before the weights load."""
        for adapter in self.settings.adapters:
            try:
                importlib.import_module(adapter.module)
            except ImportError as error:
                raise AdapterError(f"adapter {adapter.name}: cannot import {adapter.module}: {error}") from error
            if not self._errors and not any(applied.target == adapter.module for applied in self._applied):
                raise AdapterError(f"adapter {adapter.name}: {adapter.module} is a folder, not a module with code")
        if self._errors:
            raise self._errors[0]
        for need in needs:
            if need.optional:
                found = [target for target in need.targets if Sources.of(self.settings.engine).exists(target)]
                self._applied += [AppliedAdapter(need.adapter, str(target), _own_digest()) for target in found]
                continue
            wanted = need.in_rank and (self.settings.probe or need.adapter != "probe")
            for target in need.targets if wanted and need.applies(self.settings.device, Target.exists) else ():
                target.check()
                if target in hooks:
                    target.wrap(hooks[target])
                self._applied.append(AppliedAdapter(need.adapter, str(target), _own_digest()))
        return tuple(self._applied)

    @functools.cached_property
    def engine_version(self) -> str:
        return engine_version(self.settings.engine)

    def failure(self, rank: int | None, error: BaseException, during: str = "") -> Failure:
        cause = str(error) if isinstance(error, AdapterError) else f"{type(error).__name__}: {error}"
        cause = f"{during} failed: {cause}" if during else cause
        origin = error.__cause__ if isinstance(error, AdapterError) else error
        detail = "".join(traceback.format_exception(origin)) if origin else ""
        return Failure(rank, f"{cause} ({self.settings.engine} {self.engine_version})", detail)

    def connect(self) -> Link:
        return Link(self.settings.socket_path, self.settings.answer_timeout_s)

    def _on_import(self, name: str, action: Callable[[ModuleType], None]) -> None:
        def guarded(module: ModuleType) -> None:
            # Raising here would not do: engines swallow import errors, and a rank does not know its number yet.
            try:
                action(module)
            except AdapterError as error:
                self._errors.append(error)
                print(f"tidegate: {error}", file=sys.stderr, flush=True)
                if os.getpid() == self._launcher_pid:
                    with contextlib.closing(self.connect()) as link:
                        link.send(self.failure(None, error))

        self._watcher.after_import(name, guarded)

    def _install(self, adapter: UserAdapter, module: ModuleType) -> None:
        path = Path(adapter.path)
        try:
            if adapter.path not in self._files:  # one file may serve several modules
                self._files[adapter.path] = _load(path)
            self._files[adapter.path].install(module)
        except (Exception, SystemExit) as error:
            raise AdapterError(
                f"adapter {adapter.name} failed on {adapter.module}: {type(error).__name__}: {error}"
            ) from error
        self._applied.append(AppliedAdapter(adapter.name, adapter.module, _digest([path])))


def engine_version(engine: str) -> str:
    try:
        return importlib.metadata.version(engine)
    except importlib.metadata.PackageNotFoundError:  # a source checkout on the path
        return "(version unknown)"


def _wrap(target: Target, around: Callable[..., object], module: ModuleType) -> None:
    target.wrap(around)


def _wrap_if_there(target: Target, around: Callable[..., object], module: ModuleType) -> None:
    if target.exists():
        target.wrap(around)


def _load(path: Path) -> ModuleType:
    name = f"tidegate_adapter_{path.parent.name}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _digest(paths: Iterable[Path]) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:12]


@functools.cache
def _own_digest() -> str:
    return _digest(sorted(Path(__file__).parents[1].rglob("*.py")))
