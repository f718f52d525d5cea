"""A client's connection, with deadlines for the client that aiohttp does not have."""

import asyncio
import collections
import contextlib
import socket
import time

from aiohttp import web

from tidegate.workers.gateway.forwarding import MAX_HEADER_BYTES, READ_BUFFER_BYTES

HEADERS_S = 10
IDLE_S = 75  # longer than load balancers keep a connection
LINGER_S = 5  # for a client that sends all of its body before it reads the refusal
NOT_READING_S = 300
_TOO_SLOW = b"HTTP/1.1 408 Request Timeout\r\nConnection: close\r\nContent-Length: 0\r\n\r\n"


class Connections:
    def __init__(self) -> None:
        self.open: set[Connection] = set()
        self.idle_since: collections.OrderedDict[Connection, float] = collections.OrderedDict()  # the longest first

    def remove(self, connection: "Connection") -> None:
        self.open.discard(connection)
        self.idle_since.pop(connection, None)


class Connection(web.RequestHandler):
    """It is among `connections` from before its TLS handshake until its socket is closed."""

    def __init__(self, server: web.Server, link: socket.socket, connections: Connections) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            keepalive_timeout=IDLE_S,
            lingering_time=LINGER_S,
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
            read_bufsize=READ_BUFFER_BYTES,
            auto_decompress=False,
        )
        self._link, self._connections = link, connections
        self._deadline: asyncio.TimerHandle | None = None
        connections.open.add(self)
        self.set_busy(False)

    def set_busy(self, busy: bool) -> None:
        """It is busy from the end of a request's headers to its answer."""
        self._is_busy = busy
        self._connections.idle_since.pop(self, None)
        if not busy and self in self._connections.open:
            self._connections.idle_since[self] = time.monotonic()
        if self._deadline is not None:
            self._deadline.cancel()
            self._deadline = None

    def evict(self) -> None:
        """Ends an idle connection, also in its handshake. One that has yet to take its last answer gets more time."""
        if self.transport is not None and self.transport.get_write_buffer_size():
            self.set_busy(False)
            return
        del self._connections.idle_since[self]
        with contextlib.suppress(OSError):
            self._link.shutdown(socket.SHUT_RDWR)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._link.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, NOT_READING_S * 1000)
        self._await_headers()

    def data_received(self, data: bytes) -> None:
        if data and not self._is_busy:
            self._await_headers()
        super().data_received(data)

    def connection_lost(self, exc: BaseException | None) -> None:
        self.set_busy(True)
        self._connections.remove(self)
        super().connection_lost(exc)

    def _await_headers(self) -> None:
        self._deadline = self._deadline or asyncio.get_running_loop().call_later(HEADERS_S, self._give_up)

    def _give_up(self) -> None:
        if self.transport is not None:
            self.transport.write(_TOO_SLOW)
        self.force_close()
