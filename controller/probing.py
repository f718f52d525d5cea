"""The rounds in which the ranks run the steps that the controller chooses: the probe and the rehearsal."""

from collections.abc import Callable, Mapping

from tidegate.adapters.messages import Measurement, Probing, Proceed, Rung
from tidegate.controller.budget.shares import shares
from tidegate.controller.errors import EngineFailure
from tidegate.controller.events import EventLog
from tidegate.controller.rounds import Rounds


class Prober:
    def __init__(self, rounds: Rounds, events: EventLog, floor_bytes: int) -> None:
        self._rounds, self._events, self._floor_bytes = rounds, events, floor_bytes
        self.running: Measurement | None = None  # with the room that the tightest rank has for it
        self.requests = 0  # the widest batch that the engine can run

    def run(self, choose: Callable[[Mapping[int, Probing]], Rung | None]) -> dict[int, Probing]:
        """Returns what each rank has measured."""
        while True:
            climbs = self._rounds.gather(Probing)
            self.running, self.requests = None, min(climb.reach.requests for climb in climbs.values())
            self._check_last_step(climbs)
            if (rung := choose(climbs)) is None:
                self._rounds.answer(Proceed())
                return climbs
            split = shares({rank: climb.reading for rank, climb in climbs.items()}, self._floor_bytes)
            room_bytes = min(share.free_bytes for share in split.values())
            self.running = Measurement(rung, room_bytes, room_bytes, 0)
            self._rounds.answer(rung)

    def _check_last_step(self, climbs: Mapping[int, Probing]) -> None:
        """If only some ranks could not run it, they no longer agree on the order of their collectives."""
        failed = {rank: c.measured[-1] for rank, c in climbs.items() if c.measured and c.measured[-1].error}
        for rank, step in list(failed.items())[:1]:
            if len(failed) < len(climbs):
                raise EngineFailure(f"rank {rank}: the probe of {step.rung} failed: {step.error}")
            said = f"the engine could not run a probe of {step.rung}, so real steps will show that cost"
            self._events.add("warning", f"{said}: {step.error.splitlines()[0]}")
