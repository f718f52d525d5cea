"""Whether a launch keeps prefixes on disk, and the fingerprint that names its files. Pure."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from tidegate.controller.cluster import prefix_fingerprint
from tidegate.controller.config.units import show_bytes
from tidegate.workers.engines.flags import has_any
from tidegate.workers.inspection import NodeFacts
from tidegate.workers.spec import DiskSpec, LaunchSpec


@dataclass(frozen=True)
class DiskUse:
    disk: DiskSpec | None
    message: str  # for the events; nothing if the config has no disk


def decide(specs: Sequence[LaunchSpec], facts: Sequence[NodeFacts]) -> DiskUse:
    """All nodes use their disks, or none does. A drive that has failed must not keep the engine from starting."""
    disk = specs[0].disk
    if disk is None:
        return DiskUse(None, "")
    for spec, node in zip(specs, facts, strict=True):
        if why := node.disk_problem or prefix_fingerprint.doubt(node):
            return DiskUse(None, f"prefix_cache.disk is off for this launch: on {spec.node_address}, {why}")
    disk = dataclasses.replace(disk, fingerprint=prefix_fingerprint.fingerprint(specs[0], facts))
    message = f"up to {show_bytes(disk.size_bytes)} of prefixes are kept in {disk.root}, as {disk.fingerprint}"
    if has_any("--enable-lora", specs[0].engine_args):
        message += "; requests for a LoRA do not use them"
    return DiskUse(disk, message)
