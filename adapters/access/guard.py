"""Asks for the key on every route of an engine, apart from the few that compute nothing.

The engines' own checks leave routes open: vLLM guards only some prefixes, and SGLang lets `/health_generate` pass.
"""

import functools
import hmac
import os
from collections.abc import Callable, Sequence
from http import HTTPStatus
from typing import Any

from tidegate.adapters.access.keys import PORT_VARIABLE
from tidegate.adapters.patching import asgi
from tidegate.adapters.patching.asgi import App, Message, Receive, Send
from tidegate.adapters.patching.hooks import Hooks

OPEN_PATHS = frozenset({"/health", "/ready", "/liveness", "/ping", "/metrics", "/metrics/"})
_POLICY_VIOLATION = 1008


def hooks(keys: Sequence[str]) -> Hooks:
    def build(original: Callable[..., App], app: Any) -> App:
        return functools.partial(serve, original(app), keys, int(os.environ[PORT_VARIABLE]))

    return {asgi.BUILD_APP: build} if keys else {}


def has_key(scope: Message, keys: Sequence[str]) -> bool:
    authorization = next((value for name, value in scope["headers"] if name == b"authorization"), b"")
    scheme, _, token = authorization.partition(b" ")
    return scheme.lower() == b"bearer" and any(hmac.compare_digest(token, os.fsencode(key)) for key in keys)


async def serve(app: App, keys: Sequence[str], port: int, scope: Message, receive: Receive, send: Send) -> None:
    if not _needs_key(scope, port) or has_key(scope, keys):
        await app(scope, receive, send)
    elif scope["type"] == "websocket":
        await send({"type": "websocket.close", "code": _POLICY_VIOLATION})
    else:
        await asgi.answer(send, HTTPStatus.UNAUTHORIZED, {"error": "Unauthorized"})


def _needs_key(scope: Message, port: int) -> bool:
    if scope["type"] == "lifespan":
        return False
    _, server_port = scope.get("server") or (None, port)
    if server_port != port:  # an engine may run further apps for its peers, which have no key
        return False
    if scope["type"] == "websocket":
        return True
    return scope["method"] != "OPTIONS" and asgi.route_path(scope) not in OPEN_PATHS
