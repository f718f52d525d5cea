"""A worker's Ray actor. It passes calls on to the node's agent, and has no state, so it can be lost and replaced."""

import dataclasses
import os
import time
from typing import Any

import psutil

from tidegate.workers.agent import calls, detached
from tidegate.workers.node.memory import ray_kills_at_bytes
from tidegate.workers.spec import AgentHandle, LaunchError, LaunchSpec

FROZEN_S = 30
START_TIMEOUT_S = 60


class WorkerActor:
    """A plain class, which the controller wraps in a Ray actor with several threads."""

    def __init__(self, key: str, index: int, replica: int = 0) -> None:
        self._key = key
        self._worker = (replica, index)

    def ping(self) -> bool:
        return True

    def gpu_ids(self) -> tuple[str, ...]:
        return tuple(filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")))

    def call(self, method: str, *arguments: object) -> Any:
        """Call a method of this actor's `Worker`."""
        filled = [_with_rays_part(argument) if isinstance(argument, LaunchSpec) else argument for argument in arguments]
        return calls.call(self._key, self._worker, method, *filled)

    def call_node(self, method: str, *arguments: object) -> Any:
        """Call a method of the agent's `Node`."""
        return calls.call(self._key, None, method, *arguments)

    def ensure_agent(self, host: str) -> AgentHandle:
        """Start an agent if the node has none, or a frozen one. Call it only while no engine is to serve."""
        deadline = time.monotonic() + FROZEN_S + START_TIMEOUT_S
        has_started = False
        while time.monotonic() < deadline:
            try:
                handle: AgentHandle = calls.call(self._key, None, "identify", host, timeout_s=FROZEN_S)
                return handle
            except TimeoutError:
                for frozen in detached.running(lambda key: key == self._key):
                    frozen.kill()
            except calls.AgentGone:
                if not has_started:
                    detached.start(self._key)
                has_started = True
            time.sleep(0.02)
        raise LaunchError("the node's agent does not answer")


def _with_rays_part(spec: LaunchSpec) -> LaunchSpec:
    """Add what only a process of Ray's can know. GPUs that the spec names are the deployment's, and not the actor's."""
    from_ray = {name: value for name, value in os.environ.items() if name.endswith("_VISIBLE_DEVICES")}
    return dataclasses.replace(
        spec,
        visible_devices=spec.visible_devices or from_ray,
        ray_kills_at_bytes=ray_kills_at_bytes(psutil.virtual_memory().total),
    )
