"""Name all that the bytes of a cached block may depend on, for the disk and the kept cache. Pure."""

import hashlib
from collections.abc import Sequence

from tidegate.workers.engines import ENGINES
from tidegate.workers.inspection import NodeFacts
from tidegate.workers.spec import VARIABLES_PART, LaunchSpec


def doubt(node: NodeFacts) -> str:
    """Say why this node's part of the fingerprint cannot be known, or nothing."""
    if node.origin is None:
        return "the preflight has not found where the weights come from"
    return next(iter(node.origin.doubts), "")


def fingerprint(spec: LaunchSpec, facts: Sequence[NodeFacts]) -> str:
    """A rank's blocks also depend on the other nodes' weights. Some models scale their positions by the context."""
    nodes = [
        (node.variables, sorted(part for part in node.origin.parts.items() if part[0] != VARIABLES_PART))
        for node in facts
        if node.origin
    ]
    engine = (spec.engine, facts[0].engine_version, spec.device, spec.container, spec.adapters)
    launch = (spec.model, spec.layout, spec.context_tokens, ENGINES[spec.engine].rank_args(spec.engine_args))
    return hashlib.sha256(repr((engine, launch, nodes)).encode()).hexdigest()[:16]
