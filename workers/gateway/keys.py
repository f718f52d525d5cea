"""Which requests may pass, and the key under which they reach the engine."""

import dataclasses
from http import HTTPStatus

from aiohttp import web

from tidegate.adapters.access.guard import OPEN_PATHS
from tidegate.workers.gateway.directions import Directions, EngineKeys, Upstream, digest_of
from tidegate.workers.gateway.refusals import Refused

NO_KEY, UNNAMED_KEY = "(none)", "(unnamed)"


def is_public(request: web.BaseRequest) -> bool:
    """These compute nothing, so they are passed on with no key and no body."""
    return request.method == "OPTIONS" or request.path in OPEN_PATHS


class Keys:
    def __init__(self) -> None:
        self._engine: EngineKeys | None = None
        self._named: tuple[str, ...] | None = None
        self._accepted: frozenset[str] = frozenset()
        self._is_open = False
        self._names: dict[str, str] = {}  # by digest

    def follow(self, directions: Directions) -> None:
        engine = directions.engine_keys
        if engine and directions.is_deputy:
            engine = dataclasses.replace(engine, gateway_key=None)
        self._engine = engine
        engine_keys = (*engine.api_keys, *engine.admin_keys) if engine else ()
        # An apply drops the named keys before its launch tells whether a key of the engine takes their place.
        had_only_named_keys = engine is not None and engine.gateway_key is not None and not engine.api_keys
        if directions.key_digests is not None or not had_only_named_keys:
            self._named = directions.key_digests
        self._names |= directions.key_names  # a new controller may not be able to read them
        self._accepted = frozenset((*(self._named or ()), *map(digest_of, engine_keys)))
        self._is_open = engine is not None and not (engine.api_keys or engine.gateway_key) and self._named is None

    def check(self, request: web.BaseRequest) -> str | None:
        """Returns the request's valid key, or None if none is needed. Raises `Refused` if it may not pass."""
        if self._is_open:
            return None
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        bearer = token.strip() if scheme.lower() == "bearer" else ""
        for key in (bearer, request.headers.get("X-Api-Key", "")):
            if key and digest_of(key) in self._accepted:
                return key
        if self._engine is None:
            raise Refused("away", "the engine has not been launched yet, so its keys are not known")
        message = "the API key is wrong or missing; send it as `Authorization: Bearer KEY`"
        raise Refused("unauthorized", message, HTTPStatus.UNAUTHORIZED)

    def name_of(self, key: str | None) -> str:
        return NO_KEY if key is None else self._names.get(digest_of(key), UNNAMED_KEY)

    def for_engine(self, client_key: str | None, upstream: Upstream) -> str | None:
        """Returns the key to send for a request that has passed. With None, the client's headers stay as they are."""
        if self._engine is None or self._is_open:
            return upstream.key
        if client_key in self._engine.admin_keys:
            return client_key
        return upstream.key if upstream.replica else self._engine.gateway_key
