"""The last engine's list of models. Many clients ask for it before anything else, and wait only a few seconds."""

import asyncio
import contextlib
from http import HTTPStatus
from typing import Any

import aiohttp
from aiohttp import web

from tidegate.workers.gateway.directions import Upstream
from tidegate.workers.gateway.refusals import Refused

PATH = "/v1/models"
TIMEOUT_S = 60
REFRESH_S = 1


def is_asked_for(request: web.BaseRequest) -> bool:
    return request.method in ("GET", "HEAD") and f"{request.path}/".startswith(f"{PATH}/")


class ModelList:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self._asked: Upstream | None = None
        self._key: str | None = None
        self._fetching: asyncio.Task[None] | None = None
        self._model = ""  # of the engine that gave the list
        self._list: dict[str, Any] | None = None

    @property
    def cards(self) -> dict[str, dict[str, Any]]:
        """The engine's description of each model that it has listed, by its name."""
        listed = self._list.get("data", ()) if self._list else ()
        return {card["id"]: card for card in listed if isinstance(card, dict) and isinstance(card.get("id"), str)}

    def fetch(self, upstream: Upstream, key: str | None) -> None:
        """Asks each generation once, since no client may have done so by the time that it is gone."""
        if upstream != self._asked:
            self._asked, self._key, self._fetching = upstream, key, asyncio.create_task(self._fetch(upstream, key))

    async def refresh(self) -> None:
        """Ask again, since a client may have loaded a LoRA. Callers share one question, and wait only briefly."""
        if self._asked is None or self._fetching is None:
            return
        if self._fetching.done():
            self._fetching = asyncio.create_task(self._fetch(self._asked, self._key))
        await asyncio.wait([self._fetching], timeout=REFRESH_S)

    def answer(self, request: web.BaseRequest, coming: Upstream | None) -> web.Response:
        """Answers for an engine that is away, unless another model is known to be `coming`."""
        if self._list is None or (coming is not None and coming.model != self._model):
            raise Refused("away", "the engine has not listed its models yet")
        if not (name := request.path.removeprefix(PATH).strip("/")):
            return web.json_response(self._list)
        for model in self._list.get("data", ()):
            if model.get("id") == name:
                return web.json_response(model)
        raise Refused("not_found", "the engine has no such model", HTTPStatus.NOT_FOUND)

    async def _fetch(self, upstream: Upstream, key: str | None) -> None:
        url, headers = f"http://{upstream.address}{PATH}", {"Authorization": f"Bearer {key}"} if key else {}
        with contextlib.suppress(aiohttp.ClientError, TimeoutError, ValueError):
            async with (
                asyncio.timeout(TIMEOUT_S),
                self._session.get(url, headers=headers, allow_redirects=False) as answer,
            ):
                if answer.status == HTTPStatus.OK:
                    self._list, self._model = await answer.json(), upstream.model
