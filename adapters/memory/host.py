"""The host's memory as this process may use it: `/proc/meminfo`, narrowed by its cgroups."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

NEARLY_FULL_SHARE = 1 / 10  # with less of it left, a cgroup that is not charged for CUDA memory is about to kill


class _CgroupNames(NamedTuple):
    mount: str
    limit_file: str
    usage_file: str
    cache_keys: tuple[str, ...]  # in memory.stat: the page cache
    dirty_keys: tuple[str, ...]  # the part of that which cannot be dropped at once


_CGROUP_V2 = _CgroupNames(
    "sys/fs/cgroup", "memory.max", "memory.current", ("inactive_file", "active_file"), ("file_dirty", "file_writeback")
)
_CGROUP_V1 = _CgroupNames(
    "sys/fs/cgroup/memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_inactive_file", "total_active_file"),
    ("total_dirty", "total_writeback"),
)


@dataclass(frozen=True)
class Pool:
    source: str
    total_bytes: int
    available_bytes: int
    free_bytes: int | None = None
    cgroup: int | None = field(default=None, compare=False)  # its inode, which is the same from every namespace
    host_available_bytes: int | None = field(default=None, compare=False)


def host_pool(root: Path = Path("/")) -> Pool:
    """Read the tightest of the host and every cgroup that this process is in."""
    meminfo = kib_table(root / "proc/meminfo")
    host = Pool("host", meminfo["MemTotal"], meminfo["MemAvailable"])
    least = min([host, *_cgroup_pools(root)], key=lambda pool: pool.available_bytes)
    return least if least is host else replace(least, host_available_bytes=host.available_bytes)


def driver_pool(root: Path = Path("/")) -> Pool:
    """Read the host's memory as a GPU's driver can have it. Free CMA pages count as available, but not for a driver."""
    meminfo = kib_table(root / "proc/meminfo")
    available_bytes, free_bytes = (
        max(0, meminfo[name] - meminfo.get("CmaFree", 0)) for name in ("MemAvailable", "MemFree")
    )
    return Pool("host", meminfo["MemTotal"], available_bytes, free_bytes)


def unified_pool(root: Path = Path("/")) -> Pool:
    """Read an integrated GPU's memory. No cgroup is charged for it, so one counts only when it is nearly full."""
    host = driver_pool(root)
    full = [pool for pool in _cgroup_pools(root) if pool.available_bytes < pool.total_bytes * NEARLY_FULL_SHARE]
    least = min([host, *full], key=lambda pool: pool.available_bytes)
    return Pool(least.source, host.total_bytes, least.available_bytes, host.free_bytes)


def oom_counter(pid: int, root: Path = Path("/")) -> Path:
    """Find the file that counts the kernel's kills for memory, in that process's cgroup or else on the host."""
    files = (folder / name for folder, _ in _cgroups(root, pid) for name in ("memory.events", "memory.oom_control"))
    return next((path for path in files if path.exists()), root / "proc/vmstat")


def kib_table(path: Path) -> dict[str, int]:
    """Read the `Name: 12 kB` lines of a file under /proc, in bytes."""
    rows = (line.split() for line in path.read_text().splitlines() if line.endswith(" kB"))
    return {row[0].rstrip(":"): int(row[1]) * 1024 for row in rows}


def _cgroup_pools(root: Path) -> Iterator[Pool]:
    for folder, names in _cgroups(root, "self"):
        try:
            limit, usage = int((folder / names.limit_file).read_text()), int((folder / names.usage_file).read_text())
            stat = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
        except (OSError, ValueError):  # not visible from here, or "max"
            continue
        cache, dirty = (sum(int(stat.get(key, 0)) for key in keys) for keys in (names.cache_keys, names.dirty_keys))
        yield Pool("cgroup", limit, max(0, limit - usage + max(0, cache - dirty)), cgroup=folder.stat().st_ino)


def _cgroups(root: Path, pid: int | str) -> Iterator[tuple[Path, _CgroupNames]]:
    """Yield the folders of a process's memory cgroup and of its ancestors, each with the names of its version."""
    memberships: list[str] = []
    with contextlib.suppress(OSError):
        memberships = (root / f"proc/{pid}/cgroup").read_text().splitlines()
    for line in memberships:
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            names = _CGROUP_V1 if controllers else _CGROUP_V2
            innermost = Path(path.lstrip("/"))
            yield from ((root / names.mount / group, names) for group in (innermost, *innermost.parents))
