"""The way to each model, and the choice of one by the name in a request."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from http import HTTPStatus
from typing import Any

import aiohttp
from aiohttp import web

from tidegate.workers.gateway import model_list
from tidegate.workers.gateway.admission import Admission
from tidegate.workers.gateway.directions import Directions, Gate, Listed, ModelView, Upstream
from tidegate.workers.gateway.liveness import Liveness
from tidegate.workers.gateway.refusals import Refused

SHOWN_NAME_CHARS = 200


class Route:
    """Each model has its own line and its own record of deaths, so that none waits for another."""

    def __init__(self, session: aiohttp.ClientSession) -> None:
        self.listed = Listed("")
        self.admission = Admission(Directions(Gate.HOLDING))
        self.liveness = Liveness(self.admission, session)
        self.engines_list = model_list.ModelList(session)
        self.open_requests = self.requests_total = 0

    @contextlib.contextmanager
    def counting_request(self) -> Iterator[None]:
        """The controller tells by these counts whether the model is in use."""
        self.requests_total += 1
        self.open_requests += 1
        try:
            yield
        finally:
            self.open_requests -= 1

    def name_for_engine(self, name: str) -> str:
        listed = self.listed
        is_only_ours = name not in listed.engine_names and (name == listed.name or name in listed.aliases)
        return listed.engine_names[0] if is_only_ours else name

    def card(self, name: str) -> dict[str, Any]:
        plain = {"object": "model", "created": 0, "owned_by": "tidegate"}
        return self.engines_list.cards.get(self.name_for_engine(name), plain) | {"id": name}


class Routes:
    """`whole` has every replica. Without `models`, it is the only route."""

    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self.whole = Route(session)
        self.by_model: dict[str, Route] = {}

    @property
    def in_use(self) -> list[Route]:
        return [self.whole, *self.by_model.values()]

    @property
    def has_idle_model(self) -> bool:
        return self.whole.admission.directions.gate == Gate.HOLDING and any(r.listed.is_idle for r in self._listed())

    def follow(self, directions: Directions, key_for: Callable[[Upstream], str | None]) -> None:
        self.whole.admission.follow(directions)
        routes = {model.name: self.by_model.get(model.name) or Route(self._session) for model in directions.models}
        for model in directions.models:
            routes[model.name].listed = model
        for name, route in (self.by_model | routes).items():
            gone = Listed(name, is_removed=True)
            route.admission.follow(_part_for(route.listed if name in routes else gone, directions))
        self.by_model = routes
        for route in routes.values() or [self.whole]:
            if upstream := route.admission.upstream:
                route.engines_list.fetch(upstream, key_for(upstream))

    def close(self, directions: Directions) -> None:
        for route in self.in_use:
            route.admission.follow(directions)

    def choose(self, name: str | None, tells_names: bool = True) -> Route:
        """A request that names no model is for the only one, if there is only one."""
        routes = self._listed()
        if not name and len(routes) == 1:
            return routes[0]
        if not name:
            message = f"the request names no model; set `model` to one of {self._known()}"
            raise Refused("model_required", message, HTTPStatus.BAD_REQUEST)
        if route := self._route_for(name):
            return route
        message = f"there is no model {name[:SHOWN_NAME_CHARS]!r}" + (
            f"; known: {self._known()}" if tells_names else ""
        )
        raise Refused("model_not_found", message, HTTPStatus.NOT_FOUND)

    async def refresh_names(self, wanted: str | None = None) -> None:
        """Ask the engines that serve for their names again, unless the wanted one is known."""
        if wanted is None or self._route_for(wanted) is None:
            serving = [route for route in self._listed() if route.admission.upstream]
            await asyncio.gather(*(route.engines_list.refresh() for route in serving))

    def answer_list(self, request: web.BaseRequest) -> web.Response:
        """This starts no model."""
        if name := request.path.removeprefix(model_list.PATH).strip("/"):
            return web.json_response(self.choose(name).card(name))
        return web.json_response({"object": "list", "data": [route.card(name) for name, route in self._names()]})

    def views(self) -> tuple[ModelView, ...]:
        return tuple(
            ModelView(name, route.open_requests, route.admission.held, route.requests_total)
            for name, route in self.by_model.items()
        )

    def _route_for(self, name: str) -> Route | None:
        if (route := self.by_model.get(name)) and not route.listed.is_removed:
            return route
        return next((route for known, route in self._names() if known == name), None)

    def _listed(self) -> list[Route]:
        return [route for route in self.by_model.values() if not route.listed.is_removed]

    def _names(self) -> Iterator[tuple[str, Route]]:
        """The config's names come first. One that several engines serve stands for none, so it never changes hands."""
        routes = self._listed()
        stated = {name: route for route in routes for name in (route.listed.name, *route.listed.aliases)}
        yield from stated.items()
        servers: dict[str, list[Route]] = {}
        for route in routes:
            for name in dict.fromkeys((*route.listed.engine_names, *route.engines_list.cards)):
                servers.setdefault(name, []).append(route)
        for name, (route, *others) in servers.items():
            if name not in stated and not others:
                yield name, route

    def _known(self) -> str:
        return ", ".join(name for name, _ in self._names())


def _part_for(model: Listed, directions: Directions) -> Directions:
    """Return the directions as they would be if there were only that model."""
    replicas = set(model.replicas)
    upstreams = tuple(upstream for upstream in directions.upstreams if upstream.replica in replicas)
    gate, failure = directions.gate, directions.failure
    if gate == Gate.OPEN and all(upstream.replica in directions.away for upstream in upstreams):
        gate = Gate.HOLDING
    if gate == Gate.HOLDING:
        failure = f"{model.name} is no longer served" if model.is_removed else model.failure
    return dataclasses.replace(
        directions,
        gate=gate,
        failure=failure,
        upstreams=upstreams,
        deaths=tuple(death for death in directions.deaths if death.replica in replicas),
        away=tuple(replica for replica in directions.away if replica in replicas),
        loads=tuple(load for load in directions.loads if load.replica in replicas),
        models=(),
    )
