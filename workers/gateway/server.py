"""The gateway's process. It logs no message of its own or of a library, since one could quote a prompt."""

import asyncio
import contextlib
import dataclasses
import functools
import logging
import os
import resource
import socket
import sys
import traceback
from http import HTTPStatus
from pathlib import Path
from typing import cast

from aiohttp import web

from tidegate.workers.gateway import control, forwarding, keys, passing
from tidegate.workers.gateway.connection import Connection
from tidegate.workers.gateway.cors import Cors
from tidegate.workers.gateway.directions import BROKEN, Directions, Gate, GatewayView, ReplicaView
from tidegate.workers.gateway.exchange import Exchange, Shared
from tidegate.workers.gateway.listener import Listener
from tidegate.workers.gateway.refusals import Refused
from tidegate.workers.gateway.routes import Routes
from tidegate.workers.gateway.sockets import SocketExchange
from tidegate.workers.gateway.tally import Tally
from tidegate.workers.spec import Address

LAST_WORDS_S = 2
MAX_DIRECTIONS_BYTES = 16 << 20


class Gateway:
    def __init__(self, listen: Address, shared: Shared) -> None:
        self._listen, self._shared, self._admission = listen, shared, shared.routes.whole.admission
        self._directed = asyncio.Event()
        self._server = web.Server(self._handle, handler_cancellation=True)
        self._listener = Listener(self._server)

    async def run(self, listening: socket.socket, to_agent: socket.socket) -> None:
        accepting = asyncio.create_task(self._accept(listening))
        await self._take_directions(to_agent)
        accepting.cancel()
        await asyncio.wait([accepting])
        listening.close()
        self._shared.routes.close(dataclasses.replace(self._admission.directions, gate=Gate.CLOSED))
        self._server.pre_shutdown()
        await self._server.shutdown(LAST_WORDS_S)

    async def _accept(self, listening: socket.socket) -> None:
        await self._directed.wait()  # until then it knows neither its keys nor whether it speaks TLS
        await self._listener.accept(listening)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        connection = cast(Connection, request.protocol)
        connection.set_busy(True)
        try:
            response = await self._route(request)
        except Refused as refusal:
            response = refusal.as_response(self._shared.cors.headers_for(request))
        except web.HTTPException:
            raise
        except Exception as error:  # its message may quote a request
            place = traceback.extract_tb(error.__traceback__)[-1]
            self._shared.tally.problem = f"{type(error).__name__} at {Path(place.filename).name}:{place.lineno}"
            self._shared.tally.failed_total[BROKEN] += 1
            raise
        finally:
            connection.set_busy(False)
        if not (request.content.at_eof() or isinstance(response, web.WebSocketResponse)):
            response.force_close()
        return response

    async def _route(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.method == "CONNECT" or not request.rel_url.raw_path.startswith("/"):
            raise Refused("malformed", "the request names no path", HTTPStatus.BAD_REQUEST)
        try:
            key = self._shared.keys.check(request)
        except Refused:
            if not keys.is_public(request):
                raise
            return await passing.ask_now(request, self._shared, None, is_allowed=False)
        if request.path in (*passing.HEALTH_PATHS, *passing.DRAINING_PATHS):
            return await passing.ask_now(request, self._shared, key, is_allowed=True)
        if request.headers.get("Upgrade", "").lower() == "websocket":
            return await SocketExchange(request, self._shared, key).run()
        return await Exchange(request, self._shared, key).run()

    async def _take_directions(self, to_agent: socket.socket) -> None:
        """Answer each line with a view, until the gateway is to end."""
        reader, writer = await asyncio.open_unix_connection(sock=to_agent, limit=MAX_DIRECTIONS_BYTES)
        last_line = b""
        with contextlib.closing(writer):
            while self._admission.directions.gate != Gate.CLOSED and (line := await reader.readline()):
                if line != last_line:
                    self._follow(control.decode(Directions, line))
                    last_line = line
                writer.write(control.encode(self._view()))

    def _follow(self, directions: Directions) -> None:
        shared = self._shared
        if directions.gate == Gate.CLOSED:
            shared.routes.close(directions)
            return
        directions = directions.completed_by(self._admission.directions)
        shared.keys.follow(directions)
        shared.traffic.log.use(directions.request_log)
        shared.routes.follow(directions, functools.partial(shared.keys.for_engine, None))
        try:
            self._listener.use(directions.certificate)
        except OSError as error:
            shared.tally.problem = f"it cannot load the certificate of gateway.tls: {error}"
        self._directed.set()

    def _view(self) -> GatewayView:
        traffic, now = self._shared.traffic, asyncio.get_running_loop().time()
        counts = dataclasses.asdict(traffic.tally)
        counts.update(latencies=traffic.latencies(now), keys=traffic.keys(now))
        routes = self._shared.routes
        lanes = {replica: lane for route in routes.in_use for replica, lane in route.admission.lanes.items()}
        replicas = tuple(
            ReplicaView(replica, len(lane.running), lane.requests_total) for replica, lane in lanes.items()
        )
        held = sum(route.admission.held for route in routes.in_use)
        running = sum(replica.running for replica in replicas)
        return GatewayView(
            os.getpid(), self._listen, running=running, held=held, replicas=replicas, models=routes.views(), **counts
        )


async def main(listener: str, link: str, host: str, port: str) -> None:
    async with forwarding.new_session(True) as session, forwarding.new_session(False) as fresh:
        shared = Shared(Routes(fresh), session, Tally(), keys.Keys(), Cors())
        gateway = Gateway(Address(host, int(port)), shared)
        await gateway.run(socket.socket(fileno=int(listener)), socket.socket(fileno=int(link)))


if __name__ == "__main__":
    logging.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    asyncio.run(main(*sys.argv[1:]))
