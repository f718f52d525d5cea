"""Reach a deployment's agents where they have no actor: after Ray has started anew, or on a node that it has left."""

import contextlib
import time
from collections.abc import Iterable
from typing import Any

import ray
from ray.exceptions import RayError

from tidegate.controller.cluster import nodes
from tidegate.controller.cluster.calls import gather
from tidegate.workers.agent import beacon, calls
from tidegate.workers.spec import AgentHandle

DISMISS_EVERY_S = 10

ray.cloudpickle.register_pickle_by_value(calls)  # type: ignore[no-untyped-call]  # a node may have no Tidegate


def ask_every_node(key: str, timeout_s: float, method: str, *arguments: object) -> list[Any]:
    """Call a method of each `Node` that there is, and return the answers that have come."""
    node_ids = nodes.addresses_by_id()
    started = [nodes.start_on(node_id, calls.call_if_there, key, method, *arguments) for node_id in node_ids]
    outcomes = gather(dict(enumerate(started)), timeout_s)
    for index, call in enumerate(started):
        if index not in outcomes:
            ray.cancel(call, force=True)
    return [outcome for outcome in outcomes.values() if outcome is not None and not isinstance(outcome, RayError)]


def lives(agent: AgentHandle) -> bool:
    """Ask its beacon, which does not depend on Ray."""
    with contextlib.suppress(OSError):
        return beacon.read(agent.beacon) == agent.id
    return False


class Strays:
    """The agents on nodes that a replica has left. Each is told so as soon as Ray can reach it."""

    def __init__(self, key: str, replica: int = 0) -> None:
        self._key = key
        self._replica = replica
        self._calls: dict[AgentHandle, Any] = {}  # None while Ray cannot reach it
        self._due_at = 0.0

    @property
    def agents(self) -> tuple[AgentHandle, ...]:
        return tuple(self._calls.copy())  # any thread may save a checkpoint

    def update(self, left: Iterable[AgentHandle], in_use: Iterable[AgentHandle]) -> None:
        used_ids = {agent.id for agent in in_use}
        every_call = dict.fromkeys(left) | self._calls
        self._calls = {agent: call for agent, call in every_call.items() if agent.id not in used_ids}
        self._due_at = 0

    def dismiss(self, wait_s: float = 0) -> None:
        if not self._calls or time.monotonic() < self._due_at:
            return
        self._due_at = time.monotonic() + DISMISS_EVERY_S
        for agent, call in self._calls.items():
            if call is None and (node_id := nodes.id_at(agent.beacon.host)):
                release = ("release", self._replica, agent.id)
                self._calls[agent] = nodes.start_on(node_id, calls.call_if_there, self._key, *release)
        asked = [agent for agent, call in self._calls.items() if call is not None]
        outcomes = gather({index: self._calls[agent] for index, agent in enumerate(asked)}, wait_s)
        for index, outcome in outcomes.items():
            if isinstance(outcome, RayError):
                self._calls[asked[index]] = None
            else:
                del self._calls[asked[index]]
