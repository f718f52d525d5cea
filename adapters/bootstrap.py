"""The first code to run in every process of the engine, called by the staged `sitecustomize`.

The engines' own plugin loaders would not do: they run after the engine's modules are imported, only log an error,
and can be switched off.
"""

import functools
import importlib
import importlib.machinery
import importlib.util
import sys

from tidegate.adapters.aborting import aborts, clients
from tidegate.adapters.access import rendezvous
from tidegate.adapters.patching.stack import Stack
from tidegate.adapters.protocol.settings import Settings
from tidegate.adapters.waiting import build_locks, collectives


def start(stage: str) -> None:
    try:
        _run_hidden_sitecustomize(stage)
    finally:
        settings = Settings.from_env()
        stack = Stack(settings)
        stack.add(
            {}, optional={**rendezvous.hooks(), **collectives.hooks(settings.step_timeout_s), **build_locks.hooks()}
        )
        _arm_aborts(stack)
        importlib.import_module(f"tidegate.adapters.{settings.engine}.entry").arm(stack)


def _arm_aborts(stack: Stack) -> None:
    """This comes before the engine's other hooks, so that its middleware gets a body without the gateway's journal."""
    aborting = importlib.import_module(f"tidegate.adapters.{stack.settings.engine}.aborting")
    report = functools.partial(aborts.report_to_worker, stack.connect)
    stack.add({}, optional={**clients.hooks(), **aborting.hooks(aborts.Aborts(report))})


def _run_hidden_sitecustomize(stage: str) -> None:
    """Python runs only the first `sitecustomize` on its path, and operators keep patches in theirs."""
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", [entry for entry in sys.path if entry != stage])
    if spec is not None and spec.loader is not None:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
