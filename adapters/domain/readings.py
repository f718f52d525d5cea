"""A rank's memory at one moment."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Reading:
    source: str  # where `available_bytes` comes from: cuda, host or cgroup
    pool: str  # the same for all ranks that draw on one device, host or cgroup; a cgroup's is HOST/CGROUP
    total_bytes: int
    available_bytes: int  # of the whole pool
    reserved_bytes: int  # what this rank has taken from the pool
    allocated_bytes: int  # the part of that which is in use
    limit_bytes: int | None = None
    free_bytes: int | None = None  # on an integrated GPU: the part of `available_bytes` that is not page cache
    host_available_bytes: int | None = None  # where the pool is a cgroup

    @property
    def host(self) -> str:
        """The pool that its cgroup is in, or else its own."""
        return self.pool.partition("/")[0]

    @property
    def usable_bytes(self) -> int:
        """What this rank could still take, under its limit too."""
        if self.limit_bytes is None:
            return self.available_bytes
        return max(0, min(self.available_bytes, self.limit_bytes - self.reserved_bytes))
