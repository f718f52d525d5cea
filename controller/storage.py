"""Files that Tidegate keeps for itself, as JSON."""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from boltons.fileutils import atomic_save

if TYPE_CHECKING:
    from pydantic import ValidationError

EVENTS, POST_MORTEM = "events.jsonl", "post-mortem.json"  # in a state folder


def replica_folder(folder: Path, replica: int | None) -> Path:
    """Return a replica's part of a deployment's folder. The first replica has the folder itself."""
    return folder / f"replica-{replica}" if replica else folder


def save_json(path: Path, plain: object) -> None:
    save_whole(path, json.dumps(plain, indent=1).encode() + b"\n")


def save_whole(path: Path, content: bytes) -> None:
    """Whole or not at all, also after a power cut."""
    with atomic_save(str(path), overwrite_part=True) as file:
        assert file is not None
        file.write(content)


def save_private(path: Path, content: bytes) -> None:
    """Save a file that only its owner may read, whole or not at all."""
    with atomic_save(str(path), overwrite_part=True, file_perms=0o600) as file:
        assert file is not None
        file.write(content)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make a private folder and keep other writers out of it. Where that cannot be done, the body runs all the same."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            folder.mkdir(0o700, parents=True, exist_ok=True)
            handle = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, handle)
            fcntl.flock(handle, fcntl.LOCK_EX)
        yield


def first_problem(error: "ValidationError") -> str:
    first = error.errors()[0]
    return f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
