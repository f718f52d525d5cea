"""A rank's folder of block files, and its share of the room that the folders of earlier launches take.

A block is first written as a draft. Only a published file counts at the next boot.
"""

import contextlib
import errno
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from tidegate.adapters.disk import block_file
from tidegate.adapters.disk.orders import Key, Listing
from tidegate.adapters.protocol.settings import DiskSettings

KEPT_FREE_BYTES = 1 << 30  # of the drive, for logs and all else that lives there
KEPT_FREE_SHARE = 1 / 20  # of a small drive
_DRAFT = ".draft"
_TRASH = "trash"
_FOLDER_NAME = re.compile(r"(?P<fingerprint>[\w-]+)\.rank-(?P<rank>\d+)")
_FILE_NAME = re.compile(r"([0-9a-f]{2})+")


class _File(NamedTuple):
    written_ns: int
    path: str
    size_bytes: int


class Folder:
    """Any thread may call `read`. All other calls come from one thread."""

    def __init__(self, settings: DiskSettings, rank: int, layout_digest: str) -> None:
        self._settings = settings
        self._rank = rank
        self._root = Path(settings.root)
        self.path = self._root / f"{settings.fingerprint}-{layout_digest}.rank-{rank}"
        self._capacity_bytes = 0
        self._used_bytes = 0  # with the other launches' files
        self._other_files: list[_File] = []  # the newest first

    def open(self) -> Listing:
        """Take stock of the files. Call `sweep` next."""
        for folder in self._folders_in_charge():
            if self._settings.is_cold or (self._settings.distrusts_files and folder == self.path):
                self._discard(folder)
        self.path.mkdir(0o700, exist_ok=True)
        files = sorted(_published_files(self.path))
        for folder in self._folders_in_charge():
            if folder != self.path and not folder.name.startswith(_TRASH):
                with contextlib.suppress(OSError):  # such as another user's, from a container
                    self._other_files += _published_files(folder)
                    folder.rmdir()
        self._other_files.sort(reverse=True)
        self._used_bytes = sum(file.size_bytes for file in (*files, *self._other_files))
        ranks_here = len(self._settings.host_ranks)
        possible_bytes = self._used_bytes + max(0, self._spare_bytes()) // ranks_here
        self._capacity_bytes = min(self._settings.size_bytes // ranks_here, possible_bytes)
        return Listing(tuple(bytes.fromhex(Path(file.path).name) for file in files), self._capacity_bytes)

    def sweep(self) -> None:
        """Delete the folders that were discarded, and what other launches have left beyond the capacity."""
        for folder in self._folders_in_charge():
            if folder.name.startswith(_TRASH):
                shutil.rmtree(folder, ignore_errors=True)
        self._make_room(0)

    def clear(self) -> None:
        """Put all of this launch's files out of reach in one step. Call `sweep` next."""
        self._discard(self.path)
        self.path.mkdir(0o700, exist_ok=True)
        self._used_bytes = sum(file.size_bytes for file in self._other_files)

    def write(self, key: Key, slot: memoryview, block_bytes: int) -> None:
        self._make_room(len(slot))
        if self._spare_bytes() < len(slot):
            raise OSError(errno.ENOSPC, "the drive is nearly full", str(self._root))
        self.path.mkdir(0o700, exist_ok=True)  # the operator may have deleted it
        draft = self._path_of(key) + _DRAFT
        try:
            block_file.write(draft, self._name_of(key), slot, block_bytes)
        except OSError:
            _delete(draft)
            raise
        self._used_bytes += len(slot)

    def read(self, key: Key, slot: memoryview, block_bytes: int) -> None:
        """The draft is tried first, because the order to publish it may still wait behind writes."""
        path, name = self._path_of(key), self._name_of(key)
        try:
            block_file.read(path + _DRAFT, name, slot, block_bytes)
        except FileNotFoundError:
            block_file.read(path, name, slot, block_bytes)

    def publish(self, keys: Iterable[Key]) -> None:
        for path in map(self._path_of, keys):
            with contextlib.suppress(OSError):  # a load will find that out
                Path(path + _DRAFT).replace(path)

    def remove(self, keys: Iterable[Key]) -> None:
        for path in map(self._path_of, keys):
            self._used_bytes -= _delete(path) + _delete(path + _DRAFT)

    def _path_of(self, key: Key) -> str:
        return f"{self.path}/{key.hex()}"

    def _name_of(self, key: Key) -> bytes:
        return self.path.name.encode() + key

    def _folders_in_charge(self) -> list[Path]:
        """Each folder on a host falls to one of its ranks, also if a launch with more ranks has left it."""
        host_ranks = self._settings.host_ranks
        folders = []
        for folder in self._root.iterdir():
            if name := _FOLDER_NAME.fullmatch(folder.name):
                rank = int(name["rank"])
                in_charge = rank if rank in host_ranks else host_ranks[rank % len(host_ranks)]
                if in_charge == self._rank:
                    folders.append(folder)
        return folders

    def _discard(self, folder: Path) -> None:
        with contextlib.suppress(FileNotFoundError):
            folder.rename(self._root / f"{_TRASH}-{secrets.token_hex(8)}.rank-{self._rank}")
        descriptor = os.open(self._root, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def _make_room(self, size_bytes: int) -> None:
        """Only other launches' files go here. The scheduler keeps this launch's within the capacity."""
        while self._other_files and self._used_bytes + size_bytes > self._capacity_bytes:
            oldest = self._other_files.pop()
            _delete(oldest.path)
            self._used_bytes -= oldest.size_bytes

    def _spare_bytes(self) -> int:
        drive = shutil.disk_usage(self._root)
        return drive.free - min(KEPT_FREE_BYTES, int(drive.total * KEPT_FREE_SHARE))


def _published_files(folder: Path) -> Iterator[_File]:
    """Also delete the drafts, which nobody has vouched for."""
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.endswith(_DRAFT):
                _delete(entry.path)
            elif _FILE_NAME.fullmatch(entry.name):
                with contextlib.suppress(FileNotFoundError):
                    stat = entry.stat(follow_symlinks=False)
                    yield _File(stat.st_mtime_ns, entry.path, stat.st_size)


def _delete(path: str) -> int:
    """Return the bytes that this has freed."""
    file = Path(path)
    try:
        size_bytes = file.lstat().st_size
        file.unlink()
    except OSError:
        return 0
    return size_bytes
