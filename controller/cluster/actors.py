"""A deployment's placement group and the worker actors in it. Both are named and detached."""

import contextlib
import logging
import time
from collections.abc import Iterable
from typing import Any, cast

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tidegate.controller.cluster import nodes
from tidegate.controller.cluster.placement import Bundles
from tidegate.controller.errors import Lost
from tidegate.workers.agent.actor import WorkerActor

ACTOR_THREADS = 16
NAME_TIMEOUT_S = 10
ROOM_TIMEOUT_S = 2
REPLICA_INFIX = "/replica-"


class Actors:
    """They have no state, so any of them can be replaced while the engine serves."""

    def __init__(self, name: str, key: str, replica: int = 0) -> None:
        """Start with those that an earlier controller has left."""
        self._name = f"{name}{REPLICA_INFIX}{replica}" if replica else name
        self._replica = replica
        self._key = key
        self._placement = find_placement(self._name)
        self.bundles: Bundles = self._placement.bundle_specs if self._placement else []
        self.handles: dict[int, Any] = {}  # by worker; the same dict for good, since a `Group` shares it
        logging.getLogger("ray._private.function_manager").disabled = True  # it logs a class that it cannot load
        for index in range(len(self.bundles)):
            with contextlib.suppress(ValueError):
                self.handles[index] = ray.get_actor(self._actor_name(index))

    @property
    def is_placed(self) -> bool:
        return self._placement is not None

    def place(self, bundles: Bundles) -> None:
        """Replace the placement group. It has no actors yet."""
        self.remove()
        self._placement = ray.util.placement_group(bundles, "SPREAD", name=self._name, lifetime="detached")
        self.bundles = bundles
        for index in [index for index in self.handles if index >= len(bundles)]:
            del self.handles[index]

    def state(self) -> str:
        return str(self._table()["state"])

    def addresses(self) -> list[str | None]:
        """Return the address of each bundle's node, or None where it has no node."""
        node_ids = self._table()["bundles_to_node_id"]
        addresses = nodes.addresses_by_id()
        return [addresses.get(node_ids.get(index)) for index in range(len(self.bundles))]

    def start(self, indices: Iterable[int]) -> None:
        """Start new actors for those workers, in place of any that they have."""
        for index in indices:
            self.handles[index] = self._start(index)

    def remove(self) -> None:
        """End the actors and the placement group. The handles stay, and a call to one gives Ray's error."""
        for handle in list(self.handles.values()):
            ray.kill(handle)
        if self._placement is not None:
            ray.util.remove_placement_group(self._placement)
        self._placement = None

    def _start(self, index: int) -> Any:
        assert self._placement is not None
        bundle = self.bundles[index]
        deadline = time.monotonic() + NAME_TIMEOUT_S
        actor = cast(Any, ray.remote(WorkerActor)).options(
            name=self._actor_name(index),
            lifetime="detached",
            num_cpus=bundle.get("CPU", 0),
            num_gpus=bundle.get("GPU", 0),
            max_concurrency=ACTOR_THREADS,
            enable_task_events=False,  # or the head's Ray grows for hours, after the cache has been sized
            scheduling_strategy=PlacementGroupSchedulingStrategy(self._placement, index),
        )
        while True:
            try:
                return actor.remote(self._key, index, self._replica)
            except ValueError as error:  # the last one has not given the name up yet
                if time.monotonic() > deadline:
                    raise Lost(f"worker {index} did not start: {error}") from None
                with contextlib.suppress(ValueError):
                    ray.kill(ray.get_actor(self._actor_name(index)))
                time.sleep(0.1)

    def _table(self) -> dict[str, Any]:
        return cast(dict[str, Any], ray.util.placement_group_table(self._placement))

    def _actor_name(self, index: int) -> str:
        return f"{self._name}/worker-{index}"


def placed_replicas(name: str) -> set[int]:
    """Return the numbers of the deployment's further replicas that Ray has a placement group for."""
    groups = ray.util.placement_group_table().values()
    names = (group["name"].partition(REPLICA_INFIX) for group in groups if group["state"] != "REMOVED")
    return {int(number) for deployment, _, number in names if deployment == name and number.isdecimal()}


def has_room(bundles: Bundles) -> bool:
    """Tell whether Ray can place the bundles now."""
    trial = ray.util.placement_group(bundles, "SPREAD")
    try:
        return bool(trial.wait(ROOM_TIMEOUT_S))
    finally:
        ray.util.remove_placement_group(trial)


def find_placement(name: str) -> PlacementGroup | None:
    try:
        return cast(PlacementGroup, ray.util.get_placement_group(name))
    except ValueError:
        return None
