"""The wait before a rise. Whatever falls again soon after it rose waits twice as long the next time. Pure."""

import math
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Patience:
    least_s: float
    most_s: float
    relapse_s: float  # a fall within so long after a rise doubles the wait
    relapses: int = 0
    rose_at: float = -math.inf
    calm_since: float | None = None
    possible: int = 0  # the least that there has been room for since then

    @property
    def wait_s(self) -> float:
        return min(self.most_s, self.least_s * (1 << self.relapses))

    def restless(self) -> "Patience":
        return replace(self, calm_since=None)

    def calm(self, now: float, possible: int) -> "Patience":
        """There is room for so much now."""
        if self.calm_since is None:
            return replace(self, calm_since=now, possible=possible)
        return replace(self, possible=min(self.possible, possible))

    def is_over(self, read_at: float) -> bool:
        """`read_at` is the time of the oldest reading, since one old reading says nothing of a spell."""
        return self.calm_since is not None and read_at - self.calm_since >= self.wait_s

    def risen(self, now: float) -> "Patience":
        return replace(self, calm_since=None, rose_at=now)

    def fallen(self, now: float) -> "Patience":
        since_s, relapses = now - self.rose_at, self.relapses
        if since_s < self.relapse_s:
            relapses += self.wait_s < self.most_s
        elif since_s > 2 * self.most_s:
            relapses = 0
        return replace(self, calm_since=None, relapses=relapses, rose_at=now - self.relapse_s)
