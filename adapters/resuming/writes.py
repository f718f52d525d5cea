"""Write several of a stream's events at once while the server is busy.

An engine's HTTP server is one thread, and with hundreds of streams it falls behind its own GPU. A write is the dearest
part of an event, for the server and for the gateway after it.
"""

import asyncio
import math
import time

from tidegate.adapters.patching.asgi import Message, Send

WRITES_PER_S = 2000  # of all streams, which take a few per cent of a core
MOST_WAIT_S = 0.1  # for an event, so a reader still sees a steady flow


class EventRate:
    """Of all streams of one server."""

    def __init__(self) -> None:
        self._since, self._events, self.events_per_write = 0.0, 0, 0

    def count(self, now: float) -> None:
        self._events += 1
        if now - self._since >= MOST_WAIT_S:
            self.events_per_write = int(self._events / (now - self._since) / WRITES_PER_S)
            self._since, self._events = now, 0


class Writer:
    """Of one stream. Its next event nearly always takes the held ones along, and a timer is there for when it stops."""

    def __init__(self, send: Send, rate: EventRate) -> None:
        self._send, self._rate = send, rate
        self._held: list[bytes] = []
        self._written_at = -math.inf
        self._timer: asyncio.TimerHandle | None = None
        self._late_write: asyncio.Future[None] | None = None

    def hold(self, body: bytes, may_wait: bool) -> bool:
        """Return whether it has taken the event. One that follows a held one may always wait."""
        self._rate.count(now := time.monotonic())
        is_due = len(self._held) + 1 >= self._rate.events_per_write or now - self._written_at >= MOST_WAIT_S
        if is_due or not (may_wait or self._held):
            return False
        if self._late_write is not None:  # the reader may be slow, and must be able to hold the stream up
            return False
        if not self._held:
            self._timer = asyncio.get_running_loop().call_later(MOST_WAIT_S, self._write_late)
        self._held.append(body)
        return True

    async def write(self, message: Message, body: bytes) -> None:
        if self._late_write is not None:
            await self._late_write
            self._late_write = None
        self._written_at = time.monotonic()
        await self._send({**message, "body": self._take_held() + body})

    def close(self) -> None:
        self._take_held()
        if self._late_write is not None:
            self._late_write.cancel()

    def _write_late(self) -> None:
        message = {"type": "http.response.body", "body": self._take_held(), "more_body": True}
        self._late_write = asyncio.ensure_future(self._send(message))

    def _take_held(self) -> bytes:
        if self._timer is None:
            return b""
        self._timer.cancel()
        held, self._held, self._timer = b"".join(self._held), [], None
        return held
