"""Read the sockets of many streams in one turn of the event loop, which costs less than a turn for each."""

import asyncio
import contextlib
import select
from collections.abc import Callable

# While several streams are busy, their sockets are read this often, so that one wake-up serves many events.
BUSY_INTERVAL_S = 0.001


class Poller:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._epoll = select.epoll()
        self._readers: dict[int, Callable[[], None]] = {}
        self._loop.add_reader(self._epoll, self._wake)

    def add(self, descriptor: int, reader: Callable[[], None]) -> None:
        """Calls `reader` whenever the socket can be read. It must not raise."""
        self._epoll.register(descriptor, select.EPOLLIN)
        self._readers[descriptor] = reader

    def remove(self, descriptor: int, reader: Callable[[], None]) -> None:
        """The socket may have been closed meanwhile, and its descriptor given to another."""
        if self._readers.get(descriptor) == reader:
            del self._readers[descriptor]
            with contextlib.suppress(OSError):
                self._epoll.unregister(descriptor)

    def _wake(self) -> None:
        if self._read_ready():
            self._loop.remove_reader(self._epoll)

    def _poll_on_time(self) -> None:
        if not self._read_ready():
            self._loop.add_reader(self._epoll, self._wake)

    def _read_ready(self) -> bool:
        """Returns whether several streams are busy, in which case the next poll has been scheduled."""
        started, ready = self._loop.time(), self._epoll.poll(0)
        for descriptor, _ in ready:
            self._readers[descriptor]()
        is_busy = len(ready) > 1
        if is_busy:
            self._loop.call_at(started + BUSY_INTERVAL_S, self._poll_on_time)
        return is_busy
