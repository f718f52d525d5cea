"""Takes over the lock of a kernel build whose process has died.

`torch.utils.cpp_extension` locks a build by creating a file, which it keeps open and removes at the end. A process
that is killed leaves the file behind, and every later build waits for it for ever.
"""

import contextlib
import fcntl
import os
import random
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tidegate.adapters.patching.hooks import Hooks, Target

RECHECK_S = 1  # an owner closes the file just before it removes it
_TRY_ACQUIRE = Target("torch.utils.file_baton", "FileBaton.try_acquire", ("self",))
_MARK = b"Its owner holds a flock on this file.\n"


def hooks() -> Hooks:
    return {_TRY_ACQUIRE: _try_acquire}


def _try_acquire(original: Callable[[Any], bool], baton: Any) -> bool:
    """Wait here for a living owner. After its own wait, PyTorch would take a dead owner's build for finished."""
    path = Path(baton.lock_file_path)
    while not original(baton):
        while not _remove_if_abandoned(path):
            if not path.exists():
                return False
            time.sleep(random.uniform(0.05, 0.25))  # two waiters that look at once take each other for the owner
        print(f"tidegate: removed {path}, which a dead process has left behind", file=sys.stderr, flush=True)
    with contextlib.suppress(OSError):  # some file systems have no locks
        fcntl.flock(baton.fd, fcntl.LOCK_SH)
        path.write_bytes(_MARK)
    return True


def _remove_if_abandoned(path: Path) -> bool:
    """Return whether it has removed the lock. One that is not proven to be abandoned stays."""
    with contextlib.suppress(OSError), path.open("r+b", buffering=0) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # this fails under an owner that has this hook, on any host
        if lock.read() != _MARK:
            _require_no_other_opener(lock.fileno())
        time.sleep(RECHECK_S)
        if os.path.samestat(os.fstat(lock.fileno()), path.stat()):
            path.unlink()
            return True
    return False


def _require_no_other_opener(descriptor: int) -> None:
    """Raise if another process has the file open, in any container. The kernel then grants no write lease."""
    fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # a broken lease sends SIGIO otherwise, which is fatal
    fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_WRLCK)
    fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
