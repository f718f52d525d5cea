"""What Tidegate's middleware needs to stand around an engine's FastAPI app."""

import json
from collections.abc import Awaitable, Callable
from typing import Any

from tidegate.adapters.patching.hooks import Target

BUILD_APP = Target("fastapi.applications", "FastAPI.build_middleware_stack", ("self",))

Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Receive, Send], Awaitable[None]]


def route_path(scope: Message) -> str:
    """Returns the path that the app's router goes by, which is the one below its root path."""
    path: str = scope["path"]
    root = scope.get("root_path", "")
    return path.removeprefix(root) if path.startswith(f"{root}/") else path


async def read_body(receive: Receive) -> bytes:
    body = bytearray()
    while True:
        message = await receive()
        body += message.get("body", b"")
        if not message.get("more_body"):
            return bytes(body)


async def answer(send: Send, status: int, content: object) -> None:
    body = json.dumps(content).encode()
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})
