"""Tidegate's release and commit. The build runs this file too, so it keeps to the standard library."""

import contextlib
import functools
import importlib.metadata
import subprocess
from pathlib import Path

STAMP = "commit.txt"  # beside this file, in a copy that was made from a checkout


@functools.cache
def describe() -> str:
    """Return the first answer for good, since a checkout may move on under a running controller."""
    release = importlib.metadata.version("tidegate")
    return f"{release} (commit {commit() or 'unknown'})"


def commit() -> str:
    """Return the commit, with `-dirty` if tracked files differ from it. Return nothing if it is not known."""
    package = Path(__file__).resolve().parent
    with contextlib.suppress(OSError):
        return (package / STAMP).read_text().strip()
    if not (package.parent / ".git").exists():  # Git would find any repository that this copy lies in
        return ""
    command = ["git", "-C", str(package.parent), "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        return subprocess.run(command, capture_output=True, text=True, timeout=10).stdout.strip()
    return ""


def stamp(package: Path) -> Path:
    """Write the commit into a copy of this package, and return the file."""
    (package / STAMP).write_text(f"{commit()}\n")
    return package / STAMP
