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
    """Of all nodes at once, so that an operator mends them in one go."""
    found = []
    for spec, own, faults in zip(specs, facts, unreachable, strict=True):
        said = [
            *own.problems,
            *_unlike(own, facts[0], spec),
            *_weights(own, spec),
            *_monitor(own, spec, floor_bytes),
            *(f"it cannot connect to {why}; the ranks need every port open between nodes" for why in faults.values()),
        ]
        found += [f"node {spec.node_address}: {problem}" for problem in said]
    return list(dict.fromkeys(found))


def _unlike(own: NodeFacts, first: NodeFacts, spec: LaunchSpec) -> Iterator[str]:
    other = spec.node_addresses[0]
    if own.engine_version and first.engine_version and own.engine_version != first.engine_version:
        yield f"it has {spec.engine} {own.engine_version}, and {other} has {first.engine_version}"
    if own.image and first.image and spec.container and _differ(own.image, first.image):
        layers = zip_longest(own.image.layers, first.image.layers, fillvalue="absent")
        number, here, there = next((at, *pair) for at, pair in enumerate(layers, 1) if pair[0] != pair[1])
        yield (
            f"container: {spec.container.image} is another image than on {other}: its layer {number} is {here[:19]} "
            f"here and {there[:19]} there. Pull it on both, or copy it with `save` and `load`"
        )
    ours, theirs = own.model_files or {}, first.model_files or {}
    if odd := sorted(name for name in ours.keys() & theirs.keys() if ours[name] != theirs[name]):
        yield f"model: {odd[0]} has {ours[odd[0]]:,} bytes here and {theirs[odd[0]]:,} on {other}"


def _differ(image: Image, other: Image) -> bool:
    """One tag rightly has other layers for another architecture."""
    return image.architecture == other.architecture and image.layers != other.layers


def _weights(own: NodeFacts, spec: LaunchSpec) -> Iterator[str]:
    """Only what cannot possibly fit. The ranks watch the rest as it loads."""
    # An adapter may leave some on the disk.
    if own.weights_bytes is None or Lever.CAP not in spec.levers or spec.adapters:
        return
    rank_bytes = own.weights_bytes // spec.layout.world_size
    host_bytes = rank_bytes * len(spec.ranks) * spec.node_addresses.count(spec.node_address)
    way_out = "raise parallel.tp, or add --load-format=auto to engine_args to try anyway"
    if (own.unified or spec.device == "cpu") and host_bytes * SURELY_LOADED > own.total_bytes:
        said = f"its ranks' weights take {show_bytes(host_bytes)}, and it has {show_bytes(own.total_bytes)} of memory"
        yield f"{said}; {way_out}"
    elif own.cma_bytes and host_bytes * SURELY_LOADED + spec.floor_bytes > own.total_bytes - own.cma_bytes:
        yield (
            f"its ranks' weights take {show_bytes(host_bytes)} beside a floor of {show_bytes(spec.floor_bytes)}, and "
            f"its kernel holds {show_bytes(own.cma_bytes)} of its {show_bytes(own.total_bytes)} as CMA, which the GPU "
            f"cannot use; boot it with kho=off and no cma= on the kernel's command line, or {way_out}"
        )
    elif spec.limit_bytes is not None and rank_bytes * SURELY_LOADED > spec.limit_bytes:
        said = f"a rank's weights take {show_bytes(rank_bytes)}, and memory.limit is {show_bytes(spec.limit_bytes)}"
        yield f"{said}; {way_out}"


def _monitor(own: NodeFacts, spec: LaunchSpec, floor_bytes: int) -> Iterator[str]:
    """Ranks on unified memory fill the host up to the floor. Those on a CPU do so only up to a limit."""
    if own.ray_kills_at_bytes is None or not (own.unified or (spec.device == "cpu" and spec.limit_bytes)):
        return
    planned_bytes = own.total_bytes - floor_bytes
    if spec.limit_bytes is not None:
        ranks = len(spec.ranks) * spec.node_addresses.count(spec.node_address)
        planned_bytes = min(planned_bytes, own.total_bytes - own.available_bytes + ranks * spec.limit_bytes)
    if planned_bytes >= own.ray_kills_at_bytes:
        yield (
            f"the plan takes its memory to {planned_bytes / own.total_bytes:.0%}, and Ray's memory monitor kills "
            f"workers at {own.ray_kills_at_bytes / own.total_bytes:.0%}. Start Ray there with "
            f"RAY_memory_monitor_refresh_ms=0, or raise memory.floor above "
            f"{show_bytes(own.total_bytes - own.ray_kills_at_bytes)}"
        )
