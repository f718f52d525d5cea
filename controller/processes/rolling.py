"""How a change that takes new launches comes to the replicas, and whether clients must wait meanwhile. Pure."""

from collections.abc import Callable
from dataclasses import dataclass

from tidegate.controller.config.schema import Config
from tidegate.workers.engines import ENGINES


@dataclass(frozen=True)
class Way:
    extra: int | None = None  # both as in the fleet's `Wanted`
    frees_first: bool = False
    pauses: bool = False
    notes: tuple[str, ...] = ()


def choose(old: Config, new: Config, lack_of_room: Callable[[int], str]) -> Way:
    """`lack_of_room` says why the replica of that number cannot boot beside those that run, if it cannot."""
    if not (old.is_replicated or new.is_replicated):
        return Way(pauses=True)
    takes_more_room = new.layout.ranks_per_node > old.layout.ranks_per_node or new.layout.nodes > old.layout.nodes
    if (old.listen, old.gateway.enabled) != (new.listen, new.gateway.enabled) or not new.gateway.enabled:
        note = "no other replica can stand in, since `listen` or the gateway changes or is off"
        return Way(frees_first=new.replicas < old.replicas, pauses=True, notes=(note,))
    if new.replicas < old.replicas:  # one that is to go stands in
        return Way(frees_first=takes_more_room, pauses=takes_more_room and new.replicas == 1)
    extra = old.replicas
    if not (lack := _objection(new, extra) or lack_of_room(extra)):
        return Way(extra)
    note = f"there is no room for one more replica ({lack})"
    if old.replicas == 1:
        return Way(pauses=True, notes=(note,))
    return Way(notes=(f"{note}, so one fewer serves meanwhile",))


def _objection(config: Config, replica: int) -> str:
    is_listed = len(config.placement) > replica * config.parallel.nodes
    if not is_listed and any(node.env for node in config.placement):
        return "`placement` has variables for each node, and lists no nodes for it"
    return ENGINES[config.engine].front_end_problem(config.env, has_key=True) or ""
