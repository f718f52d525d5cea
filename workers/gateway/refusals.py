"""The gateway's own errors, in the form that clients of either engine read."""

import contextlib
import json
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from aiohttp import web

RETRY_AFTER_S = 10
SHOWN_CHARS = 1000


class Refused(Exception):
    def __init__(self, kind: str, message: str, status: int = HTTPStatus.SERVICE_UNAVAILABLE) -> None:
        super().__init__(message)
        self.kind, self.status = kind, status
        self.error: dict[str, Any] = {"message": message, "type": kind, "code": status}

    def as_response(self, cors: Mapping[str, str]) -> web.Response:
        # OpenAI's and Anthropic's clients send a request again after any 5xx, unless they are told not to.
        for_now = self.status in (HTTPStatus.SERVICE_UNAVAILABLE, HTTPStatus.BAD_GATEWAY, HTTPStatus.REQUEST_TIMEOUT)
        advice = {"Retry-After": str(RETRY_AFTER_S)} if for_now else {"X-Should-Retry": "false"}
        if self.status == HTTPStatus.UNAUTHORIZED:
            advice["WWW-Authenticate"] = "Bearer"
        headers = {**cors, **advice}
        return web.Response(status=self.status, body=self._json(), content_type="application/json", headers=headers)

    def as_event(self, path: str) -> bytes:
        if path.endswith(("/messages", "/responses")):  # their events have names, and their streams no last line
            return b"event: error\ndata: %s\n\n" % self._json(type="error", code=self.kind, message=str(self))
        return b"data: %s\n\ndata: [DONE]\n\n" % self._json()

    def _json(self, **more: str) -> bytes:
        return json.dumps({"error": self.error, **more}).encode()


def engine_error(status: int, body: bytes) -> Refused:
    """Makes an event of the engine's error, for a stream whose status has been sent. Its error object is kept."""
    text = body.decode(errors="replace")[:SHOWN_CHARS]
    with contextlib.suppress(ValueError, AttributeError, KeyError, TypeError):
        document = json.loads(body)
        error = document.get("error", document)  # SGLang's has no wrapper
        refusal = Refused(str(error.get("type", "engine_error")), error["message"], status)
        refusal.error |= error
        return refusal
    return Refused("engine_error", f"the engine has answered with {status}: {text}", status)
