"""Remove a host's run folder once its agent has ended, and keep what is to last of it."""

import contextlib
import shutil
import sys
from pathlib import Path

from tidegate.controller.processes.hosts import temporary
from tidegate.controller.processes.hosts.orders import Orders


def clear(folder: Path) -> None:
    with contextlib.suppress(OSError):
        if last_output := Orders.read(folder).last_output:
            shutil.copy(folder / "output", last_output)  # with its mode
    temporary.keep_new_caches(folder / "tmp")
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    clear(Path(sys.argv[1]))
