"""A folder for temporary files that goes with the deployment: the engines never remove their sockets.

Compilers keep caches among those files, in folders that are named after the user. These stay where they usually are.
"""

import contextlib
import getpass
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path


def make(folder: Path) -> None:
    folder.mkdir()
    for cache in _caches(Path(tempfile.gettempdir())):
        (folder / cache.name).symlink_to(cache)


def keep_new_caches(folder: Path) -> None:
    for cache in _caches(folder):
        with contextlib.suppress(OSError):
            usual = Path(tempfile.gettempdir(), cache.name)
            if not (cache.is_symlink() or usual.exists()):
                shutil.move(cache, usual)


def _caches(folder: Path) -> Iterator[Path]:
    with contextlib.suppress(OSError, KeyError):
        user = getpass.getuser()
        yield from (path for path in folder.iterdir() if f"_{path.name}".endswith(f"_{user}") and path.is_dir())
