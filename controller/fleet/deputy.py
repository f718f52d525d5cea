"""A gateway on another replica's first node, for as long as the first replica's node is lost."""

import dataclasses
import time
from collections.abc import Sequence

from tidegate.controller.fleet.member import Member
from tidegate.workers.gateway.directions import Directions, Gate, GatewayView

NO_GATEWAY = Directions(Gate.HOLDING)


class Deputy:
    """It has the same `listen`. Clients find it by a name, a floating address or a proxy that covers its node."""

    def __init__(self, first: Member) -> None:
        self._first = first
        self._host: Member | None = None
        self._cleared: set[int] = set()  # the replicas known to have no gateway, not even from the last controller
        self._relieved_at: float | None = None

    def stand_in(self, members: Sequence[Member], wanted: Directions) -> GatewayView | None:
        """Call this while the first worker is silent. Return None if no gateway stands in, or that is silent too."""
        if wanted.listen is None or self._first.parts.board.snapshot.history.serving:
            return None
        self._relieved_at = None
        if self._host is not None and self._host in members:
            view = self._direct(wanted)
            if view is not None or _serves(self._host):
                return view
        self._host = next(filter(self._can_host, members), None)
        if self._host is None:
            return None
        self._cleared.discard(self._host.number)
        message = f"replica 0's first node does not answer, so the gateway runs on {_node_of(self._host)} meanwhile"
        self._first.parts.board.events.add("warning", message)
        return self._direct(wanted)

    def relieve(self, members: Sequence[Member], wanted: Directions) -> None:
        """Call this while the first worker answers. The deputy gets a drain's time to finish its requests."""
        if self._host is not None:
            self._relieved_at = self._relieved_at or time.monotonic()
            view = self._direct(dataclasses.replace(wanted, gate=Gate.CLOSING)) if self._host in members else None
            has_time = time.monotonic() < self._relieved_at + self._first.setups.current.identity.drain_s
            if view and view.running and has_time:
                return
            self._clear(self._host)
            self._host = None
            self._first.parts.board.events.add("replicas", f"the gateway is back, on {_node_of(self._first)}")
        for member in members:
            if member is not self._first and member.number not in self._cleared and _serves(member):
                self._clear(member)

    def _clear(self, member: Member) -> None:
        if member.reservation.direct_gateway(NO_GATEWAY) is not None:
            self._cleared.add(member.number)

    def _can_host(self, member: Member) -> bool:
        return _serves(member) and _node_of(member) != _node_of(self._first)

    def _direct(self, wanted: Directions) -> GatewayView | None:
        """The first replica listens on its own node's loopback, where a deputy cannot reach it."""
        assert self._host is not None
        upstreams = tuple(upstream for upstream in wanted.upstreams if upstream.replica)
        loads = tuple(load for load in wanted.loads if load.replica)
        directions = dataclasses.replace(wanted, upstreams=upstreams, loads=loads, is_deputy=True)
        return self._host.reservation.direct_gateway(directions)


def _serves(member: Member) -> bool:
    return member.parts.board.snapshot.history.serving


def _node_of(member: Member) -> str | None:
    return next((agent.beacon.host for agent in member.reservation.placed.agents), None)
