"""Requests that are never held, since they ask how the engine is now."""

import asyncio
from collections.abc import Sequence
from http import HTTPStatus

import aiohttp
from aiohttp import web

from tidegate.workers.gateway import forwarding
from tidegate.workers.gateway.admission import Admission
from tidegate.workers.gateway.directions import Upstream
from tidegate.workers.gateway.exchange import Shared
from tidegate.workers.gateway.refusals import Refused

HEALTH_PATHS = ("/health", "/health_generate", "/liveness", "/ping", "/ready")
ASKED_FOR_HEALTH = 2  # replicas; one may have died without the gateway knowing yet
ABORT_PATH = "/abort_request"
DRAINING_PATHS = ("/metrics", "/metrics/", ABORT_PATH)  # these go to an engine that admits nothing, too
MAX_BODY_BYTES = 1 << 20
BODY_TIMEOUT_S = 10


async def ask_now(request: web.BaseRequest, shared: Shared, key: str | None, is_allowed: bool) -> web.StreamResponse:
    """A request that is not allowed is passed on with no key of the gateway's, and its body is not read."""
    routes = shared.routes
    is_for_one = routes.by_model and request.query.get("model")
    route = routes.choose(request.query["model"], tells_names=is_allowed) if is_for_one else routes.whole
    admission = route.admission
    if admission.upstream is None and (preflight := shared.cors.repeat_preflight(request)) is not None:
        return preflight
    upstreams = _addressees(request, admission)
    would_boot = route.listed.is_idle if is_for_one else routes.has_idle_model
    if not upstreams and request.path in HEALTH_PATHS and would_boot:
        return web.Response(headers=shared.cors.headers_for(request))
    if not upstreams:
        raise _away()
    body = await _read_body(request) if is_allowed else b""
    keys = [shared.keys.for_engine(key, upstream) if is_allowed else None for upstream in upstreams]
    asking = [
        asyncio.create_task(_ask(request, body, shared, *addressee)) for addressee in zip(upstreams, keys, strict=True)
    ]
    answers = await _collect(asking, is_one_enough=request.path in HEALTH_PATHS)
    if not answers:
        raise _away()
    return min(answers, key=lambda answer: answer.status)


async def _collect(asking: Sequence[asyncio.Task[web.Response | None]], is_one_enough: bool) -> list[web.Response]:
    """Return the answers. If one good answer is enough, a replica that is frozen holds nothing up."""
    answers = []
    try:
        for coming in asyncio.as_completed(asking):
            if (answer := await coming) is not None:
                answers.append(answer)
                if is_one_enough and answer.status == HTTPStatus.OK:
                    break
    finally:
        for task in asking:
            task.cancel()
    return answers


def _addressees(request: web.BaseRequest, admission: Admission) -> Sequence[Upstream]:
    """An abort goes to every replica, and the deployment is healthy if any that serves is."""
    if request.path in HEALTH_PATHS:
        return [lane.upstream for lane in admission.lanes.values() if lane.is_open][:ASKED_FOR_HEALTH]
    upstreams = admission.directions.upstreams
    if request.path == ABORT_PATH:
        return upstreams
    return [admission.upstream] if admission.directions.models and admission.upstream else upstreams[:1]


async def _ask(
    request: web.BaseRequest, body: bytes, shared: Shared, upstream: Upstream, key: str | None
) -> web.Response | None:
    headers = forwarding.headers_for_engine(request, key)
    headers.popall("Content-Length", None)
    try:
        async with shared.session.request(
            request.method,
            forwarding.url_on(upstream, request),
            headers=headers,
            data=body or None,
            allow_redirects=False,
        ) as answer:
            shared.cors.learn(request, answer)
            kept = forwarding.end_to_end(answer.headers)
            return web.Response(status=answer.status, reason=answer.reason, headers=kept, body=await answer.read())
    except aiohttp.ClientError:
        return None


async def _read_body(request: web.BaseRequest) -> bytes:
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S):
            return await request.clone(client_max_size=MAX_BODY_BYTES).read()
    except TimeoutError:
        raise Refused("too_slow", "the request's body comes too slowly", HTTPStatus.REQUEST_TIMEOUT) from None


def _away() -> Refused:
    return Refused("away", "the engine is not serving")
