"""The wait before memory is taken back. If pressure soon returns, the next wait is twice as long. Pure."""

import math
from dataclasses import dataclass, replace

LEAST_WAIT_S = 5  # longer than the pauses in which another process's loader or compiler gives memory back
MOST_WAIT_S = 160  # pressure that returns later than this is new, and does not lengthen the wait


@dataclass(frozen=True)
class Backoff:
    wait_s: float = LEAST_WAIT_S
    rose_at: float = -math.inf
    calm_since: float | None = None
    least_bytes: int = 0  # of headroom, since then

    def interrupted(self) -> "Backoff":
        return replace(self, calm_since=None)

    def calm(self, now: float, headroom_bytes: int) -> "Backoff":
        if self.calm_since is None:
            return replace(self, calm_since=now, least_bytes=headroom_bytes)
        return replace(self, least_bytes=min(self.least_bytes, headroom_bytes))

    def is_over(self, read_at: float) -> bool:
        """`read_at` is the time of the oldest reading, since one old reading says nothing of a calm spell."""
        return self.calm_since is not None and read_at - self.calm_since >= self.wait_s

    def risen(self, now: float) -> "Backoff":
        return Backoff(self.wait_s, now)

    def fallen(self, now: float) -> "Backoff":
        """Only the first fall after a rise changes the wait."""
        if self.rose_at == -math.inf:
            return Backoff(self.wait_s)
        is_relapse = now - self.rose_at < MOST_WAIT_S
        return Backoff(min(MOST_WAIT_S, 2 * self.wait_s) if is_relapse else LEAST_WAIT_S)
