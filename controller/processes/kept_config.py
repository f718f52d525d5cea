"""The config in force, for the next controller: the operator's files may have been edited since."""

import contextlib
import dataclasses
from pathlib import Path

from tidegate.controller import storage
from tidegate.controller.config.resolved import ResolvedConfig
from tidegate.controller.processes.family import Family
from tidegate.controller.processes.hosts.orders import Orders
from tidegate.controller.state import checkpoint
from tidegate.controller.state.run_folder import RunFolder


def load(run_folder: Path) -> ResolvedConfig | None:
    with contextlib.suppress(ValueError):
        return checkpoint.loads(ResolvedConfig, RunFolder(run_folder).read("config") or "")
    return None


def save(family: Family, resolved: ResolvedConfig) -> None:
    RunFolder(family.folder).write("config", checkpoint.dumps(resolved))


def replace(family: Family, resolved: ResolvedConfig, model: str) -> None:
    family.tell(model=None)  # or a crash in between would pair one config with the other's weights
    save(family, resolved)
    family.tell(model=model)
    with contextlib.suppress(OSError):
        if orders := Orders.of_this_process():
            storage.save_json(family.folder / "orders", dataclasses.replace(orders, digest="").plain())
