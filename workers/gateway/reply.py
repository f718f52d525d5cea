"""The client's side of a request whose answer may come from several generations of the engine."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Mapping

from aiohttp import web

from tidegate.workers.gateway.refusals import Refused

HELD_COMMENT_S, SILENT_COMMENT_S = 5, 15
_COMMENT = b": waiting for the engine\n\n"
_STREAM_HEADERS = {"Content-Type": "text/event-stream; charset=utf-8", "Cache-Control": "no-cache"}


class HungUp(Exception):
    pass


class Reply:
    def __init__(self, request: web.BaseRequest) -> None:
        self._request = request
        self.response: web.StreamResponse | None = None  # once its status is sent
        self.is_stream = False
        self._written_at = time.monotonic()
        self._commenting: asyncio.Task[None] | None = None

    async def start(self, status: int, reason: str | None, headers: Mapping[str, str], is_stream: bool) -> None:
        if self.response is None:
            self.response, self.is_stream = web.StreamResponse(status=status, reason=reason, headers=headers), is_stream
            try:
                await self.response.prepare(self._request)
            except ConnectionError:
                raise HungUp from None

    async def write(self, data: bytes, is_last: bool = False) -> None:
        """Waits while the client does not read."""
        assert self.response is not None
        self._written_at = time.monotonic()
        try:
            await (self.response.write_eof(data) if is_last else self.response.write(data))
        except ConnectionError:
            raise HungUp from None

    def keep_alive(self, is_held: Callable[[], bool], may_start: Callable[[], Awaitable[bool]]) -> None:
        """A comment needs the status to be sent first, so that is done only for a stream that `may_start`."""

        async def comment() -> None:
            with contextlib.suppress(HungUp):
                while True:
                    await asyncio.sleep(HELD_COMMENT_S)
                    if self.response is None and is_held() and await may_start() and is_held():
                        await self.start(200, None, _STREAM_HEADERS, is_stream=True)
                    elif not (is_held() or time.monotonic() - self._written_at > SILENT_COMMENT_S):
                        continue
                    if self.is_stream:
                        await self.write(_COMMENT)

        self._commenting = self._commenting or asyncio.create_task(comment())

    async def refuse(self, refusal: Refused) -> web.StreamResponse:
        self.close()
        if self.response is None:
            return refusal.as_response()
        if self.is_stream:
            await self.write(refusal.as_event(self._request.path))
        elif self._request.transport:  # or the part that it has got could pass for the whole
            self._request.transport.abort()
        return self.response

    def close(self) -> None:
        if self._commenting is not None:
            self._commenting.cancel()
