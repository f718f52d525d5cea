"""The gateway's own errors, in the form that clients of either engine read."""

import json
from http import HTTPStatus

from aiohttp import web

RETRY_AFTER_S = 10


class Refused(Exception):
    def __init__(self, kind: str, message: str, status: int = HTTPStatus.SERVICE_UNAVAILABLE) -> None:
        super().__init__(message)
        self.kind, self.status = kind, status

    def as_response(self) -> web.Response:
        # OpenAI's and Anthropic's clients send a request again after any 5xx, unless they are told not to.
        for_now = self.status in (HTTPStatus.SERVICE_UNAVAILABLE, HTTPStatus.BAD_GATEWAY, HTTPStatus.REQUEST_TIMEOUT)
        advice = {"Retry-After": str(RETRY_AFTER_S)} if for_now else {"X-Should-Retry": "false"}
        return web.Response(status=self.status, body=self._json(), content_type="application/json", headers=advice)

    def as_event(self, path: str) -> bytes:
        if path.endswith(("/messages", "/responses")):  # their events have names, and their streams no last line
            return b"event: error\ndata: %s\n\n" % self._json(type="error", code=self.kind, message=str(self))
        return b"data: %s\n\ndata: [DONE]\n\n" % self._json()

    def _json(self, **more: str) -> bytes:
        return json.dumps({"error": {"message": str(self), "type": self.kind, "code": self.status}, **more}).encode()
