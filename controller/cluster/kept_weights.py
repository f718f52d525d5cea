"""Whether a launch keeps its weights for the next, and whether it adopts the last one's. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass

from tidegate.adapters.protocol.weights import KeepWeights
from tidegate.controller.state.checkpoint import WeightFailures
from tidegate.workers.engines import ENGINES
from tidegate.workers.engines.flags import has_any, values_of
from tidegate.workers.inspection import NodeFacts
from tidegate.workers.spec import LaunchSpec


@dataclass(frozen=True)
class Decision:
    weights: KeepWeights
    message: str = ""  # for the events, if there were kept weights and they are not used


def decide(
    wanted: bool | None, specs: Sequence[LaunchSpec], facts: Sequence[NodeFacts], past: WeightFailures
) -> Decision:
    """`wanted` is None for `auto`. All ranks adopt, or none does."""
    spec = specs[0]
    if wanted is None and spec.device == "cpu":
        return Decision(KeepWeights("on a CPU, that takes memory.keep_weights: true"))
    if wanted is False:
        return Decision(KeepWeights())
    if why_not := _cannot(spec, past):
        return Decision(KeepWeights(why_not))
    why_anew = _why_anew(specs, facts, past)
    was_kept = any(node.has_weights for node in facts)
    message = f"the weights are loaded anew: {why_anew}" if why_anew and was_kept else ""
    return Decision(KeepWeights("", adopts=not why_anew), message)


def _cannot(spec: LaunchSpec, past: WeightFailures) -> str:
    if spec.layout.dp > 1:
        return "that has not been shown to work in a data parallel layout"
    if has_any("--weight-cache-mode", spec.engine_args) or "ipc_cache" in values_of("--load-format", spec.engine_args):
        return "engine_args chooses a weight cache itself"
    for flag, feature in ENGINES[spec.engine].flags_that_move_weights.items():
        if has_any(flag, spec.engine_args):
            return f"they do not stay as they are with {feature}"
    return past.failure and f"boots with kept weights have failed ({past.failure})"


def _why_anew(specs: Sequence[LaunchSpec], facts: Sequence[NodeFacts], past: WeightFailures) -> str:
    if past.doubt:
        return past.doubt
    for spec, node in zip(specs, facts, strict=True):
        if not node.has_weights:
            return f"the agent on {spec.node_address} holds none"
        if node.reason_to_reload:
            return f"on {spec.node_address}, {node.reason_to_reload}"
    return ""
