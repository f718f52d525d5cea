"""The gateway's process. It writes no log and no file, so that a prompt reaches neither."""

import asyncio
import contextlib
import dataclasses
import logging
import os
import resource
import socket
import sys
import time
import traceback
from http import HTTPStatus
from pathlib import Path
from typing import cast

from aiohttp import web

from tidegate.workers.gateway import control, forwarding, passing
from tidegate.workers.gateway.admission import Admission
from tidegate.workers.gateway.connection import Connection
from tidegate.workers.gateway.directions import BROKEN, Directions, Gate, GatewayView
from tidegate.workers.gateway.exchange import Exchange, Shared
from tidegate.workers.gateway.keeper import Inherited
from tidegate.workers.gateway.liveness import Liveness
from tidegate.workers.gateway.refusals import Refused
from tidegate.workers.gateway.tally import Tally
from tidegate.workers.runtimes.reaper import is_alive
from tidegate.workers.spec import Address

BEAT_S = 0.1
FIRST_DIRECTIONS_S = 1
ALONE_S, CLOSING_ALONE_S = 60, 5  # with no worker, it ends after these at the earliest
LAST_WORDS_S = 2
BACKLOG = 4096


class Gateway:
    def __init__(self, listen: Address, shared: Shared) -> None:
        self._listen, self._shared, self._admission = listen, shared, shared.admission
        self._directed = asyncio.Event()
        self._directed_at = time.monotonic()

    async def run(self, inherited: Inherited, pulse: int) -> None:
        loop, server = asyncio.get_running_loop(), web.Server(self._handle, handler_cancellation=True)
        await asyncio.start_unix_server(self._take_directions, sock=socket.socket(fileno=inherited.control))
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._directed.wait(), FIRST_DIRECTIONS_S)
        listener = socket.socket(fileno=inherited.listener)
        accepting = await loop.create_server(lambda: Connection(server), sock=listener, backlog=BACKLOG)
        while self._is_wanted() and is_alive(inherited.node_pid):
            with contextlib.suppress(OSError):  # it serves on without a keeper
                os.write(pulse, b".")
            await asyncio.sleep(BEAT_S)
        accepting.close()
        self._admission.follow(dataclasses.replace(self._admission.directions, gate=Gate.CLOSED))
        server.pre_shutdown()
        await server.shutdown(LAST_WORDS_S)

    def _is_wanted(self) -> bool:
        """Its worker may be frozen, or about to be replaced."""
        directions, alone_s = self._admission.directions, time.monotonic() - self._directed_at
        if directions.gate == Gate.CLOSING:
            return alone_s < CLOSING_ALONE_S or bool(self._admission.running)
        is_of_use = bool(self._admission.upstream) or alone_s < max(ALONE_S, directions.bounds.hold_s)
        return is_of_use and directions.gate != Gate.CLOSED

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        connection = cast(Connection, request.protocol)
        connection.set_busy(True)
        try:
            response = await self._route(request)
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
            return Refused("malformed", "the request names no path", HTTPStatus.BAD_REQUEST).as_response()
        if request.path in (*passing.HEALTH_PATHS, *passing.DRAINING_PATHS):
            return await passing.ask_now(request, self._shared)
        if request.headers.get("Upgrade", "").lower() == "websocket":
            return await passing.connect_socket(request, self._shared)
        return await Exchange(request, self._shared).run()

    async def _take_directions(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, ValueError):
            if not control.is_ours(writer.get_extra_info("socket")):
                return
            directions = control.decode(Directions, await reader.readline())
            if directions.listen != self._listen:  # another gateway is to take its place, or none
                directions = dataclasses.replace(directions, gate=Gate.CLOSED)
            if self._admission.directions.gate != Gate.CLOSED:
                self._admission.follow(directions)
            self._directed_at = time.monotonic()
            self._directed.set()
            writer.write(control.encode(self._view()))

    def _view(self) -> GatewayView:
        counts = dataclasses.asdict(self._shared.tally)
        return GatewayView(
            os.getpid(), self._listen, running=len(self._admission.running), held=self._admission.held, **counts
        )


async def main(inherited: Inherited, pulse: int) -> None:
    admission = Admission(Directions("", Gate.HOLDING))
    async with forwarding.new_session(True) as session, forwarding.new_session(False) as fresh:
        shared = Shared(admission, Liveness(admission, fresh), session, Tally())
        await Gateway(Address(inherited.host, inherited.port), shared).run(inherited, pulse)


if __name__ == "__main__":
    logging.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    asyncio.run(main(Inherited.from_words(sys.argv[2:]), int(sys.argv[1])))
