"""Read the body of the engine's answer straight from its socket, with no task switch for each event.

aiohttp stays the parser of the answer. Only whole chunks go past it, and only while it stands between two chunks. It
gets all else, so it sees a valid answer with fewer chunks, and handles the end, the errors and the connection's reuse.
"""

import asyncio
import contextlib
import itertools
import os
from collections.abc import Callable

import aiohttp

from tidegate.workers.gateway.poller import Poller

READ_BYTES = 64 << 10
_CRLF = b"\r\n"

Sink = Callable[[bytes], bool]  # it takes a part of the body, and returns whether it has room for more


async def read_into(sink: Sink, answer: aiohttp.ClientResponse, poller: Poller) -> None:
    """Returns when the sink is full, or the body or its connection has ended. `answer.content` has the rest."""
    while data := answer.content.read_nowait():
        if not sink(data):
            return
    connection = answer.connection
    if connection is None or connection.protocol is None or connection.transport is None:
        return
    if not connection.transport.is_closing():
        await _Bypass(sink, answer.content, connection.protocol, connection.transport, poller).run()


def split_chunks(received: bytes) -> tuple[bytes, bytes] | None:
    """Returns the data of the whole chunks, and the start of the next one.

    Returns None for all that is not plain: the last chunk, an extension, or data that has a CR in it.
    """
    lines = received.split(b"\r")  # this is twice as fast as a split at CRLF, and leaves each LF with the next line
    if len(lines) == 3:  # by far the most common
        size, line, rest = lines
        if rest == b"\n" and line.startswith(b"\n") and size != b"0" and size == b"%x" % (len(line) - 1):
            return line[1:], b""
    ended_lines = len(lines) - 1 if lines[-1] else len(lines) - 2  # a CR at the very end has not got its LF yet
    whole_lines = ended_lines // 2 * 2
    pieces = list(map(bytes.removeprefix, lines[1:whole_lines:2], itertools.repeat(b"\n")))
    sizes = b"".join(lines[0:whole_lines:2]) + lines[whole_lines][:1]
    if not pieces or not all(pieces) or sizes != b"%x\n" * len(pieces) % tuple(map(len, pieces)):
        return None
    return b"".join(pieces), b"\r".join(lines[whole_lines:])[1:]


class _Bypass:
    def __init__(
        self,
        sink: Sink,
        content: aiohttp.StreamReader,
        parser: asyncio.Protocol,
        transport: asyncio.Transport,
        poller: Poller,
    ) -> None:
        self._sink, self._content, self._parser = sink, content, parser
        self._transport, self._poller = transport, poller
        self._descriptor: int = transport.get_extra_info("socket").fileno()
        self._is_between_chunks = False  # aiohttp is known to stand there
        self._unfinished = b""  # the start of a chunk, which aiohttp has not seen
        self._stopped = asyncio.Event()
        self._error: Exception | None = None

    async def run(self) -> None:
        self._poller.add(self._descriptor, self._read)
        self._transport.pause_reading()
        watching = asyncio.create_task(self._stop_at_end())
        try:
            await self._stopped.wait()
        finally:
            watching.cancel()
            self._stop()
        if self._error is not None:
            raise self._error

    async def _stop_at_end(self) -> None:
        """aiohttp closes the socket if it cannot write the request, and no poll would show that."""
        with contextlib.suppress(Exception):  # the content raises it again
            if self._content.exception() is None:
                await self._content.wait_eof()
        self._stop()

    def _stop(self) -> None:
        """Hands the socket back, and only once, since another request may have the connection by the second time."""
        if not self._stopped.is_set():
            self._stopped.set()
            self._poller.remove(self._descriptor, self._read)
            self._transport.resume_reading()
            if self._unfinished:
                self._parser.data_received(self._unfinished)

    def _read(self) -> None:
        try:
            received = os.read(self._descriptor, READ_BYTES)
        except OSError:
            received = b""  # aiohttp reads next, and finds out what is wrong
        try:
            if not received or not self._relay(received):
                self._stop()
        except Exception as error:
            self._error = error
            self._stop()

    def _relay(self, received: bytes) -> bool:
        """Returns whether to go on."""
        if self._unfinished:
            received, self._unfinished = self._unfinished + received, b""
        if self._is_between_chunks and (chunks := split_chunks(received)):
            data, self._unfinished = chunks
            return self._sink(data)
        return self._sink(self._parse(received)) and not self._content.is_eof()

    def _parse(self, received: bytes) -> bytes:
        """Has aiohttp parse it. The last lines go in one by one, to find the end of the last whole chunk."""
        lines, pieces = received.rsplit(_CRLF, 3), []
        self._is_between_chunks = False
        while len(lines) > 1:
            line = lines.pop(0)
            pieces.append(self._feed(line + _CRLF))
            # A CRLF that follows data, and is not data itself, is the end of a chunk.
            if line and pieces[-1] == line and len(lines) <= 2:
                self._is_between_chunks, self._unfinished = True, _CRLF.join(lines)
                return b"".join(pieces)
        return b"".join([*pieces, self._feed(lines[0])])

    def _feed(self, received: bytes) -> bytes:
        if not received or self._content.is_eof():
            return b""
        self._parser.data_received(received)
        data = b"".join(iter(self._content.read_nowait, b""))
        self._transport.pause_reading()  # aiohttp resumes it whenever its buffer is empty
        return data
