"""The replicas beside the first, as the admin API and the metrics see them. It is there before Ray is."""

from collections.abc import Callable, Mapping

from tidegate.controller.config.entries import index_of
from tidegate.controller.replica.parts import Parts
from tidegate.controller.state.snapshot import Identity, Snapshot, State

_BEST_FIRST = ("ready", "restarting", "starting", "idle", "stopping", "failed")


class Roster:
    def __init__(self) -> None:
        self.others: Mapping[int, Parts] = {}  # by number; replaced as a whole
        self.rollout = ""  # what the fleet is doing to become what is wanted
        self.restart_all: Callable[[bool, int | None], None] | None = None  # whether it is cold, and of which model
        self.on_state: Callable[[], None] = lambda: None  # one of them has entered another state, or has gone

    def snapshots(self, first: Snapshot) -> dict[int, Snapshot]:
        return {0: first} | {number: parts.board.snapshot for number, parts in sorted(self.others.items())}


def state_of(snapshots: Mapping[int, Snapshot]) -> State:
    """Return the deployment's. It is ready while any replica is, and ends with its first one."""
    first = snapshots[0]
    if first.state in ("stopping", "failed"):
        return first.state
    if first.identity.models:
        models = {state_of_model(replicas) for replicas in by_model(snapshots).values()}
        if "ready" in models or first.state != "ready":
            return "ready" if "ready" in models else first.state
        would_boot = any(now.identity.is_on_demand and now.state != "failed" for now in snapshots.values())
        return "ready" if would_boot else "restarting"
    return "ready" if any(now.state == "ready" for now in snapshots.values()) else first.state


def by_model(snapshots: Mapping[int, Snapshot]) -> dict[str, dict[int, Snapshot]]:
    """Return the replicas of each entry of `models` by their own numbers, in the config's order."""
    models: dict[str, dict[int, Snapshot]] = {name: {} for name in snapshots[0].identity.models}
    for number, now in snapshots.items():
        if now.identity.model_name:
            models.setdefault(now.identity.model_name, {})[index_of(number)] = now
    return models


def state_of_model(replicas: Mapping[int, Snapshot]) -> State:
    """Return the best state of any of its replicas."""
    return min((now.state for now in replicas.values()), key=_BEST_FIRST.index, default="starting")


def label_of(identity: Identity) -> str:
    """Name a replica in a message."""
    index = index_of(identity.replica)
    if not identity.model_name:
        return f"replica {index}"
    return f"model {identity.model_name}" + (f", replica {index}" if index or identity.replicas > 1 else "")
