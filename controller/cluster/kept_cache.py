"""Whether a launch keeps its KV cache for the next, and whether it adopts the last one's. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass

from tidegate.adapters.protocol.keeping import Keep
from tidegate.adapters.protocol.levers import Lever
from tidegate.controller.cluster import prefix_fingerprint
from tidegate.controller.state.checkpoint import History
from tidegate.workers.inspection import NodeFacts
from tidegate.workers.spec import LaunchSpec


@dataclass(frozen=True)
class Decision:
    keep: Keep
    message: str = ""  # for the events, if a restart starts cold


def decide(wanted: bool, specs: Sequence[LaunchSpec], facts: Sequence[NodeFacts], history: History) -> Decision:
    """All ranks adopt, or none does. They may still find that they cannot, and then say so themselves."""
    if not wanted:
        return Decision(Keep())
    if why_not := _cannot(specs, facts, history):
        was_kept = any(label for node in facts for label in node.cache_labels)
        return Decision(Keep(why_not), _starts_cold(why_not) if was_kept else "")
    fingerprint = prefix_fingerprint.fingerprint(specs[0], facts)
    why_cold = _why_cold(fingerprint, specs, facts, history)
    is_news = why_cold and history.has_served
    return Decision(Keep("", fingerprint, adopts=not why_cold), _starts_cold(why_cold) if is_news else "")


def _starts_cold(reason: str) -> str:
    return f"the KV cache starts empty: {reason}"


def _cannot(specs: Sequence[LaunchSpec], facts: Sequence[NodeFacts], history: History) -> str:
    spec = specs[0]
    if objection := next(spec.layout.objections_to_reuse(), ""):
        return objection
    if Lever.RESIZE not in spec.levers or history.misfits:
        return "the cache cannot be resized"
    if not spec.checks_answers:
        return "it needs check_answers, or blocks with NaN could outlast every restart"
    for launch, node in zip(specs, facts, strict=True):
        if doubt := prefix_fingerprint.doubt(node):
            return f"on {launch.node_address}, {doubt}"
    return history.cache.failure and f"a boot beside the kept cache ran out of memory ({history.cache.failure})"


def _why_cold(fingerprint: str, specs: Sequence[LaunchSpec], facts: Sequence[NodeFacts], history: History) -> str:
    if history.is_cold:
        return "the operator has asked to keep nothing"
    if history.cache.doubt:
        return history.cache.doubt
    for spec, node in zip(specs, facts, strict=True):
        if not (node.cache_labels and all(node.cache_labels)):
            return f"the agent on {spec.node_address} holds no prefixes"
    labels = [label for node in facts for label in node.cache_labels if label]
    if any(label.fingerprint != fingerprint for label in labels):
        return "the weights, the engine or its settings have changed"
    return "" if len({label.most_blocks for label in labels}) == 1 else "the ranks' kept caches differ in size"
