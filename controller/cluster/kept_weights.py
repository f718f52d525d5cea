"""Whether a launch takes its weights from the engine's weight daemon, and whether that loads them anew. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass

from tidegate.controller.config.units import GIB
from tidegate.controller.state.checkpoint import DaemonFailures
from tidegate.workers.engines import ENGINES
from tidegate.workers.engines.flags import values_of
from tidegate.workers.inspection import NodeFacts
from tidegate.workers.spec import LaunchSpec

WORTH_KEEPING_BYTES = 2 * GIB  # for a rank; less loads in about the time that a daemon takes to start


@dataclass(frozen=True)
class Keeping:
    keeps: bool
    reloads: bool
    message: str  # for the events; nothing where nobody would expect the weights to be kept


def is_wanted(wanted: bool | None, device: str) -> bool:
    return device != "cpu" if wanted is None else wanted


def decide(
    wanted: bool | None, specs: Sequence[LaunchSpec], facts: Sequence[NodeFacts], past: DaemonFailures
) -> Keeping:
    """`wanted` is None for `auto`. The daemons of all nodes load together, or none does."""
    spec = specs[0]
    if not is_wanted(wanted, spec.device):
        return Keeping(False, False, "")
    why = _cannot(spec, facts, past)
    if not why and wanted is None:
        why = _is_not_worth_it(spec, facts)
    if why:
        return Keeping(False, False, f"a restart will load the weights again: {why}")
    if all(node.has_weights for node in facts) and not past.stale:
        return Keeping(True, False, "the weight daemon still has the weights")
    nodes = zip(specs, facts, strict=True)
    reasons = [f"on {launch.node_address}, {node.reason_to_reload}" for launch, node in nodes if node.reason_to_reload]
    if past.stale:
        reasons.append("a boot with the kept ones has failed")
    if reasons:
        return Keeping(True, True, f"a weight daemon loads the weights anew: {reasons[0]}")
    return Keeping(True, True, "a weight daemon loads the weights, and keeps them over a restart")


def _cannot(spec: LaunchSpec, facts: Sequence[NodeFacts], past: DaemonFailures) -> str:
    if not all(node.has_weight_daemon for node in facts):
        return f"this build of {spec.engine} has no weight daemon that Tidegate can use"
    if spec.layout.dp > 1:
        return "no daemon is started for a data parallel layout"
    if objection := ENGINES[spec.engine].weight_daemon.objection(spec.engine_args):
        return objection
    return f"a boot with the weight daemon failed ({past.failure})" if past.failure else ""


def _is_not_worth_it(spec: LaunchSpec, facts: Sequence[NodeFacts]) -> str:
    weights_bytes = facts[0].weights_bytes
    if "dummy" in values_of("--load-format", spec.engine_args):
        return "they are not read from anywhere"
    if weights_bytes is not None and weights_bytes < WORTH_KEEPING_BYTES * spec.layout.world_size:
        return "they are small"
    if any(node.unified for node in facts):
        return "a daemon's processes would take memory from the KV cache; memory.keep_weights: true accepts that"
    if spec.adapters:
        return "an adapter may need them loaded in the rank; memory.keep_weights: true says that none does"
    return ""
