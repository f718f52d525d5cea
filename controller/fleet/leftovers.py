"""What ended replicas may still run on nodes that were out of reach. It is ended as soon as Ray reaches them."""

from collections.abc import Iterable

from tidegate.controller.cluster import agents
from tidegate.controller.fleet.member import Member
from tidegate.workers.spec import AgentHandle


class Leftovers:
    """They are in the first replica's checkpoint, so the next controller goes on with them."""

    def __init__(self, first: Member) -> None:
        self._first = first
        self._strays: dict[int, agents.Strays] = {}  # by replica
        for number, left in first.handover.leftovers.items():
            self._add(number, left)

    def take_from(self, ended: Member) -> None:
        if left := ended.reservation.take_strays():
            self._add(ended.number, left)
            self._record()

    def hand_to(self, new: Member) -> None:
        """An agent knows a replica by its number, so only the new one of that number can tell which are strays."""
        if strays := self._strays.pop(new.number, None):
            new.reservation.add_strays(strays.agents)
            new.handover.save()
            self._record()

    def dismiss(self) -> None:
        for strays in self._strays.values():
            strays.dismiss()
        self._record()

    def survivors(self) -> set[AgentHandle]:
        return {agent for strays in self._strays.values() for agent in strays.agents if agents.lives(agent)}

    def _add(self, number: int, left: Iterable[AgentHandle]) -> None:
        self._strays.setdefault(number, self._first.reservation.strays_of(number)).update(left, in_use=())

    def _record(self) -> None:
        leftovers = {number: strays.agents for number, strays in self._strays.items() if strays.agents}
        if leftovers != self._first.handover.leftovers:
            self._first.handover.leftovers = leftovers
            self._first.handover.save()
