"""The engine's last CORS headers for each origin, without which a browser drops an answer of the gateway's."""

from collections.abc import Mapping
from http import HTTPStatus

import aiohttp
from aiohttp import web

KEPT_ANSWERS = 64
_ALLOW_ORIGIN = "access-control-allow-origin"

Question = tuple[str, str, str]  # an origin, with the method and the headers that a preflight asks for


class Cors:
    def __init__(self) -> None:
        self._answers: dict[Question, dict[str, str]] = {}

    def learn(self, request: web.BaseRequest, answer: aiohttp.ClientResponse) -> None:
        if "Origin" not in request.headers or answer.status >= HTTPStatus.BAD_REQUEST:
            return
        headers, question = _cors_headers(answer.headers), _question(request)
        self._answers.pop(question, None)
        self._answers[question] = headers
        self._answers.setdefault((question[0], "", ""), headers)  # the request after a preflight may be the first
        if headers.get(_ALLOW_ORIGIN) == "*":
            self._answers["*", *question[1:]] = headers
        while len(self._answers) > KEPT_ANSWERS:
            del self._answers[next(iter(self._answers))]

    def headers_for(self, request: web.BaseRequest) -> dict[str, str]:
        if "Origin" not in request.headers:
            return {}
        question = _question(request)
        return self._answers.get(question, self._answers.get(("*", *question[1:]), {}))

    def repeat_preflight(self, request: web.BaseRequest) -> web.Response | None:
        """Returns the engine's last answer to the same preflight, if there was one."""
        headers = self.headers_for(request) if request.method == "OPTIONS" else None
        return web.Response(headers=headers) if headers else None


def _question(request: web.BaseRequest) -> Question:
    headers = request.headers
    return (
        headers["Origin"],
        headers.get("Access-Control-Request-Method", ""),
        headers.get("Access-Control-Request-Headers", ""),
    )


def _cors_headers(headers: Mapping[str, str]) -> dict[str, str]:
    lowered = {name.lower(): value for name, value in headers.items()}
    return {name: value for name, value in lowered.items() if name.startswith("access-control-") or name == "vary"}
