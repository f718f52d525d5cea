"""The host's memory as this process may use it: `/proc/meminfo`, narrowed by its cgroups."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

# Per cgroup version: the mount, the limit, the usage, and the key in memory.stat of the cache that can be reclaimed.
_CGROUP_V2 = ("sys/fs/cgroup", "memory.max", "memory.current", "inactive_file")
_CGROUP_V1 = ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")


@dataclass(frozen=True)
class Pool:
    source: str
    total_bytes: int
    available_bytes: int
    free_bytes: int | None = None


def host_pool(root: Path = Path("/")) -> Pool:
    """The tightest of the host and every cgroup that this process is in."""
    meminfo = kib_table(root / "proc/meminfo")
    host = Pool("host", meminfo["MemTotal"], meminfo["MemAvailable"])
    return min([host, *_cgroup_pools(root)], key=lambda pool: pool.available_bytes)


def unified_pool(root: Path = Path("/")) -> Pool:
    """For an integrated GPU. No cgroup is charged for CUDA memory, so one counts only when it is nearly full."""
    meminfo = kib_table(root / "proc/meminfo")
    host = Pool("host", meminfo["MemTotal"], meminfo["MemAvailable"], meminfo["MemFree"])
    full = [pool for pool in _cgroup_pools(root) if pool.available_bytes < pool.total_bytes // 10]
    least = min([host, *full], key=lambda pool: pool.available_bytes)
    return Pool(least.source, host.total_bytes, least.available_bytes, host.free_bytes)


def kib_table(path: Path) -> dict[str, int]:
    """The `Name: 12 kB` lines of a file under /proc, in bytes."""
    rows = (line.split() for line in path.read_text().splitlines() if line.endswith(" kB"))
    return {row[0].rstrip(":"): int(row[1]) * 1024 for row in rows}


def _cgroup_pools(root: Path) -> Iterator[Pool]:
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_file, usage_file, cache_key = _CGROUP_V1 if controllers else _CGROUP_V2
        own = Path(path.lstrip("/"))
        for folder in (root / mount / group for group in (own, *own.parents)):
            try:
                limit, usage = int((folder / limit_file).read_text()), int((folder / usage_file).read_text())
                stat = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
            except (OSError, ValueError):  # not visible from here, or "max"
                continue
            yield Pool("cgroup", limit, max(0, limit - usage + int(stat.get(cache_key, 0))))
