"""Judge what the nodes have found out about themselves. Pure."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest

from tidegate.adapters.protocol.levers import Lever
from tidegate.controller.config.units import show_bytes
from tidegate.workers.inspection import NodeFacts
from tidegate.workers.spec import Image, LaunchSpec

SURELY_LOADED = 0.9  # of the files; an engine may skip a draft model or an encoder in them


def problems(
    specs: Sequence[LaunchSpec], facts: Sequence[NodeFacts], unreachable: Sequence[Mapping[str, str]], floor_bytes: int
) -> list[str]:
    """Return the problems of all nodes at once, so that an operator mends them in one go."""
    messages = []
    for spec, node, faults in zip(specs, facts, unreachable, strict=True):
        node_problems = [
            *node.problems,
            *_unlike(node, facts[0], spec),
            *_weights(node, spec),
            *_monitor(node, spec, floor_bytes),
            *(f"it cannot connect to {why}; the ranks need every port open between nodes" for why in faults.values()),
        ]
        messages += [f"node {spec.node_address}: {problem}" for problem in node_problems]
    return list(dict.fromkeys(messages))


def _unlike(node: NodeFacts, first: NodeFacts, spec: LaunchSpec) -> Iterator[str]:
    other = spec.node_addresses[0]
    if node.engine_version and first.engine_version and node.engine_version != first.engine_version:
        yield f"it has {spec.engine} {node.engine_version}, and {other} has {first.engine_version}"
    if node.image and first.image and spec.container and _differ(node.image, first.image):
        layers = zip_longest(node.image.layers, first.image.layers, fillvalue="absent")
        number, (here, there) = next((number, pair) for number, pair in enumerate(layers, 1) if pair[0] != pair[1])
        yield (
            f"container: {spec.container.image} is another image than on {other}: its layer {number} is {here[:19]} "
            f"here and {there[:19]} there. Pull it on both, or copy it with `save` and `load`"
        )
    ours = node.model_files or {}
    theirs = first.model_files or {}
    if differing := sorted(name for name in ours.keys() & theirs.keys() if ours[name] != theirs[name]):
        yield f"model: {differing[0]} has {ours[differing[0]]:,} bytes here and {theirs[differing[0]]:,} on {other}"


def _differ(image: Image, other: Image) -> bool:
    """One tag rightly has other layers for another architecture."""
    return image.architecture == other.architecture and image.layers != other.layers


def _weights(node: NodeFacts, spec: LaunchSpec) -> Iterator[str]:
    """Object only to weights that cannot possibly fit. The ranks watch the rest as they load."""
    # An adapter may leave some on the disk.
    if node.weights_bytes is None or Lever.CAP not in spec.levers or spec.adapters:
        return
    rank_bytes = node.weights_bytes // spec.layout.world_size
    host_bytes = rank_bytes * len(spec.ranks) * spec.node_addresses.count(spec.node_address)
    way_out = "raise parallel.tp, or add --load-format=auto to engine_args to try anyway"
    if (node.unified or spec.device == "cpu") and host_bytes * SURELY_LOADED > node.total_bytes:
        problem = (
            f"its ranks' weights take {show_bytes(host_bytes)}, and it has {show_bytes(node.total_bytes)} of memory"
        )
        yield f"{problem}; {way_out}"
    elif node.cma_bytes and host_bytes * SURELY_LOADED + spec.floor_bytes > node.total_bytes - node.cma_bytes:
        yield (
            f"its ranks' weights take {show_bytes(host_bytes)} beside a floor of {show_bytes(spec.floor_bytes)}, and "
            f"its kernel keeps {show_bytes(node.cma_bytes)} of its {show_bytes(node.total_bytes)} as CMA, which the "
            f"GPU cannot use; boot it with kho=off and no cma= on the kernel's command line, or {way_out}"
        )
    elif spec.limit_bytes is not None and rank_bytes * SURELY_LOADED > spec.limit_bytes:
        problem = f"a rank's weights take {show_bytes(rank_bytes)}, and memory.limit is {show_bytes(spec.limit_bytes)}"
        yield f"{problem}; {way_out}"


def _monitor(node: NodeFacts, spec: LaunchSpec, floor_bytes: int) -> Iterator[str]:
    """Ranks on unified memory fill the host up to the floor. Those on a CPU do so only up to a limit."""
    if node.ray_kills_at_bytes is None or not (node.unified or (spec.device == "cpu" and spec.limit_bytes)):
        return
    planned_bytes = node.total_bytes - floor_bytes
    if spec.limit_bytes is not None:
        ranks = len(spec.ranks) * spec.node_addresses.count(spec.node_address)
        planned_bytes = min(planned_bytes, node.total_bytes - node.available_bytes + ranks * spec.limit_bytes)
    if planned_bytes >= node.ray_kills_at_bytes:
        yield (
            f"the plan takes its memory to {planned_bytes / node.total_bytes:.0%}, and Ray's memory monitor kills "
            f"workers at {node.ray_kills_at_bytes / node.total_bytes:.0%}. Start Ray there with "
            f"RAY_memory_monitor_refresh_ms=0, or raise memory.floor above "
            f"{show_bytes(node.total_bytes - node.ray_kills_at_bytes)}"
        )
