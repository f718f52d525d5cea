"""Around the engine's ASGI app: notice that a client has left, whether or not the engine's handler does."""

import asyncio
import functools
import json
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from tidegate.adapters.patching import asgi
from tidegate.adapters.patching.asgi import App, Message, Receive, Send
from tidegate.adapters.patching.hooks import Hooks


@dataclass
class Client:
    has_left: bool = False  # before its answer was complete, and without asking for a background request


_CURRENT: ContextVar[Client | None] = ContextVar("tidegate-client", default=None)


def hooks() -> Hooks:
    def build(original: Callable[..., App], app: Any) -> App:
        return functools.partial(serve, original(app))

    return {asgi.BUILD_APP: build}


def remember(init: Callable[..., None], state: Any, *args: Any, **kwargs: Any) -> None:
    """Wrap the constructor of the server's state for one sequence, which runs in the context of its HTTP request."""
    init(state, *args, **kwargs)
    state.tidegate_client = _CURRENT.get()


def is_abandoned(state: Any) -> bool:
    """Tell whether nobody reads a sequence's output. The state is None once the server has forgotten the sequence."""
    if state is None:
        return True
    client: Client | None = getattr(state, "tidegate_client", None)
    return client is not None and client.has_left


async def serve(app: App, scope: Message, receive: Receive, send: Send) -> None:
    exchange = _Exchange(receive, send)
    is_http = scope["type"] == "http"
    token = _CURRENT.set(exchange.client if is_http else None)
    try:
        if is_http:
            await app(scope, exchange.receive, exchange.send)
        else:
            await app(scope, receive, send)
    finally:
        _CURRENT.reset(token)
        exchange.close()


class _Exchange:
    """Once the body is read, only the disconnect can follow. One task waits for it, and shares it with the app."""

    def __init__(self, receive: Receive, send: Send) -> None:
        self.client = Client()
        self._receive, self._send = receive, send
        self._body: list[bytes] = []
        self._disconnect: asyncio.Task[Message] | None = None
        self._is_answered = False

    async def receive(self) -> Message:
        if self._disconnect is not None:
            return await asyncio.shield(self._disconnect)
        message = await self._receive()
        if message["type"] == "http.request":
            self._body.append(message.get("body", b""))
            if not message.get("more_body"):
                self._disconnect = asyncio.create_task(self._await_disconnect())
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.body" and not message.get("more_body"):
            self._is_answered = True
        await self._send(message)

    def close(self) -> None:
        if self._disconnect is not None and not self._disconnect.done():
            self._disconnect.cancel()
            self._note_end()

    async def _await_disconnect(self) -> Message:
        while (message := await self._receive())["type"] != "http.disconnect":
            pass
        self._note_end()
        return message

    def _note_end(self) -> None:
        self.client.has_left = not self._is_answered and not _may_be_background(b"".join(self._body))


def _may_be_background(body: bytes) -> bool:
    """A background request outlives its connection, also if it streams. A body that cannot be read may be one."""
    try:
        return bool(json.loads(body).get("background"))
    except (ValueError, AttributeError, RecursionError):
        return True
