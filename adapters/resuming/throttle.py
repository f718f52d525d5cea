"""Pause a stream after each output while the HTTP server is near its limit, so that its next output has several tokens.

An engine's HTTP server is one thread, and with hundreds of streams it falls behind its own GPU. Most of its work is for
an output, however many tokens that has. Both engines join the outputs that a stream has not taken yet.
"""

import time

BUSY_SHARE = 0.8  # of the server's thread; the rest is for new requests
MOST_PAUSE_S = 0.05  # so a reader still sees a steady flow


class Throttle:
    """Of all streams of one server."""

    def __init__(self) -> None:
        self._pause_s, self._measured_at, self._cpu_s = 0.0, time.monotonic(), time.thread_time()

    def pause_s(self) -> float:
        """The pause moves in steps, so one long prompt that keeps the thread busy hardly changes it."""
        elapsed_s = time.monotonic() - self._measured_at
        if elapsed_s >= MOST_PAUSE_S:
            cpu_s = time.thread_time()
            excess = (cpu_s - self._cpu_s) / elapsed_s - BUSY_SHARE
            self._pause_s = min(MOST_PAUSE_S, max(0, self._pause_s + excess * MOST_PAUSE_S))
            self._measured_at += elapsed_s
            self._cpu_s = cpu_s
        return self._pause_s


THROTTLE = Throttle()
