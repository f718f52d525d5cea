"""A request's body: read within the bounds, and kept in memory so that it can be sent again."""

import asyncio
import os
import re
from collections.abc import AsyncIterator
from http import HTTPStatus

from aiohttp import web
from aiohttp.http import HttpProcessingError

from tidegate.workers.gateway import content, naming, prefixes
from tidegate.workers.gateway.directions import Bounds
from tidegate.workers.gateway.refusals import Refused
from tidegate.workers.gateway.tally import Tally

SILENT_S = 10
SLOWEST_BYTES_PER_S = 4 << 10
PIECE_BYTES = 64 << 10

_STREAM_KEY = re.compile(rb'"stream"\s*:\s*true')


class Body:
    def __init__(self, request: web.BaseRequest, bounds: Bounds, tally: Tally) -> None:
        self._request, self._bounds, self._tally = request, bounds, tally
        self._data = bytearray()
        self._read_bytes = self._counted_bytes = self._added_bytes = 0
        self._patience_s = float(SILENT_S)
        self.is_kept = False  # or else there was no room, and it can be sent only once
        self.refusal: Refused | None = None  # of the part that is not kept
        self._digest: bytes | None = None  # of a body that has been given up
        self._named: naming.Named | None = None

    async def read(self) -> None:
        request = self._request
        self._require_small(request.content_length or 0)
        if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        size_bytes = len(request.raw_path) + sum(len(name) + len(value) for name, value in request.raw_headers)
        while self.count(size_bytes) and not request.content.at_eof():
            self._data += (piece := await self._next_piece())
            size_bytes = len(piece)
        self.is_kept = self._tally.kept_bytes <= self._bounds.max_held_bytes

    def count(self, size_bytes: int) -> bool:
        """Counts more that is kept for the request until `release`. Returns whether there is room."""
        self._counted_bytes += size_bytes
        self._tally.kept_bytes += size_bytes
        return self._tally.kept_bytes <= self._bounds.max_held_bytes

    def give_up(self) -> None:
        """Frees a kept body early, so the request cannot be sent again."""
        if self.is_kept:
            self._digest, self.is_kept = self.digest(), False
            self.release()

    def release(self) -> None:
        self.count(-self._counted_bytes)
        self._data = bytearray()

    def digest(self) -> bytes:
        """Tells this request from all others. One that was never kept is like no other."""
        if self.is_kept:
            return content.digest(self._request.rel_url.raw_path, self._data)
        return self._digest or os.urandom(32)

    def marks(self) -> list[prefixes.Mark]:
        return prefixes.marks_of(self._data)

    def length(self, prefix: bytes) -> int | None:
        if self.is_kept:
            return len(prefix) + len(self._data)
        stated_bytes = self._request.content_length
        return stated_bytes and stated_bytes + self._added_bytes

    def after(self, prefix: bytes) -> bytes | AsyncIterator[bytes] | None:
        if not self._request.body_exists:
            return prefix or None
        return prefix + self._data if self.is_kept and len(self._data) <= PIECE_BYTES else self._pieces(prefix)

    async def asks_for_stream(self) -> bool:
        """Looks for `stream` among the outermost keys. Parsing the JSON would take many times its size."""
        return bool(_STREAM_KEY.search(self._data) and await naming.find_outermost(_STREAM_KEY, self._data))

    async def find_model(self) -> str | None:
        """Returns the name of the model, if the body has one."""
        self._named = await naming.find_model(self._data, self._request.content_type, self.is_kept)
        return self._named.name if self._named else None

    def rename_model(self, name: str) -> None:
        """Puts that name in the place of the one that `find_model` has found."""
        named = self._named
        if named and named.name != name:
            spelling = named.spelling_of(name)
            self._data = self._data[: named.start] + spelling + self._data[named.end :]
            self._added_bytes += len(spelling) - (named.end - named.start)
            self._named = named._replace(name=name, end=named.start + len(spelling))

    async def _pieces(self, prefix: bytes) -> AsyncIterator[bytes]:
        yield prefix
        for start in range(0, len(self._data), PIECE_BYTES):
            yield bytes(self._data[start : start + PIECE_BYTES])
        if not self.is_kept:
            self.release()
            while not self._request.content.at_eof():
                yield await self._next_piece()

    async def _next_piece(self) -> bytes:
        clock = asyncio.get_running_loop().time
        started = clock()
        try:
            async with asyncio.timeout(self._patience_s):
                piece = await self._request.content.readany()
        except TimeoutError:
            raise self._refuse("too_slow", "the request's body comes too slowly", HTTPStatus.REQUEST_TIMEOUT) from None
        except (web.RequestPayloadError, HttpProcessingError):
            raise self._refuse("malformed", "the request's body is not valid HTTP", HTTPStatus.BAD_REQUEST) from None
        self._patience_s = min(SILENT_S, self._patience_s - (clock() - started) + len(piece) / SLOWEST_BYTES_PER_S)
        self._read_bytes += len(piece)
        self._require_small(self._read_bytes)
        return piece

    def _require_small(self, size_bytes: int) -> None:
        if size_bytes > (limit := self._bounds.max_body_bytes):
            message = f"the request's body is larger than gateway.max_body_bytes, which is {limit:,}"
            raise self._refuse("too_large", message, HTTPStatus.REQUEST_ENTITY_TOO_LARGE)

    def _refuse(self, kind: str, message: str, status: HTTPStatus) -> Refused:
        self.refusal = Refused(kind, message, status)
        return self.refusal
