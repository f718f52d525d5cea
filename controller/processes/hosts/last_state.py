"""Bring the first host's events and post-mortem to the machine of `serve --hosts`, once the deployment has ended."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

from tidegate.controller import storage
from tidegate.controller.state import last_folders
from tidegate.workers.spec import Address


def read(folder: Path) -> dict[str, str]:
    """Return the files of that state folder that are to travel, by name."""
    texts = {}
    for name in (storage.EVENTS, storage.POST_MORTEM):
        with contextlib.suppress(OSError):
            texts[name] = (folder / name).read_text(errors="replace")
    return texts


def keep(texts: Mapping[str, str], folder: Path, admin: Address) -> None:
    folder.mkdir(0o700, parents=True, exist_ok=True)
    for name in (storage.EVENTS, storage.POST_MORTEM):
        if name in texts:
            storage.save_private(folder / name, texts[name].encode())
        else:
            (folder / name).unlink(missing_ok=True)
    last_folders.remember(admin, folder)
