"""The client's side of a request whose answer may come from several generations of the engine."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Mapping

from aiohttp import web

from tidegate.workers.gateway.cors import Cors
from tidegate.workers.gateway.refusals import Refused

HELD_COMMENT_S, SILENT_COMMENT_S = 5, 15
# It ends no event, since OpenAI's older Go client fails on an event that has no data.
_COMMENT = b": waiting for the engine\n"
_STREAM_HEADERS = {"Content-Type": "text/event-stream; charset=utf-8", "Cache-Control": "no-cache"}


class HungUp(Exception):
    pass


class Reply:
    def __init__(self, request: web.BaseRequest, cors: Cors) -> None:
        self._request, self._cors = request, cors
        self.response: web.StreamResponse | None = None  # once its status is sent
        self.is_stream = False
        self._connection = request.protocol
        self._is_chunked = False
        self._written_at = time.monotonic()
        self._commenting: asyncio.TimerHandle | asyncio.Task[None] | None = None

    async def start(self, status: int, reason: str | None, headers: Mapping[str, str], is_stream: bool) -> None:
        if self.response is None:
            self.response, self.is_stream = web.StreamResponse(status=status, reason=reason, headers=headers), is_stream
            try:
                await self.response.prepare(self._request)
            except ConnectionError:
                raise HungUp from None
            self._is_chunked = self.response.headers.get("Transfer-Encoding") == "chunked"

    async def write(self, data: bytes, is_last: bool = False) -> None:
        """Waits while the client does not read."""
        assert self.response is not None
        self._written_at = time.monotonic()
        try:
            await (self.response.write_eof(data) if is_last else self.response.write(data))
        except ConnectionError:
            raise HungUp from None

    def write_now(self, data: bytes) -> bool:
        """Writes without waiting, and returns whether there is room for more."""
        transport = self._connection.transport
        if transport is None or transport.is_closing():
            raise HungUp
        if data:
            self._written_at = time.monotonic()
            transport.write(b"%x\r\n%s\r\n" % (len(data), data) if self._is_chunked else data)
        return not self._connection.writing_paused

    async def wait_for_room(self) -> None:
        try:
            await self._request.writer.drain()
        except ConnectionError:
            raise HungUp from None

    def is_read(self) -> bool:
        transport = self._request.transport
        return transport is not None and transport.get_write_buffer_size() == 0

    def keep_alive(self, is_held: Callable[[], bool], may_start: Callable[[], Awaitable[bool]]) -> None:
        """A comment needs the status to be sent first, so that is done only for a stream that `may_start`."""

        def is_due() -> bool:
            return is_held() or time.monotonic() - self._written_at > SILENT_COMMENT_S

        async def comment() -> None:
            with contextlib.suppress(HungUp):
                while True:
                    if self.response is None and is_due() and await may_start() and is_due():
                        await self.start(200, None, self._stream_headers(), is_stream=True)
                    if self.is_stream and is_due():
                        await self.write(_COMMENT)
                    await asyncio.sleep(HELD_COMMENT_S)

        def begin() -> None:  # most requests have ended by now, and a timer costs them less than a task
            self._commenting = asyncio.create_task(comment())

        self._commenting = asyncio.get_running_loop().call_later(HELD_COMMENT_S, begin)

    async def refuse(self, refusal: Refused) -> web.StreamResponse:
        self.close()
        if self.response is None:
            return refusal.as_response(self._cors.headers_for(self._request))
        if self.is_stream:
            await self.write(refusal.as_event(self._request.path))
        elif self._request.transport:  # or the part that it has got could pass for the whole
            self._request.transport.abort()
        return self.response

    def close(self) -> None:
        if self._commenting is not None:
            self._commenting.cancel()

    def _stream_headers(self) -> dict[str, str]:
        """Stands in for the headers that the engine has not sent yet."""
        headers = _STREAM_HEADERS | self._cors.headers_for(self._request)
        if request_id := self._request.headers.get("X-Request-Id"):
            headers["X-Request-Id"] = request_id
        return headers
