"""Tell an error of one request from the end of its engine."""

import asyncio
import enum
import time
from http import HTTPStatus

import aiohttp

from tidegate.workers.gateway import forwarding
from tidegate.workers.gateway.admission import Admission
from tidegate.workers.gateway.directions import Gate, Upstream
from tidegate.workers.gateway.lanes import Lane

PROBE_TIMEOUT_S = 2
PROBE_EVERY_S = 0.25
DOUBT_S = 20  # an engine that is unwell for longer, and is not restarted, may be only paused


class _Health(enum.Enum):
    WELL = enum.auto()
    UNWELL = enum.auto()
    GONE = enum.auto()


class Liveness:
    def __init__(self, admission: Admission, session: aiohttp.ClientSession) -> None:
        """`session` must keep no connections, since one that the engine has closed says nothing of its health."""
        self._admission, self._session = admission, session
        self._probes: dict[Upstream, asyncio.Task[_Health]] = {}  # those that run
        self._watches: set[asyncio.Task[None]] = set()

    async def lives_on(self, upstream: Upstream, after_s: float = 0) -> bool:
        """`after_s` gives a dying engine the time to show it."""
        started = time.monotonic()
        while self._is_current(upstream):
            health, waited_s = await asyncio.shield(self._probe(upstream)), time.monotonic() - started
            if health is _Health.GONE:
                self._hold_until_reachable(upstream)
                return False
            if waited_s >= (after_s if health is _Health.WELL else DOUBT_S):
                return True
            await asyncio.sleep(PROBE_EVERY_S)
        return False

    def _probe(self, upstream: Upstream) -> asyncio.Task[_Health]:
        """All requests that doubt one engine at the same time share a probe."""
        if upstream not in self._probes:
            self._probes[upstream] = asyncio.create_task(self._ask(upstream))
            self._probes[upstream].add_done_callback(lambda _: self._probes.pop(upstream))
        return self._probes[upstream]

    def _is_current(self, upstream: Upstream) -> bool:
        """An engine that drains still is."""
        directions = self._admission.directions
        has_died = any(death.launch == upstream.launch for death in directions.deaths)
        return self._admission.lane_of(upstream) is not None and not has_died and directions.gate != Gate.CLOSED

    def _hold_until_reachable(self, upstream: Upstream) -> None:
        async def watch(lane: Lane) -> None:
            while self._admission.lane_of(upstream) is lane:
                await asyncio.sleep(PROBE_EVERY_S)
                if await self._ask(upstream) is _Health.WELL:
                    self._admission.set_reachable(lane, True)
                    return

        lane = self._admission.lane_of(upstream)
        if lane is not None and lane.is_open:
            self._admission.set_reachable(lane, False)
            self._watches.add(watching := asyncio.create_task(watch(lane)))
            watching.add_done_callback(self._watches.discard)

    async def _ask(self, upstream: Upstream) -> _Health:
        url = f"http://{upstream.address}{upstream.health_path}"
        try:
            async with asyncio.timeout(PROBE_TIMEOUT_S), self._session.get(url, allow_redirects=False) as answer:
                return _Health.WELL if answer.status < HTTPStatus.INTERNAL_SERVER_ERROR else _Health.UNWELL
        except TimeoutError:
            return _Health.UNWELL
        except aiohttp.ClientError as error:
            return _Health.UNWELL if forwarding.is_shortage(error) else _Health.GONE
