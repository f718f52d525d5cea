"""Whether a launch keeps prefixes on disk, and the fingerprint that names its files. Pure."""

import dataclasses
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from tidegate.adapters.access import keys
from tidegate.controller.config.units import show_bytes
from tidegate.workers.engines.flags import has_any, without
from tidegate.workers.inspection import NodeFacts
from tidegate.workers.spec import VARIABLES_PART, DiskSpec, LaunchSpec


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
        doubts = node.origin.doubts if node.origin else ("the preflight has not found where the weights come from",)
        if why := node.disk.problem or next(iter(doubts), ""):
            return DiskUse(None, f"prefix_cache.disk is off for this launch: on {spec.node_address}, {why}")
    disk = dataclasses.replace(disk, fingerprint=_fingerprint(specs[0], facts))
    message = f"up to {show_bytes(disk.size_bytes)} of prefixes are kept in {disk.root}, as {disk.fingerprint}"
    if has_any("--enable-lora", specs[0].engine_args):
        message += "; requests for a LoRA do not use them"
    return DiskUse(disk, message)


def _fingerprint(spec: LaunchSpec, facts: Sequence[NodeFacts]) -> str:
    """Cover all that a block's bytes may depend on. A rank's blocks also depend on the other nodes' weights.

    The context counts because some models scale their positions by it.
    """
    nodes = [
        (node.disk.variables, sorted(part for part in node.origin.parts.items() if part[0] != VARIABLES_PART))
        for node in facts
        if node.origin
    ]
    engine = (spec.engine, facts[0].engine_version, spec.device, spec.container, spec.adapters)
    launch = (spec.model, spec.layout, spec.context_tokens, without(keys.FLAG, spec.engine_args))
    return hashlib.sha256(repr((engine, launch, nodes)).encode()).hexdigest()[:16]
