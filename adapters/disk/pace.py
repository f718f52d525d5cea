"""Notice a disk that has stalled, or crawls."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

WINDOW_S = 2


class Pace:
    """The bytes that one direction has moved in the current window of time, while it had work for the disk."""

    def __init__(self, least_bytes_per_s: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._least_bytes_per_s, self._clock = least_bytes_per_s, clock
        self._lock = threading.Lock()
        self._read_at = clock()
        self._elapsed_s = 0.0
        self._moved_bytes = 0
        self._stopping_threads = 0

    def restart(self) -> None:
        with self._lock:
            self._advance()
            self._elapsed_s, self._moved_bytes = 0.0, 0

    def count(self, size_bytes: int) -> None:
        with self._lock:
            self._moved_bytes += size_bytes

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        """Count no time meanwhile. A step can take seconds, and a wait for it says nothing about the disk."""
        with self._lock:
            self._advance()
            self._stopping_threads += 1
        try:
            yield
        finally:
            with self._lock:
                self._advance()
                self._stopping_threads -= 1

    def is_too_slow(self) -> bool:
        """Judge the window if it is over, and begin the next."""
        with self._lock:
            self._advance()
            if self._elapsed_s < WINDOW_S:
                return False
            bytes_per_s = self._moved_bytes / self._elapsed_s
            self._elapsed_s, self._moved_bytes = 0.0, 0
        return bytes_per_s < self._least_bytes_per_s

    def _advance(self) -> None:
        now = self._clock()
        if not self._stopping_threads:
            self._elapsed_s += now - self._read_at
        self._read_at = now
