"""Digests of the files that loaded weights depend on. Two equal digests mean that no such file has changed."""

import contextlib
import hashlib
import importlib.metadata
import json
import os
import sys
import time
import urllib.parse
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from tidegate.workers.engines.inside.weights import WEIGHT_SUFFIXES

TIMEOUT_S = 60
MAX_READ_BYTES = 256 << 20
_CODE_SUFFIXES = (".py", ".pyc", ".pth", ".so", ".cu", ".cuh", ".cpp")


class Stamps:
    """A file counts by its size and times. A container's setup writes its files anew each time, so those that are
    younger than `container_started_ns` count by their content."""

    def __init__(self, container_started_ns: int | None) -> None:
        self._container_started_ns = container_started_ns
        self._deadline = time.monotonic() + TIMEOUT_S

    def of_build(self, engine_folders: Iterable[str]) -> str:
        """Cover all code that this interpreter can import, but for the staged copy of Tidegate's.

        That copy is in a new folder each time. It need not be first on the path: a `.pth` file can go before it.
        """
        staged = os.environ.get("PYTHONPATH", "").partition(os.pathsep)[0]
        roots = dict.fromkeys([*(root for root in sys.path if root != staged), *engine_folders, *_editable_projects()])
        return self.digest(path for root in roots for path in self._walk(root, _is_package, _is_code))

    def of_model(self, root: str) -> str:
        """Cover the files at the top of a folder, and the weights below. `root` may also be one file."""

        def counts(path: str) -> bool:
            return Path(path).parent == Path(root) or path.endswith((*WEIGHT_SUFFIXES, "config.json"))

        return self.digest(self._walk(root, lambda name: not name.startswith("."), counts))

    def digest(self, paths: Iterable[str]) -> str:
        digest = hashlib.sha256()
        for path in sorted(set(paths)):
            with contextlib.suppress(FileNotFoundError, PermissionError):  # the engine cannot read it either
                digest.update(repr((path, self._stamp(Path(path)))).encode())
        return digest.hexdigest()

    def _stamp(self, path: Path) -> object:
        self._require_time()
        stat = path.stat()
        if self._container_started_ns is None or stat.st_ctime_ns < self._container_started_ns:
            return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
        if stat.st_size > MAX_READ_BYTES:
            return stat.st_size, stat.st_mtime_ns
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def _walk(self, root: str, enters: Callable[[str], bool], counts: Callable[[str], bool]) -> Iterator[str]:
        folders = [root]
        visited = set()
        if os.path.isfile(root):  # noqa: PTH113 (Path.is_file may raise)
            yield folders.pop()
        while folders:
            self._require_time()
            folder = folders.pop()
            try:
                stat = Path(folder).stat()
                entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
            except OSError:
                continue
            if (stat.st_dev, stat.st_ino) not in visited:  # links may form a loop
                visited.add((stat.st_dev, stat.st_ino))
                folders += [entry.path for entry in entries if enters(entry.name) and entry.is_dir()]
                yield from (entry.path for entry in entries if counts(entry.path) and entry.is_file())

    def _require_time(self) -> None:
        if time.monotonic() > self._deadline:
            raise TimeoutError(f"they are too many to compare in {TIMEOUT_S} s")


def _is_package(name: str) -> bool:
    return name.isidentifier() and name != "__pycache__"


def _is_code(path: str) -> bool:
    return path.endswith(_CODE_SUFFIXES)


def _editable_projects() -> Iterator[str]:
    """An editable install may be found by an import hook, with no entry on the path."""
    for distribution in importlib.metadata.distributions():
        with contextlib.suppress(ValueError, LookupError):
            source = json.loads(distribution.read_text("direct_url.json") or "")
            if source["dir_info"]["editable"]:
                yield urllib.parse.unquote(urllib.parse.urlsplit(source["url"]).path)
