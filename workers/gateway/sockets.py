"""A WebSocket: held like any request until its engine has taken it, and ended with that generation."""

import asyncio
import contextlib
from http import HTTPStatus

import aiohttp
from aiohttp import WSCloseCode, WSMsgType, web

from tidegate.workers.gateway import forwarding
from tidegate.workers.gateway.directions import BROKEN, Upstream
from tidegate.workers.gateway.exchange import SETTLE_S, Shared
from tidegate.workers.gateway.refusals import Refused
from tidegate.workers.gateway.tickets import Cut, Ticket

Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


class SocketExchange:
    def __init__(self, request: web.BaseRequest, shared: Shared, key: str | None) -> None:
        """`key` is the client's, and has been checked."""
        routes = shared.routes
        self._request, self._shared, self._key = request, shared, key
        self._route = routes.choose(request.query.get("model")) if routes.by_model else routes.whole
        self._admission = self._route.admission
        self._limit_bytes = self._admission.directions.bounds.max_body_bytes
        self._ticket = Ticket(harmless=True)

    async def run(self) -> web.StreamResponse:
        with self._route.counting_request():
            while True:
                try:
                    upstream = self._admission.enter_at_once(self._ticket) or await self._wait()
                    async with await self._connect(upstream) as engine:
                        return await self._relay(engine)
                except Cut:
                    continue
                except aiohttp.WSServerHandshakeError as refusal:
                    return web.Response(status=refusal.status)
                finally:
                    self._admission.leave(self._ticket)

    async def _wait(self) -> Upstream:
        upstream = await self._admission.wait_for_turn(self._ticket)
        self._key = self._shared.keys.check(self._request)  # it may have been revoked meanwhile
        return upstream

    async def _connect(self, upstream: Upstream) -> aiohttp.ClientWebSocketResponse:
        """Raises `Cut` if the generation ends first."""
        passed = forwarding.headers_for_engine(self._request, self._shared.keys.for_engine(self._key, upstream))
        headers = [(name, value) for name, value in passed.items() if not name.lower().startswith("sec-websocket-")]
        offered = [name.strip() for value in passed.getall("Sec-WebSocket-Protocol", ()) for name in value.split(",")]
        url = forwarding.url_on(upstream, self._request)
        try:
            async with self._ticket.until_cut():
                return await self._shared.session.ws_connect(
                    url, headers=headers, protocols=offered, max_msg_size=self._limit_bytes
                )
        except aiohttp.WSServerHandshakeError:
            raise
        except aiohttp.ClientError:
            if await self._route.liveness.lives_on(upstream, SETTLE_S):
                raise Refused(BROKEN, "the engine has dropped the request", HTTPStatus.BAD_GATEWAY) from None
            raise Cut from None

    async def _relay(self, engine: aiohttp.ClientWebSocketResponse) -> web.StreamResponse:
        protocols = [engine.protocol] if engine.protocol else []
        client = web.WebSocketResponse(protocols=protocols, max_msg_size=self._limit_bytes)
        try:
            async with self._ticket.until_cut():
                await client.prepare(self._request)
                await asyncio.gather(_copy(client, engine), _copy(engine, client))
        except Cut:
            await client.close(code=WSCloseCode.SERVICE_RESTART)
        except ConnectionError:
            return web.Response()  # the client has hung up
        return client


async def _copy(source: Socket, sink: Socket) -> None:
    with contextlib.suppress(ConnectionError):
        async for message in source:
            if message.type == WSMsgType.TEXT:
                await sink.send_str(message.data)
            elif message.type == WSMsgType.BINARY:
                await sink.send_bytes(message.data)
    was_cut = source.close_code in (None, WSCloseCode.ABNORMAL_CLOSURE)
    await sink.close(code=WSCloseCode.SERVICE_RESTART if was_cut else source.close_code or WSCloseCode.OK)
