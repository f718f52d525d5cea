"""Notice a disk that has stalled, or crawls."""

WINDOW_S = 2


class Pace:
    """The bytes that one direction has moved in the current window of time, while it had work."""

    def __init__(self, least_bytes_per_s: float) -> None:
        self._least_bytes_per_s = least_bytes_per_s
        self._started_at = 0.0
        self._moved_bytes = 0

    def restart(self, now: float) -> None:
        self._started_at = now
        self._moved_bytes = 0

    def count(self, size_bytes: int) -> None:
        self._moved_bytes += size_bytes

    def is_too_slow(self, now: float) -> bool:
        """Judge the window if it is over, and begin the next."""
        elapsed_s = now - self._started_at
        if elapsed_s < WINDOW_S:
            return False
        bytes_per_s = self._moved_bytes / elapsed_s
        self.restart(now)
        return bytes_per_s < self._least_bytes_per_s
