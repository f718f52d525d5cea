"""A node's folder for prefixes on disk, and its part of the preflight."""

import contextlib
import errno
import hashlib
import os
import re
import stat
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from tidegate.workers.spec import LaunchSpec

_SAYS_NOTHING_OF_RESULTS = re.compile(r"\w*(_KEY|_TOKEN|_HOST_IP|_PORT|_LOGGING_\w+)")


@dataclass(frozen=True)
class DiskFacts:
    problem: str = ""
    variables: str = ""  # a digest of those that may bear on what the engine computes


def inspect(spec: LaunchSpec, env: Mapping[str, str]) -> DiskFacts:
    """Make the folder, and try it. `env` is the engine's, of which much differs from one `serve` to the next."""
    if spec.disk is None:
        return DiskFacts()
    root = Path(spec.disk.root)
    try:
        _make(root)
    except OSError as error:
        return DiskFacts(f"{error.filename or root} cannot be used: {error.strerror}")
    if not _has_direct_io(root):
        return DiskFacts(f"the file system of {spec.disk.path} has no direct I/O")
    names = (name for name in env if name in spec.env or name.startswith(f"{spec.engine.upper()}_"))
    variables = sorted((name, env[name]) for name in names if not _SAYS_NOTHING_OF_RESULTS.fullmatch(name))
    return DiskFacts(variables=hashlib.sha256(repr(variables).encode()).hexdigest())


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
