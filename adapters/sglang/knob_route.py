"""The route by which Tidegate's knobs reach SGLang's schedulers.

It has a key of its own, so SGLang's admin routes stay as the operator has set them up.
"""

import functools
import json
import os
from collections.abc import Callable
from contextvars import ContextVar
from http import HTTPStatus
from typing import Any

from tidegate.adapters.access import guard
from tidegate.adapters.patching import asgi
from tidegate.adapters.patching.asgi import App, Message, Receive, Send
from tidegate.adapters.patching.hooks import Hooks
from tidegate.adapters.sglang import targets
from tidegate.adapters.sglang.steps import KNOBS_KEY

PATH = "/tidegate/knobs"
KEY_VARIABLE = "TIDEGATE_KNOBS_KEY"

_FROM_TIDEGATE = ContextVar("tidegate-knobs", default=False)


def hooks() -> Hooks:
    def build(original: Callable[..., App], app: Any) -> App:
        return functools.partial(_serve, original(app))

    return {asgi.BUILD_APP: build, targets.SEND_STATE: _send_state}


async def _serve(app: App, scope: Message, receive: Receive, send: Send) -> None:
    is_knobs = scope["type"] == "http" and asgi.route_path(scope) == PATH
    if not is_knobs or not guard.has_key(scope, [os.environ[KEY_VARIABLE]]):
        await app(scope, receive, send)
        return
    request = targets.SET_STATE_INPUT.load()(server_args=json.loads(await asgi.read_body(receive)))
    token = _FROM_TIDEGATE.set(True)
    try:
        taken = await targets.SET_STATE_ROUTE.load()(request, None)
    finally:
        _FROM_TIDEGATE.reset(token)
    await asgi.answer(send, HTTPStatus.OK, taken)


async def _send_state(original: Callable[..., Any], manager: Any, obj: Any) -> Any:
    """Answers a client's knobs as SGLang answers any setting that it does not know."""
    has_knobs = any(str(name).startswith(KNOBS_KEY) for name in obj.server_args)
    if has_knobs and not _FROM_TIDEGATE.get():
        return [False]
    return await original(manager, obj)
