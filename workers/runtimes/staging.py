"""Lay out the adapter stack where an interpreter that has no Tidegate installed will find it."""

import hashlib
import json
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from types import ModuleType

import tidegate.adapters
from tidegate.adapters.protocol.settings import DiskSettings, Settings, UserAdapter
from tidegate.workers.runtimes import reaper
from tidegate.workers.spec import AdapterSource, LaunchSpec

_CONCEALED = "TIDEGATE_CONCEALED_ARGUMENTS"
_SITECUSTOMIZE = f"""import os, sys
if {_CONCEALED!r} in os.environ:
    import json
    sys.argv[:] = map(json.loads(os.environ[{_CONCEALED!r}]).get, sys.argv, sys.argv)
import tidegate.adapters.bootstrap
{reaper.NAME_SEMAPHORES}
tidegate.adapters.bootstrap.start(os.path.dirname(__file__))
"""
LINK = "link"  # the socket on which a worker hears its ranks
_FREE_PATH_CHARS = 45  # of the 107 in a Unix socket's path, for the temporary folder


class Scratch:
    """A private folder. `site` is for the adapters, and `run` for the sockets and files that the engine shares."""

    def __init__(self, borrowed: Sequence[Path] = ()) -> None:
        """`borrowed` are other folders that a container is to see."""
        self.borrowed = borrowed
        short_enough = len(tempfile.gettempdir()) <= _FREE_PATH_CHARS
        self.root = Path(tempfile.mkdtemp(prefix="tidegate-", dir=None if short_enough else "/tmp"))
        self.site = self.root / "site"
        self.run = self.root / "run"
        self.run.mkdir()

    def __enter__(self) -> "Scratch":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def share(self) -> None:
        """Open both to whichever user a container runs as. On the host, the folder above them keeps others out."""
        for folder, mode in ((self.site, 0o755), (self.run, 0o777)):
            for path in (folder, *folder.rglob("*")):
                path.chmod(mode)

    def remove(self) -> None:
        shutil.rmtree(self.root, ignore_errors=True)


def stage_package(folder: Path) -> None:
    """Copy the adapters, so that an interpreter with `folder` on its path can import `tidegate.adapters`."""
    source = Path(tidegate.adapters.__file__).parent
    shutil.copytree(source, folder / "tidegate/adapters", ignore=shutil.ignore_patterns("__pycache__"))
    (folder / "tidegate/__init__.py").touch()  # hides any other Tidegate in that environment


def stage_modules(folder: Path, modules: Iterable[ModuleType]) -> None:
    """Add modules of the worker, without their packages' own code."""
    for module in modules:
        package = folder.joinpath(*module.__name__.split(".")[:-1])
        package.mkdir(parents=True, exist_ok=True)
        shutil.copy(str(module.__file__), package)


def stage(folder: Path, adapters: Iterable[AdapterSource]) -> tuple[UserAdapter, ...]:
    """Stage the stack, so that every Python process with `folder` first on `PYTHONPATH` loads it as it starts."""
    stage_package(folder)
    (folder / "sitecustomize.py").write_text(_SITECUSTOMIZE)
    staged = []
    for adapter in adapters:
        path = folder / "user" / hashlib.sha256(adapter.source).hexdigest()[:12] / f"{Path(adapter.name).stem}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(adapter.source)
        staged.append(UserAdapter(adapter.name, str(path), adapter.module))
    return tuple(staged)


def conceal(arguments: Sequence[str], scrub: Callable[[str], str]) -> tuple[list[str], dict[str, str]]:
    """Take the words with a secret out of a `python -m` command line, which every user of the host can read.

    Also returns the variable from which the staged `sitecustomize` puts them back.
    """
    words = list(arguments)
    concealed = {}
    for index in range(words.index("-m") + 2, len(words)):
        if scrub(words[index]) != words[index]:
            stand_in = f"secret-{secrets.token_hex(8)}"
            concealed[stand_in] = words[index]
            words[index] = stand_in
    return words, {_CONCEALED: json.dumps(concealed)} if concealed else {}


def stage_for(spec: LaunchSpec, scratch: Scratch) -> Settings:
    """Stage the adapters of a launch, and return what the stack is to be told."""
    return Settings(
        spec.engine,
        spec.device,
        str(scratch.run / LINK),
        stage(scratch.site, spec.adapters),
        spec.limit_bytes,
        spec.boot_timeout_s,
        spec.levers,
        spec.layout.grid,
        resumes=spec.gateway is not None,
        step_timeout_s=spec.step_timeout_s,
        checks_answers=spec.checks_answers,
        follows_wrong_answers=spec.follows_wrong_answers,
        local_ranks=tuple(spec.layout.ranks_of(spec.node_rank)),
        disk=_disk_settings(spec),
        keep=spec.keep,
        weights=spec.weights,
    )


def _disk_settings(spec: LaunchSpec) -> DiskSettings | None:
    if (disk := spec.disk) is None:
        return None
    return DiskSettings(
        disk.root, disk.size_bytes, disk.fingerprint, spec.host_ranks, spec.is_cold, spec.follows_wrong_answers
    )
