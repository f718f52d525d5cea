"""The replicas beside the first, as the admin API and the metrics see them. It is there before Ray is."""

from collections.abc import Callable, Mapping

from tidegate.controller.replica.parts import Parts
from tidegate.controller.state.snapshot import Snapshot, State


class Roster:
    def __init__(self) -> None:
        self.others: Mapping[int, Parts] = {}  # by number; replaced as a whole
        self.rollout = ""  # what the fleet is doing to become what is wanted
        self.restart_all: Callable[[bool], None] | None = None  # it takes whether the restart is cold
        self.on_state: Callable[[], None] = lambda: None  # one of them has entered another state, or has gone

    def snapshots(self, first: Snapshot) -> dict[int, Snapshot]:
        return {0: first} | {number: parts.board.snapshot for number, parts in sorted(self.others.items())}


def state_of(snapshots: Mapping[int, Snapshot]) -> State:
    """Return the deployment's. It is ready while any replica is, and ends with its first one."""
    first = snapshots[0]
    is_ending = first.state in ("stopping", "failed")
    return "ready" if not is_ending and any(now.state == "ready" for now in snapshots.values()) else first.state
