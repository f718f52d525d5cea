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
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from types import ModuleType
from typing import NoReturn

from tidegate.adapters.patching.hooks import AdapterError, Hooks, Need, Target
from tidegate.adapters.patching.imports import ImportWatcher
from tidegate.adapters.patching.sources import Sources
from tidegate.adapters.patching.survey import ESSENTIAL, Finding, misfits, survey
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
        self._fitting: list[Finding] = []
        self._errors: list[AdapterError] = []
        self._files: dict[str, ModuleType] = {}

    @property
    def in_launcher(self) -> bool:
        return os.getpid() == self._launcher_pid

    def watch(self, entries: Hooks, optional: Hooks | None = None) -> None:
        """Arm the user's adapters, and the hooks through which a process finds out that it is a rank."""
        for adapter in self.settings.adapters:
            self.on_import(adapter.module, functools.partial(self._install, adapter))
        self.add(entries, optional)

    def add(self, required: Hooks, optional: Hooks | None = None) -> None:
        """Wrap each target once its module is imported. A later hook on a target goes around an earlier one."""
        for target, around in required.items():
            self.on_import(target.module, functools.partial(_wrap, target, around))
        for target, around in (optional or {}).items():
            self.on_import(target.module, functools.partial(_wrap_if_it_fits, target, around))

    def complete(self, needs: Iterable[Need]) -> tuple[tuple[AppliedAdapter, ...], dict[str, str]]:
        """Apply the user's adapters that are not applied yet, so that a misfit shows before the weights load.

        Returns them with the built-in ones that fit, and the problem of each that does not.
        """
        for adapter in self.settings.adapters:
            try:
                importlib.import_module(adapter.module)
            except ImportError as error:
                raise AdapterError(f"adapter {adapter.name}: cannot import {adapter.module}: {error}") from error
            if not self._errors and not any(applied.target == adapter.module for applied in self._applied):
                raise AdapterError(f"adapter {adapter.name}: {adapter.module} is a folder, not a module with code")
        if self._errors:
            raise self._errors[0]
        findings = survey((need for need in needs if self._applies(need)), self._check)
        problems = misfits(findings)
        if ESSENTIAL in problems:
            raise AdapterError(problems[ESSENTIAL])
        self._fitting = [
            finding for finding in findings if not finding.problem and finding.need.adapter not in problems
        ]
        built_in = (
            AppliedAdapter(finding.need.adapter, str(finding.target), _built_in_digest()) for finding in self._fitting
        )
        return (*self._applied, *built_in), problems

    def apply(self, hooks: Hooks, left_out: Collection[str] = ()) -> None:
        """Wrap those of the hooks whose adapters `complete` has found to fit."""
        wanted = {
            finding.target
            for finding in self._fitting
            if _is_loaded(finding.need) and finding.need.adapter not in left_out
        }
        for target in wanted & hooks.keys():
            target.wrap(hooks[target])

    def _applies(self, need: Need) -> bool:
        return need.applies(self.settings.device, Target.exists if _is_loaded(need) else self._sources.exists)

    def _check(self, need: Need, target: Target) -> None:
        if _is_loaded(need):
            target.check()
        else:
            self._sources.check(target)

    @functools.cached_property
    def _sources(self) -> Sources:
        return Sources.of(self.settings.engine)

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

    def refuse(self, cause: str) -> NoReturn:
        """End the process before the engine starts. Python would only print an error from `sitecustomize`."""
        try:
            self._report(AdapterError(cause))
        finally:
            os._exit(2)

    def _report(self, error: AdapterError) -> None:
        print(f"tidegate: {error}", file=sys.stderr, flush=True)
        if self.in_launcher:
            with contextlib.closing(self.connect()) as link:
                link.send(self.failure(None, error))

    def on_import(self, name: str, action: Callable[[ModuleType], None]) -> None:
        def guarded(module: ModuleType) -> None:
            # Raising here would not do: engines swallow import errors, and a rank does not know its number yet.
            try:
                action(module)
            except AdapterError as error:
                self._errors.append(error)
                self._report(error)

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


def _is_loaded(need: Need) -> bool:
    """Tell whether a rank imports the need's targets."""
    return need.in_rank and not need.optional


def _wrap(target: Target, around: Callable[..., object], module: ModuleType) -> None:
    target.wrap(around)


def _wrap_if_it_fits(target: Target, around: Callable[..., object], module: ModuleType) -> None:
    with contextlib.suppress(AdapterError):  # the ranks find that out for themselves, and report it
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
def _built_in_digest() -> str:
    return _digest(sorted(Path(__file__).parents[1].rglob("*.py")))
