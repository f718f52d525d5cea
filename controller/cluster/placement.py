"""What a deployment asks of a Ray cluster, and whether the cluster has it. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass

from tidegate.controller.errors import Refusal
from tidegate.workers.spec import Layout

Bundles = list[dict[str, float]]


@dataclass(frozen=True)
class Node:
    address: str
    hostname: str
    resources: dict[str, float]


def choose_device(nodes: Sequence[Node]) -> str:
    return "cuda" if any(node.resources.get("GPU") for node in nodes) else "cpu"


def require_room(nodes: Sequence[Node], layout: Layout, device: str, replicas: int) -> None:
    """Refuse more replicas than the whole cluster holds. `bundles` refuses a layout that does not fit even once."""
    resource, amount = _of_a_worker(layout, device)
    most = sum(int(node.resources.get(resource, 0) // amount) for node in nodes) // layout.nodes
    if 0 < most < replicas:
        raise Refusal(
            f"replicas: each of {replicas} needs {amount * layout.nodes} of the cluster's {resource}s, "
            f"and it has room for {most}"
        )


def bundles(nodes: Sequence[Node], layout: Layout, device: str, wanted: Sequence[str | None]) -> Bundles:
    """Return a bundle for each worker. `wanted` has a node's address or name for each that must run on it."""
    resource, amount = _of_a_worker(layout, device)
    free_slots = {node.address: 0 for node in nodes}
    for node in nodes:
        free_slots[node.address] += int(node.resources.get(resource, 0) // amount)
    there = ", ".join(f"{node.address} has {node.resources.get(resource, 0):g}" for node in nodes)
    if sum(free_slots.values()) < layout.nodes:
        total = sum(node.resources.get(resource, 0) for node in nodes)
        raise Refusal(
            f"parallel: this needs {amount * layout.nodes} {resource}s, {amount} for each of {layout.nodes} workers, "
            f"and the cluster has {total:g} ({there})"
        )
    result = []
    for index, name in enumerate(wanted):
        bundle = {resource: float(amount)}
        if name is not None:
            address = next((node.address for node in nodes if name in (node.address, node.hostname)), None)
            if address is None:
                raise Refusal(
                    f"placement[{index}]: {name} is not in the cluster, whose nodes are {', '.join(free_slots)}"
                )
            free_slots[address] -= 1
            if free_slots[address] < 0:
                raise Refusal(
                    f"placement[{index}]: {name} has no room for a worker with {amount} {resource}s ({there})"
                )
            bundle = _on_node(bundle, address)
        result.append(bundle)
    return result


def whole_nodes(nodes: Sequence[Node], device: str) -> Bundles:
    """Return a bundle for each node that has such devices, with all of them."""
    resource, _ = _of_a_worker(Layout(), device)
    useful = [node for node in nodes if node.resources.get(resource)]
    if not useful:
        raise Refusal(f"device: the cluster has no {resource}s")
    return [_on_node({resource: node.resources[resource]}, node.address) for node in useful]


def address_of(nodes: Sequence[Node], name: str) -> str:
    return next((node.address for node in nodes if name in (node.address, node.hostname)), name)


def on_nodes(free: Bundles, addresses: Sequence[str]) -> Bundles:
    """Tie each bundle to its worker's node, unless it names one. With another count of nodes, none is tied."""
    if len(free) != len(addresses):
        return free
    return [_on_node(bundle, address) for bundle, address in zip(free, addresses, strict=True)]


def _of_a_worker(layout: Layout, device: str) -> tuple[str, int]:
    return ("GPU", layout.ranks_per_node) if device == "cuda" else ("CPU", 1)


def _on_node(bundle: dict[str, float], address: str) -> dict[str, float]:
    names_a_node = any(resource.startswith("node:") for resource in bundle)
    return bundle if names_a_node else bundle | {f"node:{address}": 0.001}
