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

from tidegate.workers.gateway import control, forwarding, keys, passing
from tidegate.workers.gateway.admission import Admission
from tidegate.workers.gateway.connection import Connection
from tidegate.workers.gateway.cors import Cors
from tidegate.workers.gateway.directions import BROKEN, Directions, Gate, GatewayView
from tidegate.workers.gateway.exchange import Exchange, Shared
from tidegate.workers.gateway.keeper import Inherited
from tidegate.workers.gateway.listener import Listener
from tidegate.workers.gateway.liveness import Liveness
from tidegate.workers.gateway.model_list import ModelList
from tidegate.workers.gateway.refusals import Refused
from tidegate.workers.gateway.tally import Tally
from tidegate.workers.runtimes.reaper import is_alive
from tidegate.workers.spec import Address

BEAT_S = 0.1
ALONE_S, CLOSING_ALONE_S = 60, 5  # with no worker, it ends after these at the earliest
LAST_WORDS_S = 2
MAX_DIRECTIONS_BYTES = 16 << 20


class Gateway:
    def __init__(self, listen: Address, shared: Shared) -> None:
        self._listen, self._shared, self._admission = listen, shared, shared.admission
        self._directed = asyncio.Event()
        self._directed_at = time.monotonic()
        self._last_line = b""
        self._server = web.Server(self._handle, handler_cancellation=True)
        self._listener = Listener(self._server)

    async def run(self, inherited: Inherited, pulse: int) -> None:
        directed = socket.socket(fileno=inherited.control)
        await asyncio.start_unix_server(self._take_directions, sock=directed, limit=MAX_DIRECTIONS_BYTES)
        listening = socket.socket(fileno=inherited.listener)
        accepting = asyncio.create_task(self._accept(listening))
        while self._is_wanted() and not _has_ended(inherited.node_pid):
            with contextlib.suppress(OSError):  # it serves on without a keeper
                os.write(pulse, b".")
            await asyncio.sleep(BEAT_S)
        accepting.cancel()
        await asyncio.wait([accepting])
        listening.close()
        self._admission.follow(dataclasses.replace(self._admission.directions, gate=Gate.CLOSED))
        self._server.pre_shutdown()
        await self._server.shutdown(LAST_WORDS_S)

    async def _accept(self, listening: socket.socket) -> None:
        await self._directed.wait()  # until then it knows neither its keys nor whether it speaks TLS
        await self._listener.accept(listening)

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
            return await passing.connect_socket(request, self._shared, key)
        return await Exchange(request, self._shared, key).run()

    async def _take_directions(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, ValueError):
            if not control.is_ours(writer.get_extra_info("socket")):
                return
            line = await reader.readline()
            if line != self._last_line and self._admission.directions.gate != Gate.CLOSED:
                self._follow(control.decode(Directions, line))
                self._last_line = line
            self._directed_at = time.monotonic()
            writer.write(control.encode(self._view()))

    def _follow(self, directions: Directions) -> None:
        shared = self._shared
        if directions.listen != self._listen:  # another gateway is to take its place, or none
            self._admission.follow(dataclasses.replace(directions, gate=Gate.CLOSED))
            return
        directions = directions.completed_by(self._admission.directions)
        shared.keys.follow(directions)
        self._admission.follow(directions)
        try:
            self._listener.use(directions.certificate)
        except OSError as error:
            shared.tally.problem = f"it cannot load the certificate of gateway.tls: {error}"
        if upstream := self._admission.upstream:
            shared.models.fetch(upstream, shared.keys.for_engine(None))
        self._directed.set()

    def _view(self) -> GatewayView:
        counts = dataclasses.asdict(self._shared.tally)
        return GatewayView(
            os.getpid(), self._listen, running=len(self._admission.running), held=self._admission.held, **counts
        )


def _has_ended(pid: int) -> bool:
    """With no descriptor free to look with, every process seems to have ended, even this one."""
    return not is_alive(pid) and is_alive(os.getpid())


async def main(inherited: Inherited, pulse: int) -> None:
    admission = Admission(Directions("", Gate.HOLDING))
    async with forwarding.new_session(True) as session, forwarding.new_session(False) as fresh:
        shared = Shared(admission, Liveness(admission, fresh), session, Tally(), keys.Keys(), Cors(), ModelList(fresh))
        await Gateway(Address(inherited.host, inherited.port), shared).run(inherited, pulse)


if __name__ == "__main__":
    logging.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    asyncio.run(main(Inherited.from_words(sys.argv[2:]), int(sys.argv[1])))
