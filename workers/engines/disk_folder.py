"""A node's folder for prefixes on disk, and its part of the preflight."""

import contextlib
import errno
import os
import stat
from pathlib import Path

from tidegate.workers.spec import LaunchSpec


def problem(spec: LaunchSpec) -> str:
    """Make the folder, try it, and say why it cannot be used."""
    if spec.disk is None:
        return ""
    root = Path(spec.disk.root)
    try:
        _make(root)
    except OSError as error:
        return f"{error.filename or root} cannot be used: {error.strerror}"
    return "" if _has_direct_io(root) else f"the file system of {spec.disk.path} has no direct I/O"


def _make(root: Path) -> None:
    """Any user of a container may write to the root. The folder above it keeps the host's other users out."""
    private = root.parent
    private.mkdir(0o700, parents=True, exist_ok=True)
    facts = private.lstat()
    if not stat.S_ISDIR(facts.st_mode) or facts.st_uid != os.geteuid():
        raise PermissionError(None, "it is a link, or belongs to another user", str(private))
    private.chmod(0o700)
    root.mkdir(exist_ok=True)
    root.chmod(0o777)


def _has_direct_io(root: Path) -> bool:
    """Any other failure, such as a full drive, is left to the engine, which may still be able to read."""
    probe = root / f"probe-{os.getpid()}"
    try:
        os.close(os.open(probe, os.O_WRONLY | os.O_CREAT | os.O_DIRECT, 0o600))
    except OSError as error:
        return error.errno != errno.EINVAL
    finally:
        with contextlib.suppress(OSError):
            probe.unlink()
    return True
