"""Lay out the adapter stack where an interpreter that has no Tidegate installed will find it."""

import hashlib
import shutil
from collections.abc import Iterable
from pathlib import Path

import tidegate.adapters
from tidegate.adapters.protocol.settings import UserAdapter
from tidegate.workers.spec import AdapterSource

_SITECUSTOMIZE = (
    "import os\nimport tidegate.adapters.bootstrap\n\ntidegate.adapters.bootstrap.start(os.path.dirname(__file__))\n"
)


def stage_package(folder: Path) -> None:
    """With `folder` on its path, an interpreter can import `tidegate.adapters`."""
    source = Path(tidegate.adapters.__file__).parent
    shutil.copytree(source, folder / "tidegate/adapters", ignore=shutil.ignore_patterns("__pycache__"))
    (folder / "tidegate/__init__.py").touch()  # hides any other Tidegate in that environment


def stage(folder: Path, adapters: Iterable[AdapterSource]) -> tuple[UserAdapter, ...]:
    """With `folder` first on `PYTHONPATH`, every Python process loads the stack as it starts."""
    stage_package(folder)
    (folder / "sitecustomize.py").write_text(_SITECUSTOMIZE)
    staged = []
    for adapter in adapters:
        path = folder / "user" / hashlib.sha256(adapter.source).hexdigest()[:12] / f"{Path(adapter.name).stem}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(adapter.source)
        staged.append(UserAdapter(adapter.name, str(path), adapter.module))
    return tuple(staged)
