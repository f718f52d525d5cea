"""The cluster's nodes, and work that runs on one of them with no actor in between."""

from collections.abc import Callable
from typing import Any, cast

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tidegate.controller.cluster.placement import Node


def cluster_nodes() -> list[Node]:
    return [Node(node["NodeManagerAddress"], node["NodeManagerHostname"], node["Resources"]) for node in _alive()]


def addresses_by_id() -> dict[str, str]:
    """Return those of the nodes that Ray takes for alive."""
    return {node["NodeID"]: node["NodeManagerAddress"] for node in _alive()}


def id_at(address: str) -> str | None:
    return next((node_id for node_id, at in addresses_by_id().items() if at == address), None)


def start_on(node_id: str, work: Callable[..., object], *arguments: object) -> Any:
    """Return the call. It gets a process of its own, which does not stay."""
    there = NodeAffinitySchedulingStrategy(node_id, soft=False)
    task = cast(Any, ray.remote)(max_calls=1)(work)
    return task.options(num_cpus=0, max_retries=0, scheduling_strategy=there).remote(*arguments)


def _alive() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
