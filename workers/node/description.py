"""What a bug report says of a host."""

import contextlib
import os
import platform
from pathlib import Path

from tidegate.adapters.memory.host import kib_table

_MEMORY_FIGURES = ("MemTotal", "MemAvailable", "MemFree", "SwapTotal", "SwapFree", "CmaFree")


def describe_host(root: Path = Path("/")) -> dict[str, object]:
    """Only files are read, since a call to a broken driver may never return."""
    meminfo = kib_table(root / "proc/meminfo")
    driver = root / "proc/driver/nvidia"
    description: dict[str, object] = {
        "system": platform.platform(),
        "python": platform.python_version(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_bytes": {name: meminfo[name] for name in _MEMORY_FIGURES if name in meminfo},
    }
    with contextlib.suppress(OSError):
        description["distribution"] = platform.freedesktop_os_release()["PRETTY_NAME"]
    with contextlib.suppress(OSError):
        description["driver"] = (driver / "version").read_text().partition("\n")[0]
    return description
