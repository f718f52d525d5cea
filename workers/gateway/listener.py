"""Take clients' connections, with TLS or without, and no more of them than there are file descriptors for."""

import asyncio
import asyncio.sslproto
import contextlib
import os
import resource
import socket
import ssl
import time

from aiohttp import web

from tidegate.workers.gateway.connection import HEADERS_S, LINGER_S, Connection, Connections
from tidegate.workers.gateway.forwarding import READ_BUFFER_BYTES

SPARE_DESCRIPTORS = 32  # for directions, health checks and the process itself
EVICTED_AFTER_S = 1  # the request of a connection that is idle for less may be on its way
CLOSING_S, RETRY_S = 0.001, 0.05


def tls_context(pem: str) -> ssl.SSLContext:
    """Loads a certificate chain and its key. OpenSSL reads only files, so it gets one that lies in memory."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    with os.fdopen(os.memfd_create("certificate"), "w", encoding="utf-8") as file:
        file.write(pem)
        file.flush()
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}", password="")
    return context


class Listener:
    def __init__(self, server: web.Server) -> None:
        self._server = server
        self._connections = Connections()
        self._opening: set[asyncio.Task[None]] = set()
        self._certificate: str | None = None
        self._context: ssl.SSLContext | None = None
        asyncio.sslproto.SSLProtocol.max_size = READ_BUFFER_BYTES  # or each TLS connection takes 256 KiB

    def use(self, certificate: str | None) -> None:
        """New connections get it. If it cannot be loaded, they get the last one, or else are closed."""
        if certificate != self._certificate:
            self._certificate = certificate
            self._context = tls_context(certificate) if certificate else None

    async def accept(self, listening: socket.socket) -> None:
        """Runs until it is cancelled. While there is no room, new connections wait in the kernel's backlog."""
        listening.setblocking(False)
        while True:
            try:
                link, _ = await asyncio.get_running_loop().sock_accept(listening)
            except OSError:
                await self._make_room()
                continue
            while len(self._connections.open) >= _most_connections():
                await self._make_room()
            task = asyncio.create_task(self._open(link, Connection(self._server, link, self._connections)))
            self._opening.add(task)
            task.add_done_callback(self._opening.discard)

    async def _make_room(self) -> None:
        """Closes the connection that has been idle for longest, or else waits a moment."""
        oldest = next(iter(self._connections.idle_since.items()), None)
        if oldest and oldest[1] < time.monotonic() - EVICTED_AFTER_S:
            oldest[0].evict()
            await asyncio.sleep(CLOSING_S)
        else:
            await asyncio.sleep(RETRY_S)

    async def _open(self, link: socket.socket, connection: Connection) -> None:
        loop = asyncio.get_running_loop()
        with contextlib.suppress(OSError):
            if self._certificate is None:
                await loop.connect_accepted_socket(lambda: connection, link)
                return
            if self._context is not None:
                await loop.connect_accepted_socket(
                    lambda: connection,
                    link,
                    ssl=self._context,
                    ssl_handshake_timeout=HEADERS_S,
                    ssl_shutdown_timeout=LINGER_S,
                )
                return
        link.close()
        self._connections.remove(connection)


def _most_connections() -> int:
    """Each connection may need a second descriptor, for the engine."""
    return max(1, (resource.getrlimit(resource.RLIMIT_NOFILE)[0] - SPARE_DESCRIPTORS) // 2)
